//go:build integration

package fleet

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// quietSpell is longer than a replica waits before it enters a bootstrap slice.
const quietSpell = 6 * time.Second

func listing(hosts ...*lab.Host) objects.Object {
	var endpoints []objects.Endpoint
	for _, host := range hosts {
		endpoints = append(endpoints, objects.Endpoint{IP: host.IP, Node: host.Name})
	}
	return ownService().Slice("main", lab.IPv4, endpoints...)
}

// startAgent starts an agent that has to find the replicas through the API server.
func (i install) startAgent(node *lab.Node) *lab.Process {
	return i.StartProxy(node, "--kubeconfig="+i.API.Kubeconfig)
}

// awaitEntries waits until the bootstrap slices hold just these entries.
func (i install) awaitEntries(want ...string) {
	i.t.Helper()
	slices.Sort(want)
	ctx, cancel := context.WithTimeout(i.t.Context(), lab.WaitTimeout)
	defer cancel()
	harness.Must(i.t, lab.Poll(ctx, func() error {
		list, err := i.API.Client.DiscoveryV1().EndpointSlices(systemNamespace).List(ctx, metav1.ListOptions{LabelSelector: "endpointslice.kubernetes.io/managed-by=switchyard"})
		if err != nil {
			return err
		}
		var got []string
		for _, slice := range list.Items {
			for _, e := range slice.Endpoints {
				got = append(got, fmt.Sprint(e.TargetRef.Name, " ", *e.NodeName, " ", e.Addresses[0]))
			}
		}
		slices.Sort(got)
		if diff := cmp.Diff(want, got); diff != "" {
			return fmt.Errorf("the bootstrap slices (-want +got):\n%s", diff)
		}
		return nil
	}))
}

func entry(pod string, host *lab.Host, family lab.Family) string {
	return fmt.Sprint(pod, " ", host.Name, " ", host.IP[family])
}

func (i install) expectNoSliceRequests() {
	i.t.Helper()
	time.Sleep(quietSpell / 3) // a replica may act once more on a slice that it has just written
	began, before := time.Now(), i.sliceRequests()
	time.Sleep(quietSpell)
	made := i.sliceRequests() - before
	// The API server reads its own slice every ten seconds.
	if own := 1 + int(time.Since(began)/(10*time.Second)); before == 0 || made > own {
		i.t.Errorf("%d requests for slices followed the first %d, want at most the API server's own %d", made, before, own)
	}
}

func TestAWantedReplicaThatIsAbsentIsMissing(t *testing.T) {
	i := newInstall(t, membershipRights...)
	one, two, node := i.AddHost("one"), i.AddHost("two"), i.AddNode("node-a")
	web := objects.NewService("web")
	i.Apply(append(web.BackedBy(i.AddPod(node, "a")), ownService(), listing(one))...)
	i.addDeployment()
	metrics := harness.ReplicaMetrics(t, i.startReplica(one, "pod-1"))
	i.startAgent(node)
	i.awaitStatus(badNews, "Needs attention: 1 of 2 replicas", "missing-1 missing", "kube-system/switchyard-controlplane wants 2 replicas and has 1")
	t.Log(i.switchyard("status"))
	if got := metrics.Value("switchyard_replicas", "state=missing"); got != 1 {
		t.Errorf("the metric counts %v missing replicas, want 1", got)
	}
	i.switchyard("wait", "service/web").want(well, "is live on 1 node")
	i.switchyard("explain", "--node=node-a", "service/web").want(well, "agrees")

	i.startReplica(two, "pod-2")
	i.Apply(listing(one, two))
	i.awaitStatus(well, "Healthy: 1 node, 2 replicas")
	i.scale(4)
	i.awaitStatus(badNews, "2 of 4 replicas")
	harness.Must(t, i.API.Client.AppsV1().Deployments(systemNamespace).Delete(t.Context(), deploymentName, metav1.DeleteOptions{}))
	i.awaitStatus(well, "Healthy: 1 node, 2 replicas")
}

func TestAReplicaWithoutAPodIPIsFound(t *testing.T) {
	i := newInstall(t, membershipRights...)
	i.addBootstrapSlices()
	i.addDeployment()
	one, two, node := i.AddHost("one"), i.AddHost("two"), i.AddNode("node-a")
	// As the kubelet registers it, when the cloud controller has yet to run.
	bare := objects.Node(node, "")
	bare.Status.Addresses = nil
	web, pod := objects.NewService("web").Families(lab.IPv4), i.AddPod(node, "a")
	i.Apply(append(web.BackedBy(pod), bare, listing())...)
	i.startAgent(node)
	i.startReplica(one, "pod-1")
	second := i.startReplica(two, "pod-2")
	i.awaitEntries(entry("pod-1", one, lab.IPv4), entry("pod-2", two, lab.IPv4))
	i.switchyard("status", "--wait").want(well, "Healthy: 1 node, 2 replicas")
	i.Expect(node.Host, web.Target(lab.IPv4), harness.Reaches(pod))
	i.expectNoSliceRequests()

	t.Log("A replica that stops takes itself out, and its successor listens on one IPv6 address")
	harness.Must(t, second.Stop())
	i.switchyard("status").without("unreachable")
	i.awaitEntries(entry("pod-1", one, lab.IPv4))
	i.startReplica(two, "pod-3", fmt.Sprintf("--listen=[%s]:%d", two.IP[lab.IPv6], proxy.GRPCPort))
	i.awaitEntries(entry("pod-1", one, lab.IPv4), entry("pod-3", two, lab.IPv6))
	i.awaitStatus(well, "Healthy: 1 node, 2 replicas")

	t.Log("The controller lists both")
	i.Apply(listing(one), ownService().Slice("main", lab.IPv6, objects.Endpoint{IP: two.IP, Node: two.Name}))
	i.awaitEntries()
	i.awaitStatus(well, "Healthy: 1 node, 2 replicas")
	i.expectNoSliceRequests()

	t.Log("Its slice and the Service are deleted")
	i.Delete(listing(), ownService())
	i.awaitEntries(entry("pod-1", one, lab.IPv4))
	i.awaitStatus(well, "Healthy: 1 node, 2 replicas")
}

func TestTheEntryOfADeadReplicaGoes(t *testing.T) {
	i := newInstall(t, membershipRights...)
	i.addBootstrapSlices()
	i.addDeployment()
	one, two := i.AddHost("one"), i.AddHost("two")
	i.startReplica(one, "pod-1")
	second := i.startReplica(two, "pod-2")
	i.awaitEntries(entry("pod-1", one, lab.IPv4), entry("pod-2", two, lab.IPv4))

	harness.Must(t, second.Kill())
	second = i.startReplica(two, "pod-3")
	i.awaitEntries(entry("pod-1", one, lab.IPv4), entry("pod-3", two, lab.IPv4))

	harness.Must(t, second.Kill())
	i.awaitEntries(entry("pod-1", one, lab.IPv4))
	i.awaitStatus(badNews, "1 of 2 replicas", "missing-1 missing")
}

func TestAReplicaDoesWithoutItsOptionalRights(t *testing.T) {
	i := newInstall(t)
	i.addBootstrapSlices()
	i.addDeployment()
	replica, node := i.startReplica(i.AddHost("one"), "pod-1"), i.AddNode("node-a")
	i.StartProxy(node, "--control-plane="+replica.Address)
	const warning = "Cannot update a bootstrap slice"
	awaitPrinted(t, replica.Process, warning)
	time.Sleep(quietSpell)
	harness.Eventually(t, func() error {
		return i.switchyard("status", "--control-plane="+replica.Address).check(well, "Healthy: 1 node, 1 replica")
	})
	i.awaitEntries()
	if log := replica.Log(); strings.Count(log, "forbidden") != 1 {
		t.Errorf("want one word of a refusal in:\n%s", log)
	}
}
