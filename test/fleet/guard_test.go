//go:build integration

package fleet

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// guardStage is a stage with two replicas, and a Service whose one pod is on the node home.
type guardStage struct {
	stage
	home, client *lab.Node
	homeAgent    *lab.Process
	pod          *lab.Pod
	web          *objects.Service
}

func newGuardStage(t *testing.T, flags ...string) guardStage {
	g := guardStage{stage: stage{harness.New(t, harness.Options{Mode: options.Mode, Replicas: harness.NoReplicas}), t}, web: objects.NewService("web")}
	var endpoints []objects.Endpoint
	for i := range 2 {
		replica, err := g.StartReplica(t.Context(), fmt.Sprint("replica-", i), flags...)
		harness.Must(t, err)
		g.ControlPlanes, endpoints = append(g.ControlPlanes, replica), append(endpoints, objects.Endpoint{IP: replica.Host.IP})
	}
	g.home, g.client = g.AddNode("home"), g.AddNode("client")
	g.pod, g.web.Spec.Selector = g.AddPod(g.home, "a"), map[string]string{"app": "web"}
	g.Apply(slices.Concat(ownService().Backed(endpoints...), g.web.BackedBy(g.pod), []objects.Object{objects.NodeThatIs(g.home, corev1.ConditionTrue)})...)
	g.homeAgent = g.StartProxy(g.home, clusterCIDR)
	g.StartProxy(g.client, clusterCIDR)
	g.AwaitSync()
	g.says(well, []string{"status"}, "Healthy: 2 nodes, 2 replicas")
	return g
}

var explainWeb = []string{"explain", "--node=client", "service/web"}

// loseKubelet does what the node controller does.
func (g guardStage) loseKubelet() {
	g.Apply(objects.NodeThatIs(g.home, corev1.ConditionUnknown))
	g.Apply(g.web.Slices("main", objects.Unready(g.pod))...)
}

func (g guardStage) recover() {
	g.Apply(objects.NodeThatIs(g.home, corev1.ConditionTrue))
	g.Apply(g.web.BackedBy(g.pod)...)
	g.await(0, g.web)
}

func (g guardStage) expect(want harness.Want) {
	g.t.Helper()
	for _, family := range lab.Families {
		g.Expect(g.client.Host, g.web.Target(family), want)
	}
}

// losesNothing fails if a connection is lost while steps runs.
func (g guardStage) losesNothing(steps func()) {
	g.t.Helper()
	traffic := g.client.StartTraffic(g.web.Target(lab.IPv4), 10*time.Millisecond)
	steps()
	g.expect(harness.Reaches(g.pod))
	if tally := traffic.Stop(); tally.Failed > 0 || tally.Sent == 0 {
		g.t.Errorf("while the endpoint was held: %s", tally)
	}
}

func (g guardStage) restartReplicasInTurn() {
	for i, replica := range g.ControlPlanes {
		harness.Must(g.t, replica.Restart())
		harness.Must(g.t, replica.AwaitReady(g.t.Context()))
		harness.Eventually(g.t, func() error { return g.ask(i, "status").check(badNews, "Fleet: 2 in sync") })
	}
}

func (g guardStage) awaitEvent(reason, about string) {
	g.t.Helper()
	harness.Eventually(g.t, func() error {
		list, err := g.API.Client.EventsV1().Events("").List(g.t.Context(), metav1.ListOptions{})
		if err == nil && !slices.ContainsFunc(list.Items, func(e eventsv1.Event) bool { return e.Reason == reason && e.Regarding.Name == about }) {
			err = fmt.Errorf("none of %d Events is a %s about %s", len(list.Items), reason, about)
		}
		return err
	})
}

func TestEndpointsAreHeldWhileOnlyTheirKubeletIsLost(t *testing.T) {
	t.Parallel()
	g := newGuardStage(t, "--endpoint-guard=hold")
	g.losesNothing(func() {
		g.loseKubelet()
		g.says(badNews, []string{"status"}, "2 endpoints in doubt", "Guard: 2 endpoints held for at most", "the kubelet of home is lost")
		g.says(well, explainWeb, "used", "held for at most 9m", "agrees")
		g.says(badNews, []string{"wait", "service/web", "--timeout=1s"}, "default/web is not live", "the kubelet of home is lost")
		g.awaitEvent("EndpointsHeld", "home")
		harness.ReplicaMetrics(t, g.ControlPlanes[0]).AwaitAtLeast(2, "switchyard_held_endpoints", "mode=hold")
		g.restartReplicasInTurn()
		g.Apply(objects.NodeThatIs(g.home, corev1.ConditionTrue))
		g.says(well, explainWeb, "the kubelet of home is back")
		g.recover()
		g.says(well, []string{"status"}, "Healthy")
	})

	t.Log("a living kubelet's word stands, also once that kubelet is lost")
	g.Apply(g.web.Slices("main", objects.Unready(g.pod))...)
	g.Apply(objects.NodeThatIs(g.home, corev1.ConditionUnknown))
	g.await(0, g.web)
	g.expect(harness.Refused)

	unguarded := objects.NodeThatIs(g.home, corev1.ConditionUnknown)
	unguarded.Labels["switchyard/endpoint-guard"] = "off"
	for _, end := range []func(){func() { g.Apply(unguarded) }, func() { harness.Must(t, g.homeAgent.Freeze()) }} {
		g.recover()
		g.loseKubelet()
		g.says(well, explainWeb, "the kubelet of home is lost")
		end()
		g.expect(harness.Refused)
	}
	harness.Must(t, g.homeAgent.Thaw())
	g.await(0, g.web)
	g.expect(harness.Refused)
}

func TestEndpointsAreHeldWhileTheirSlicesAreMissing(t *testing.T) {
	t.Parallel()
	g := newGuardStage(t, "--endpoint-guard=hold")
	g.losesNothing(func() {
		g.Delete(g.web.Slices("main")...)
		g.says(well, explainWeb, "used", "the slices of default/web have vanished")
		g.awaitEvent("EndpointsHeld", "web")
		g.restartReplicasInTurn()
		g.says(badNews, []string{"wait", "service/web", "--timeout=1s"}, "is not live")
	})
	g.Apply(g.web.Slices("new")...)
	g.await(0, g.web)
	g.expect(harness.Refused)
}

func TestByDefaultTheGuardOnlyReports(t *testing.T) {
	t.Parallel()
	g := newGuardStage(t)
	g.loseKubelet()
	g.await(0, g.web)
	g.expect(harness.Refused)
	g.says(badNews, []string{"status"}, "2 endpoints would be held")
	g.says(well, explainWeb, "not ready; would be held")
	g.awaitEvent("EndpointsWouldBeHeld", "home")

	g.recover()
	g.Delete(g.web.Slices("main")...)
	g.await(0, g.web)
	g.expect(harness.Refused)
	g.says(well, explainWeb, "its slice has been deleted; would be held")
}

func TestManyEmptiedServicesAreReportedEvenWithTheGuardOff(t *testing.T) {
	t.Parallel()
	g := newGuardStage(t, "--endpoint-guard=off")
	var served, emptied []objects.Object
	for i := range 5 {
		service := objects.NewService(fmt.Sprint("shop-", i))
		served, emptied = append(served, service.BackedBy(g.pod)...), append(emptied, service.Backed(objects.Unready(g.pod))...)
	}
	g.Apply(served...)
	g.AwaitSync()
	g.loseKubelet()
	g.Apply(emptied...)
	g.says(badNews, []string{"status"}, "6 Services without endpoints", "Outage: 6 of", "default/shop-0")
	g.ask(0, "status").without("held")
	g.ask(0, "status", "client").want(well, "Outage:")
	g.awaitEvent("ManyServicesWithoutEndpoints", "switchyard")
	harness.ReplicaMetrics(t, g.ControlPlanes[0]).AwaitAtLeast(6, "switchyard_outage_services")
	g.Apply(served...)
	g.says(well, []string{"status"}, "Healthy")
}
