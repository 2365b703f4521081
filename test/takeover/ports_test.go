//go:build integration

package takeover

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestOnlyPortsThatKubeProxyDoesNotHoldAreFaults(t *testing.T) {
	m := newMigration(t, route{proxy.IPTablesNFT, proxy.IPTablesNFT})
	local := objects.NewService("local").LoadBalancer().ExternalLocal()
	m.Apply(local.BackedBy(m.server)...)
	healthCheckPort := uint16(local.Spec.HealthCheckNodePort)
	m.awaitPage(healthCheckPort, "/")
	events := m.API.Client.EventsV1().Events(metav1.NamespaceDefault)

	m.startAgentWithoutHostPID()
	fleet := harness.Inspect(t, m.ControlPlanes[0].Address)
	m.awaitPage(statusPort, "/readyz")
	if status := fleet.AwaitState(m.node.Name, pb.NodeState_NODE_STATE_IN_SYNC); status.GetFaultCount() > 0 {
		t.Errorf("beside kube-proxy the node has the faults %v", status.GetFaults())
	}

	// Another program is waiting for the port of a Service that comes as kube-proxy goes.
	squatted := objects.NewService("squatted").LoadBalancer().ExternalLocal()
	squatter, err := m.node.Net.Listen("tcp", fmt.Sprint(":", squatted.Spec.HealthCheckNodePort))
	m.must(err)
	defer squatter.Close()
	m.must(m.kubeProxy.Kill())
	m.Apply(squatted.BackedBy(m.server)...)
	m.awaitAgentOn(proxy.HealthPort)
	m.awaitAgentOn(proxy.MetricsPort)
	m.awaitPage(healthCheckPort, "/")

	// This Warning comes seconds after the handover, so any that the handover caused is there too.
	var warnings []eventsv1.Event
	expected := func(e eventsv1.Event) bool { return e.Regarding.Name == squatted.Name }
	harness.Eventually(t, func() error {
		// kube-proxy has Warnings of its own, when its two families want the same port.
		list, err := events.List(t.Context(), metav1.ListOptions{FieldSelector: "reportingController=switchyard"})
		if err != nil {
			return err
		}
		warnings = slices.DeleteFunc(list.Items, func(e eventsv1.Event) bool { return e.Type != corev1.EventTypeWarning })
		if !slices.ContainsFunc(warnings, expected) {
			return errors.New("the port that another program holds has caused no Warning")
		}
		return nil
	})
	for _, e := range slices.DeleteFunc(warnings, expected) {
		t.Errorf("a Warning on %s: %s: %s", e.Regarding.Name, e.Reason, e.Note)
	}
	if strings.Contains(m.agent.Log(), "\tERROR\t") {
		t.Errorf("the agent logged an error:\n%s", m.agent.Log())
	}
}

func TestHardFailExitsOnKubeProxysPort(t *testing.T) {
	m := newMigration(t, route{proxy.NFTables, proxy.NFTables})
	m.startAgentWithoutHostPID("--bind-address-hard-fail", "--healthz-bind-address=")
	m.awaitLog(m.agent, "--metrics-bind-address: listen tcp 127.0.0.1:10249: bind: address already in use")
	if m.agent.Wait(t.Context()) == nil {
		t.Error("the agent reported success")
	}
}
