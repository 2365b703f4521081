//go:build integration

package fleet

import (
	"fmt"
	"slices"
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestWaitNeverReturnsEarly(t *testing.T) { testRoundsOfWaiting(t, 12) }

// testRoundsOfWaiting replaces an endpoint, waits, and connects from every node
// with no second chance. The rounds go through every mix of the replica that is
// asked, the kind of change, and whether a replica is held back.
func testRoundsOfWaiting(t *testing.T, rounds int) {
	t.Parallel()
	s := newStage(t, options.Source, 2)
	nodes := []*lab.Node{s.AddNode("node-a"), s.AddNode("node-b"), s.AddNode("node-c")}
	old, next := s.AddPod(nodes[0], "a"), s.AddPod(nodes[1], "b")
	web := objects.NewService("web")
	s.Apply(web.BackedBy(old)...)
	s.join(nodes[0], options.Mode, 0, clusterCIDR)
	s.join(nodes[1], options.Mode, 1, clusterCIDR)
	// This node's writes take long enough for an early return to show in packets.
	s.join(nodes[2], proxy.IPTablesNFT, 1, clusterCIDR, "--iptables-min-sync-period=300ms")

	for round := range rounds {
		asked, deletes, heldBack := round%2, round/2%2 == 1, round/4%3 == 1 && s.API != nil
		change := func() { s.Apply(web.BackedBy(next)...) }
		if deletes {
			doomed := web.Slices("doomed", objects.Ready(old))
			s.Apply(append(doomed, web.BackedBy(next)...)...)
			s.await(asked, web)
			change = func() { s.Delete(doomed...) }
		}
		if heldBack {
			restore, err := lab.Cut(s.ControlPlanes[1].Host, s.API.Host)
			harness.Must(t, err)
			change()
			s.ask(0, "wait", "service/web", "--timeout=1s").want(badNews, "node-b", "node-c")
			harness.Must(t, restore())
		} else {
			change()
		}
		s.await(asked, web)
		for i := range nodes {
			for _, family := range lab.Families {
				name := fmt.Sprintf("round %d (deletion %t, held back %t)", round, deletes, heldBack)
				harness.Must(t, harness.Check{Name: name, From: nodes[len(nodes)-1-i].Host, To: web.Target(family), Want: harness.Reaches(next)}.Try())
			}
		}
		old, next = next, old
	}

	// Nothing else happens in this cluster, so a wait that needed a revision would never end.
	s.Apply(web.Label("edited", "yes").BackedBy(old)...)
	t.Log(s.ask(1, "wait", "service/web", "--timeout=15s").want(well, "default/web is live on 3 nodes"))
}

func TestWaitNamesAFrozenAgent(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	awake, asleep := s.AddNode("awake"), s.AddNode("asleep")
	s.join(awake, options.Mode, 0)
	agent := s.join(asleep, options.Mode, 1)
	harness.Must(t, agent.Freeze())
	web, pod := objects.NewService("web"), s.AddPod(awake, "a")
	s.Apply(web.BackedBy(pod)...)
	for i := range s.ControlPlanes {
		s.ask(i, "wait", "svc/web", "--timeout=4s").want(badNews, "not confirmed on 1 of 2 nodes", "asleep it is").without("awake")
	}
	harness.Must(t, agent.Thaw())
	s.await(0, web)
	harness.Must(t, harness.Check{From: asleep.Host, To: web.Target(lab.IPv4), Want: harness.Reaches(pod)}.Try())

	s.ask(0, "wait", "service/web", "-n", "elsewhere").want(badNews, "elsewhere/web does not exist", "--gone")
	s.ask(0, "wait", "service/web", "--gone").want(badNews, "still exists")
	s.Delete(web.Service)
	s.ask(0, "wait", "service/web", "--gone").want(well, "gone from 2 nodes")
	if got := asleep.Probe(web.Target(lab.IPv4), harness.Silence); got.Outcome == lab.Reached {
		t.Errorf("after the wait for its deletion, the Service still answers: %s", got)
	}
}

func TestWaitExcusesOnlyANodeThatIsDeleted(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 1)
	web := objects.NewService("web")
	s.Apply(web)
	s.ask(0, "wait", "service/web").want(badNews, "on no node", "--agent-node-selector")
	s.ask(0, "status").want(badNews, "--agent-node-selector")
	s.ask(0, "status", "--zone=misspelt", "--state=failing").want(noReply, "matches")
	s.join(s.AddNode("served"), options.Mode, 0)
	off := s.AddNode("off")
	harness.Inspect(t, s.ControlPlanes[0].Address).AwaitState(off.Name, pb.NodeState_NODE_STATE_NO_AGENT)

	waiting := s.waitBehind(web, 0)
	s.ask(0, "wait", "service/web", "--timeout=3s").want(badNews, "off it has no agent")
	s.Delete(objects.Node(off, ""))
	(<-waiting).want(well, "live on 1 node")
}

func TestWaitLeavesAReplicaThatFreezes(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	web, late := objects.NewService("web"), s.AddNode("late")
	s.Apply(web)
	harness.Inspect(t, s.ControlPlanes[0].Address).AwaitState(late.Name, pb.NodeState_NODE_STATE_NO_AGENT)

	waiting := s.waitBehind(web, 0, "--control-plane="+s.ControlPlanes[1].Address)
	s.ask(0, "wait", "service/web", "--timeout=3s").want(badNews, "late it has no agent")
	harness.Must(t, s.ControlPlanes[0].Freeze())
	s.join(late, options.Mode, 1)
	(<-waiting).want(well, "live on 1 node")
}

// waitBehind starts a wait that tries one replica first, and any in flags after it.
func (s stage) waitBehind(service *objects.Service, replica int, flags ...string) <-chan outcome {
	cmd := command(s.t, slices.Concat([]string{"wait", "service/" + service.Name, "--timeout=2m"}, s.flags(replica), flags)...)
	ended := make(chan outcome, 1)
	go func() { ended <- run(s.t, cmd) }()
	return ended
}
