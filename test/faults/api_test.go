//go:build integration

package faults

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

func (s *stage) awaitRequests(g *gate, kind request, least int) {
	s.t.Helper()
	s.eventually(func() error {
		if got := g.count(kind); got < least {
			return fmt.Errorf("%d requests %v, want %d", got, kind, least)
		}
		return nil
	})
}

func TestAReplicaThatCannotListSlicesServesNothing(t *testing.T) {
	s := newStage(t, harness.APIServer)
	replica := s.startReplicas(1, gated)[0]
	s.startAgent()
	traffic := s.startTraffic()
	for _, fault := range []gateFault{{holdLists: true}, {listBody: "{}"}, {forbidLists: true}} {
		replica.gate.set(fault)
		s.must(replica.Restart())
		replica.metrics.AwaitAtLeast(2, "switchyard_refused_streams_total", "reason=not_ready")
		response, err := replica.Host.Request(t.Context(), http.MethodGet, replica.URL+"/readyz")
		if s.must(err); response.Status != http.StatusServiceUnavailable {
			t.Errorf("with %+v, /readyz gives %d", fault, response.Status)
		}
		s.expectHealthy()
	}
	s.awaitLog(replica.Process, "Forbidden by the gate")
	replica.gate.set(gateFault{})
	s.awaitMetric(s.metrics, 2, "switchyard_agent_connections_total")
	s.expectUnbroken(traffic, s.a)
	s.backWeb(s.b)
	s.expectWeb(s.b)
}

func TestARelistBringsSwapsAndDeletions(t *testing.T) {
	s := newStage(t, harness.APIServer)
	doomed := objects.NewService("doomed")
	s.Apply(doomed.BackedBy(s.c)...)
	gate := s.startReplicas(1, gated)[0].gate
	s.startAgent()
	s.expect(s.client, doomed, s.c)

	traffic := s.startTraffic()
	gate.set(gateFault{lag: true, expireWatches: true})
	s.backWeb(s.b)
	s.Delete(doomed.Backed()...)
	s.expectWeb(s.a)
	gate.dropWatches()
	s.expectWeb(s.b)
	s.expectGone(doomed)
	s.expectUnbroken(traffic, s.a, s.b)

	gate.set(gateFault{})
	s.backWeb(s.c)
	s.expectWeb(s.c)
}

func TestAgentsLeaveAReplicaThatHasLostTheAPIServer(t *testing.T) {
	s := newStage(t, harness.APIServer)
	s.startReplicas(2, direct)
	s.startAgent()
	first, others := s.following()
	second := others[0]

	restore := s.cut(first.Host, s.API.Host)
	s.timed("reaching the new endpoint through the other replica", func() {
		s.backWeb(s.b)
		s.expectWeb(s.b)
	})

	traffic := s.startTraffic()
	s.cut(second.Host, s.API.Host)
	s.backWeb(s.c)
	for _, r := range s.replicas {
		harness.Inspect(t, r.Address).AwaitState(s.node.Name, pb.NodeState_NODE_STATE_STALE)
	}
	s.awaitMetric(s.metrics, 1, "switchyard_agent_stale")
	s.expectHealthy()
	s.expectUnbroken(traffic, s.b)

	restore()
	s.timed("recovery", func() { s.expectWeb(s.c) })
	harness.Inspect(t, first.Address).AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
}

func TestAnAgentNeverGoesBackToALaggingReplicasView(t *testing.T) {
	s := newStage(t, harness.APIServer)
	s.startReplicas(2, gated)
	s.startAgent()
	old := s.stopAndKeepCheckpoint()
	s.must(s.agent.Restart())
	s.awaitMetric(s.metrics, 1, "switchyard_agent_connections_total")
	current, others := s.following()
	lagging := others[0].gate
	lagging.set(gateFault{lag: true, holdLists: true})
	s.backWeb(s.b)
	s.expectWeb(s.b)

	traffic, listings := s.startTraffic(), lagging.count(sliceListing)
	s.must(current.Kill())
	s.awaitRequests(lagging, sliceListing, listings+1)
	// This checkpoint is the very view that the lagging replica has.
	s.restartWithCheckpoint(old)
	s.expectHealthy()
	s.metrics.AwaitAtLeast(1, "switchyard_agent_received_bytes_total")
	s.expectUnbroken(traffic, s.b)
	s.awaitMetric(s.metrics, 0, "switchyard_agent_connections_total")

	// Its watches still lag, so only a listing can bring it forward.
	traffic = s.startTraffic()
	lagging.set(gateFault{lag: true})
	s.awaitMetric(s.metrics, 1, "switchyard_agent_connections_total")
	lagging.set(gateFault{})
	s.expectUnbroken(traffic, s.b)
	s.backWeb(s.c)
	s.expectWeb(s.c)
}

// A replica from before a change that has been undone since has the agent's
// very view, and is no reason to forget how far the agent has come.
func TestAnAgentNeverRepeatsAChangeThatWasUndone(t *testing.T) {
	t.Parallel()
	for name, tempt := range map[string]func(s *stage, atA, atB *replica){
		"ReplayedByTheSameReplica": func(_ *stage, atA, _ *replica) { atA.gate.set(gateFault{}) },
		"HeldByTheNextReplica": func(s *stage, atA, atB *replica) {
			s.must(atB.Thaw())
			s.must(atA.Kill())
			s.awaitMetric(s.metrics, 3, "switchyard_agent_connections_total")
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t, harness.APIServer)
			s.startReplicas(3, gated)
			s.startAgent()
			current, others := s.following()
			atA, atB := others[0], others[1]
			atA.gate.set(gateFault{lag: true})
			s.backWeb(s.b)
			s.expectWeb(s.b)
			s.awaitSameView(current, atB)
			atB.gate.set(gateFault{lag: true})
			s.backWeb(s.a)
			s.expectWeb(s.a)

			const changes = "kubeproxy_sync_proxy_rules_endpoint_changes_total"
			traffic, before := s.startTraffic(), s.metrics.Value(changes)
			s.must(atB.Freeze())
			s.must(current.Kill())
			s.awaitMetric(s.metrics, 2, "switchyard_agent_connections_total")
			tempt(s, atA, atB)
			s.expectUnbroken(traffic, s.a)
			// Packets could miss a brief return.
			if after := s.metrics.Value(changes); after != before {
				t.Errorf("the agent was taken through %v changes of endpoints, want none", after-before)
			}
		})
	}
}

func (s *stage) awaitSameView(one, other *replica) {
	s.t.Helper()
	clients := []*harness.Inspector{harness.Inspect(s.t, one.Address), harness.Inspect(s.t, other.Address)}
	s.eventually(func() error {
		var digests []string
		for _, client := range clients {
			stream, err := client.GetSnapshot(s.t.Context(), &pb.GetSnapshotRequest{Node: s.node.Name})
			if err != nil {
				return err
			}
			first, err := stream.Recv()
			if err != nil {
				return err
			}
			digests = append(digests, first.GetSummary().GetDigest())
		}
		if digests[0] != digests[1] {
			return fmt.Errorf("the views differ: %v", digests)
		}
		return nil
	})
}

func TestTheFleetConvergesAfterEtcdIsRestored(t *testing.T) {
	s := newStage(t, harness.APIServer)
	absent := s.AddNode("absent")
	replicas := s.startReplicas(2, direct)
	s.startAgent()
	absentAgent := s.startAgentOn(absent)
	backup, err := s.API.Backup()
	s.must(err)
	lost := objects.NewService("lost")
	// Versions must stay above anything that the restored etcd soon reaches.
	for i := range 100 {
		s.Apply(lost.Label("round", fmt.Sprint(i)))
	}
	_, err = s.API.Client.NetworkingV1().ServiceCIDRs().Create(t.Context(), &networkingv1.ServiceCIDR{
		ObjectMeta: metav1.ObjectMeta{Name: "lost"}, Spec: networkingv1.ServiceCIDRSpec{CIDRs: []string{"10.200.0.0/24"}},
	}, metav1.CreateOptions{})
	s.must(err)
	s.Apply(lost.BackedBy(s.c)...)
	s.backWeb(s.b)
	for _, from := range []*lab.Host{s.client, absent.Host} {
		s.expect(from, s.web, s.b)
		s.expect(from, lost, s.c)
	}

	// One agent lives through it. The other comes back with the lost future's versions.
	s.must(absentAgent.Stop())
	traffic := s.startTraffic()
	s.must(s.API.Restore(t.Context(), backup))
	s.timed("converging after the API server is back", func() { s.expectWeb(s.a) })
	s.expectGone(lost)
	s.must(absentAgent.Restart())
	s.expect(absent.Host, s.web, s.a)
	s.expectUnanswered(absent.Host, lost.Target(lab.IPv4))

	for i, next := range []*lab.Pod{s.c, s.b} {
		s.must(replicas[i].Kill())
		s.backWeb(next)
		s.expectWeb(next)
		s.expect(absent.Host, s.web, next)
		s.revive(replicas[i])
		s.awaitSameView(replicas[0], replicas[1])
	}
	s.expectUnbroken(traffic, s.a, s.b, s.c)
}

func TestAgentsFindReplicasWithoutDNSOrClusterIPs(t *testing.T) {
	s := newStage(t, harness.APIServer)
	port := objects.Port(lab.TCP, proxy.GRPCPort, proxy.GRPCPort)
	port.Name = "grpc"
	own := objects.NewService("", port).Families(lab.IPv4)
	own.Namespace, own.Name = state.Name(trust.DefaultService).Split()
	announce := func(replicas []*replica) {
		var endpoints []objects.Endpoint
		for _, r := range replicas {
			endpoints = append(endpoints, objects.Endpoint{IP: r.Host.IP})
		}
		s.Apply(own.Backed(endpoints...)...)
	}
	discover := func(node *lab.Node) *lab.Process {
		return s.StartProxyAs(harness.Switchyard, s.mode, node, "--kubeconfig="+s.API.Kubeconfig)
	}

	late := s.AddNode("late")
	s.agent = discover(s.node)
	s.awaitLog(s.agent, "Cannot look the replicas up")
	announce(s.startReplicas(2, discovered))
	lateAgent := discover(late)
	s.expectWeb(s.a)
	s.expect(late.Host, s.web, s.a)

	// Both replicas move while the agents are down.
	s.must(s.agent.Stop())
	s.must(lateAgent.Kill())
	s.killReplicas()
	s.backWeb(s.b)
	announce(s.startReplicas(2, discovered))
	s.must(s.agent.Restart())
	s.must(lateAgent.Restart())
	s.expectWeb(s.b)
	s.expect(late.Host, s.web, s.b)

	// They move again, and only the stream can tell an agent where to.
	s.cut(s.node.Host, s.API.Host)
	leaving := s.replicas
	announce(s.startReplicas(1, discovered))
	for _, next := range []*lab.Pod{s.a, s.b} {
		s.backWeb(next)
		s.expectWeb(next)
	}
	for _, r := range leaving {
		s.must(r.Stop())
	}
	s.backWeb(s.c)
	s.expectWeb(s.c)
}

func TestChurnAndRestartsCostAgentsAndTheAPIServerLittle(t *testing.T) {
	s := newStage(t, harness.APIServer)
	headless, foreign := objects.NewService("headless"), objects.NewService("foreign").Label("service.kubernetes.io/service-proxy-name", "other")
	headless.Spec.ClusterIP, headless.Spec.ClusterIPs = corev1.ClusterIPNone, []string{corev1.ClusterIPNone}
	replica := s.startReplicas(1, gated)[0]
	s.startAgent()
	var mu sync.Mutex
	var sent []simulated.Update
	simulate := func() simulated.Fleet {
		return s.startFleet(100, simulated.Options{Verify: true, OnUpdate: func(u simulated.Update) {
			// An API server takes itself out of its own Service and back in as it starts.
			if !u.Resumed && !slices.Equal(u.Services, []state.Name{"default/kubernetes"}) {
				mu.Lock()
				defer mu.Unlock()
				sent = append(sent, u)
			}
		}})
	}
	fleet := simulate()

	for round := range 10 {
		pod := []*lab.Pod{s.b, s.c}[round%2]
		churn := slices.Concat(headless.BackedBy(pod), foreign.BackedBy(pod), s.web.BackedBy(s.a), []objects.Object{objects.Node(s.node, "")})
		for _, o := range churn {
			o.SetAnnotations(map[string]string{"round": fmt.Sprint(round)})
			if strings.HasPrefix(o.GetName(), "headless-") {
				o.GetLabels()[corev1.IsHeadlessService] = ""
			}
		}
		s.Apply(churn...)
	}
	// A quick restart can pass within one of client-go's own retries.
	s.must(s.API.Process.Kill())
	s.awaitLog(replica.Process, "Lost contact with the API server")
	s.must(s.API.Restart(t.Context()))
	s.awaitLog(replica.Process, "Contact with the API server is back")
	const watches = 4 // Services, slices, Nodes and Service ranges
	s.eventually(func() error {
		age, err := replica.metrics.Read("switchyard_api_contact_age_seconds")
		if open := replica.gate.openWatches(); err == nil && (age > 2 || open != watches) {
			err = fmt.Errorf("contact is %.1f s old, with %d watches", age, open)
		}
		return err
	})
	fleet.Stop()
	mu.Lock()
	if len(sent) > 0 {
		t.Errorf("%d updates were sent, the first %+v; want none", len(sent), sent[0])
	}
	mu.Unlock()

	requests := func() int {
		return replica.gate.count(request{verb: "list"}) + replica.gate.count(request{verb: "watch"}) + replica.gate.count(request{verb: "write"})
	}
	before := requests()
	simulate()
	s.must(s.agent.Restart())
	s.backWeb(s.b)
	s.expectWeb(s.b)
	made, open := requests()-before, replica.gate.openWatches()
	t.Logf("the restart of 101 agents made %d requests, and %d watches are open", made, open)
	if made > 10 || open > watches {
		t.Errorf("want at most 10 requests and %d watches", watches)
	}
}
