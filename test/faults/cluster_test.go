//go:build integration

package faults

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestANodeRefusesAClusterThatDoesNotKnowIt(t *testing.T) {
	s := newStage(t, harness.APIServer)
	replica := s.startReplicas(1, gated)[0]
	fleet, forced := harness.Inspect(t, replica.Address), s.AddNode("forced")
	s.startAgent()
	forcedAgent := s.startAgentOn(forced)
	s.expect(forced.Host, s.web, s.a)

	// None of this makes it another cluster.
	s.must(forcedAgent.Stop())
	s.Delete(objects.Node(forced, ""))
	s.must(s.API.Client.CoreV1().Services(metav1.NamespaceDefault).Delete(t.Context(), "kubernetes", metav1.DeleteOptions{}))
	s.backWeb(s.b)
	s.expectWeb(s.b)
	s.must(forcedAgent.Restart())
	s.expect(forced.Host, s.web, s.b)
	s.must(forcedAgent.Stop())

	// The replica runs on. While it lacks the new cluster's slices, it serves nothing of that cluster.
	listings := replica.gate.count(sliceListing)
	replica.gate.set(gateFault{holdLists: true})
	s.must(s.API.Empty(t.Context()))
	s.awaitRequests(replica.gate, sliceListing, listings+1)
	s.expectUnbroken(s.startTraffic(), s.b)
	s.awaitMetric(s.metrics, 0, "switchyard_agent_other_cluster")
	s.expectHealthy()

	expectRefused := func() {
		t.Helper()
		s.awaitMetric(s.metrics, 1, "switchyard_agent_other_cluster")
		replica.metrics.AwaitAtLeast(1, "switchyard_refused_streams_total", "reason=other_cluster")
		if status := fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_FAILING); !strings.Contains(status.GetError(), "another cluster") {
			t.Errorf("the status does not give the reason: %v", status)
		}
		s.expectHealthy()
	}
	traffic := s.startTraffic()
	replica.gate.set(gateFault{})
	expectRefused()
	s.awaitLog(s.agent, "Refusing the view of another cluster")
	s.awaitLog(replica.Process, "Refusing a node")
	s.revive(replica)
	expectRefused()
	s.must(s.agent.Stop())
	s.must(s.agent.Restart())
	expectRefused()
	s.expectUnbroken(traffic, s.b)
	// Only the checkpoint can bring these rules back.
	s.flushEverything()
	s.expectWeb(s.b)

	// The runbook's two ways to accept the new cluster.
	s.Apply(append(s.web.BackedBy(s.c), objects.Node(s.node, ""))...)
	s.expectWeb(s.c)
	fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
	s.awaitMetric(s.metrics, 0, "switchyard_agent_other_cluster")
	s.must(os.Remove(filepath.Join(proxy.StateDir(forced), "checkpoint")))
	s.must(forcedAgent.Restart())
	s.Expect(forced.Host, s.web.Target(lab.IPv4), harness.Reaches(s.c))
}
