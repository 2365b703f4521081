//go:build integration

package faults

import (
	"fmt"
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestAChangeSurvivesTheDeathOfEitherReplica(t *testing.T) {
	s := newStage(t, options.Source)
	s.startReplicas(2, direct)
	s.startAgent()
	traffic := s.startTraffic()
	for _, next := range []*lab.Pod{s.b, s.c} {
		current, _ := s.following()
		s.timed("from the kill of "+current.Host.Name+" until a change is in the kernel", func() {
			s.must(current.Kill())
			s.backWeb(next)
			s.expectWeb(next)
		})
		s.expectHealthy()
		s.revive(current)
	}
	s.expectUnbroken(traffic, s.a, s.b, s.c)
}

func TestAnAgentThatIsUpToDateMovesForAlmostNothing(t *testing.T) {
	s := newStage(t, harness.Manifests)
	fakes := s.AddFakePods("fake-pods", s.node)
	last := s.addServices(manyServices, fakes)
	s.startReplicas(2, direct)
	s.startAgent()
	s.Expect(s.client, last.Target(lab.IPv4), harness.ReachesHost(fakes.Host))
	current, others := s.following()
	onTheWire := func() uint64 {
		n, err := s.node.BytesReceived()
		s.must(err)
		return n
	}

	messages, packets := s.metrics.Value("switchyard_agent_received_bytes_total"), onTheWire()
	s.must(current.Kill())
	s.awaitMetric(s.metrics, 2, "switchyard_agent_connections_total")
	moved, movedPackets := s.metrics.Value("switchyard_agent_received_bytes_total")-messages, onTheWire()-packets
	t.Logf("at %d Services the start took %.0f bytes, and the move %.0f, or %d with all headers", manyServices, messages, moved, movedPackets)
	if moved > 512 || movedPackets > 2000 {
		t.Error("want a move to take under 2 KB with all headers, and under 512 bytes without")
	}
	s.awaitMetric(others[0].metrics, 1, "switchyard_resumes_total", "sent=nothing")
	s.backWeb(s.b)
	s.expectWeb(s.b)
}

func TestAnAgentLeavesAStreamThatHasGoneSilent(t *testing.T) {
	t.Parallel()
	for name, silence := range map[string]func(*stage, *replica){
		"PacketsVanish": func(s *stage, r *replica) { s.cut(s.node.Host, r.Host) },
		"ReplicaFrozen": func(s *stage, r *replica) { s.must(r.Freeze()) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t, options.Source)
			s.startReplicas(2, direct)
			s.startAgent()
			current, others := s.following()
			fleet := harness.Inspect(t, others[0].Address)
			fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)

			traffic := s.startTraffic()
			silence(s, current)
			s.timed("the move", func() { s.awaitMetric(s.metrics, 2, "switchyard_agent_connections_total") })
			s.expectUnbroken(traffic, s.a)
			fleet.AwaitNode(s.node.Name, func(n *pb.NodeStatus) bool { return n.GetReplica() == others[0].Host.Name && n.GetHealthy() })
			s.backWeb(s.b)
			s.expectWeb(s.b)
		})
	}
}

func TestNobodyShowsASilentStreamAsHealthy(t *testing.T) {
	s := newStage(t, options.Source)
	s.startReplicas(2, direct)
	s.startAgent()
	current, others := s.following()
	own, peers := harness.Inspect(t, current.Address), harness.Inspect(t, others[0].Address)
	peers.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
	doubted := func(n *pb.NodeStatus) bool {
		return !n.GetHealthy() && (n.GetState() == pb.NodeState_NODE_STATE_STALE || n.GetState() == pb.NodeState_NODE_STATE_DISCONNECTED)
	}

	traffic := s.startTraffic()
	restore := s.cut(s.node.Host, current.Host)
	s.cut(s.node.Host, others[0].Host)
	s.timed("doubting the node", func() { own.AwaitNode(s.node.Name, doubted) })
	peers.AwaitNode(s.node.Name, doubted)
	s.awaitMetric(s.metrics, 1, "switchyard_agent_stale")
	s.expectHealthy()
	restore()
	peers.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)

	s.must(current.Freeze())
	peers.AwaitNode(s.node.Name, doubted)
	s.expectUnbroken(traffic, s.a)
}

func TestAnAgentThatWasCutOffLearnsOfSwapsAndDeletions(t *testing.T) {
	s := newStage(t, options.Source)
	doomed := objects.NewService("doomed")
	s.Apply(doomed.BackedBy(s.c)...)
	replica := s.startReplicas(1, direct)[0]
	s.startAgent()
	s.expect(s.client, doomed, s.c)

	// The new process has none of the revisions that the agent misses.
	restore := s.cut(s.node.Host, replica.Host)
	s.backWeb(s.b)
	s.Delete(doomed.Backed()...)
	s.revive(replica)
	s.expectWeb(s.a)
	restore()
	s.expectWeb(s.b)
	s.expectGone(doomed)
	s.awaitMetric(replica.metrics, 1, "switchyard_resumes_total", "sent=part")
}

func (s *stage) expectGone(service *objects.Service) {
	s.t.Helper()
	for _, family := range lab.Families {
		s.expectUnanswered(s.client, service.Target(family))
	}
}

func TestAFrozenAndAThrottledAgentSlowOnlyThemselves(t *testing.T) {
	s := newStage(t, harness.Manifests)
	frozen, throttled := s.AddNode("frozen"), s.AddNode("throttled")
	ballast := s.newBallast()
	replica := s.startReplicas(1, direct)[0]
	s.startAgent()
	frozenAgent := s.startAgentOn(frozen)
	s.startAgentOn(throttled)
	for _, node := range []*lab.Node{frozen, throttled} {
		s.expect(node.Host, s.web, s.a)
	}

	s.freeze(frozenAgent)
	unthrottle, err := throttled.Throttle(20 << 10)
	s.must(err)
	// This is more than a stream's window, so the replica's sends to both block.
	const rounds = 20
	s.timed(fmt.Sprint(rounds, " rounds of churn on the healthy node"), func() {
		for round := range rounds {
			next := []*lab.Pod{s.b, s.a}[round%2]
			s.Apply(append(ballast.next(), s.web.Slices("main", objects.Ready(next))...)...)
			s.expectWeb(next)
		}
	})
	s.backWeb(s.c)
	s.expectWeb(s.c)
	fleet := harness.Inspect(t, replica.Address)
	fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
	for _, node := range []*lab.Node{frozen, throttled} {
		status, err := fleet.Node(node.Name)
		if s.must(err); status.GetState() == pb.NodeState_NODE_STATE_IN_SYNC {
			t.Errorf("%s shows as in sync, and cannot be: %v", node, status)
		}
	}

	s.must(frozenAgent.Thaw())
	s.must(unthrottle())
	for _, node := range []*lab.Node{frozen, throttled} {
		s.expect(node.Host, s.web, s.c)
		fleet.AwaitState(node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
	}
}
