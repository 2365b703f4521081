//go:build integration

package fleet

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// roll returns one line for each node: its name, state and replica.
func roll(fleet *pb.ListNodesResponse) (lines []string) {
	for _, node := range fleet.GetNodes() {
		lines = append(lines, strings.TrimSpace(fmt.Sprint(node.GetName(), " ", strings.TrimPrefix(node.GetState().String(), "NODE_STATE_"), " ", node.GetReplica())))
	}
	return append(lines, fmt.Sprint(fleet.GetSummary().GetNodes(), " nodes"))
}

// awaitRoll waits until a replica gives these lines of [roll]. It allows for the
// half minute that a replica gives a silent agent.
func (s stage) awaitRoll(replica int, want ...string) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), lab.WaitTimeout)
	defer cancel()
	fleet := harness.Inspect(s.t, s.ControlPlanes[replica].Address)
	harness.Must(s.t, lab.Poll(ctx, func() error {
		page, err := fleet.ListNodes(ctx, &pb.ListNodesRequest{})
		if diff := cmp.Diff(want, roll(page)); err == nil && diff != "" {
			err = fmt.Errorf("the fleet (-want +got):\n%s", diff)
		}
		return err
	}))
}

func TestEveryWindowShowsTheSameFleet(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	one, two := s.replicaName(0), s.replicaName(1)
	sound, frozen, failing := s.AddNode("sound"), s.AddNode("frozen"), s.AddNode("failing")
	s.Apply(objects.Node(sound, "east"))
	s.join(sound, proxy.NFTables, 0)
	frozenAgent := s.join(frozen, proxy.NFTables, 1)
	s.join(failing, proxy.IPTablesNFT, 0)
	s.awaitRoll(1, "failing IN_SYNC "+one, "frozen IN_SYNC "+two, "sound IN_SYNC "+one, "3 nodes")
	s.ask(1, "status").want(well, "Healthy: 3 nodes, 2 replicas", "3 in sync").without("sound")

	harness.Must(t, frozenAgent.Freeze())
	web := objects.NewService("web")
	s.Apply(web.BackedBy(s.AddPod(sound, "a"))...)
	s.awaitRoll(0, "failing IN_SYNC "+one, "frozen BEHIND "+two, "sound IN_SYNC "+one, "3 nodes")
	s.ask(0, "status", "--max-lag=1ms").want(badNews, "1 of 3 nodes", "frozen behind")

	harness.Must(t, failing.IPTables().FailRestore())
	s.Apply(web.BackedBy(s.AddPod(sound, "b"))...)
	s.AddNode("bare")
	want := []string{"bare NO_AGENT", "failing FAILING " + one, "frozen STALE " + two, "sound IN_SYNC " + one, "4 nodes"}
	s.awaitRoll(0, want...)
	s.awaitRoll(1, want...)
	// Being stale passes, so the windows are compared in the state that lasts.
	want[2] = "frozen DISCONNECTED " + two
	s.awaitRoll(0, want...)

	for i, replica := range s.ControlPlanes {
		page, err := replica.Host.GetOK(t.Context(), replica.URL+"/api/v1/nodes")
		harness.Must(t, err)
		for window, document := range map[string]string{
			"status":  s.ask(i, "status", "-o", "json").want(badNews).stdout,
			"grpcurl": grpcurl(t, "-plaintext", replica.Address, "switchyard.v1.Inspect/ListNodes").want(well).stdout,
			"JSON":    page,
		} {
			if diff := cmp.Diff(want, roll(decode(t, document, &pb.ListNodesResponse{}))); diff != "" {
				t.Errorf("%s from replica %d (-want +got):\n%s", window, i, diff)
			}
		}
		table := s.ask(i, "status").want(badNews, "3 of 4 nodes", "1 in sync, 1 failing, 1 disconnected, 1 no agent",
			one+" serving 2", two+" serving 0", "failing failing - iptables", "frozen disconnected - nftables", "bare no agent").without("sound")
		if at := func(node string) int { return strings.Index(table.stdout, "\n"+node) }; at("failing") > at("frozen") || at("frozen") > at("bare") {
			t.Errorf("want the worst node first from %s", table)
		}
		t.Log(table)
	}
	s.ask(1, "status", "--zone=east", "--all").want(well, "1 selected node", "sound in sync east").without("frozen")
	s.ask(1, "status", "--state=no-agent").want(badNews, "bare").without("frozen")
	s.ask(1, "status", "nowhere").want(noReply, "none of the fleet's 4 nodes matches")
	t.Log(s.ask(1, "wait", "service/web", "--timeout=3s").want(badNews, "3 of 4 nodes", "bare it has no agent", "frozen its agent is disconnected", "failing it"))
	s.ask(1, "explain", "--node=frozen", "service/web").want(badNews, "could not be checked: its agent is disconnected")
	t.Log(s.ask(1, "explain", "--node=failing", "service/web").want(badNews).without("agrees"))
}

func TestAnAgentThatMovesIsCountedOnce(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	node := s.AddNode("rover")
	agent := s.join(node, proxy.NFTables, 0)

	// The first replica is not told that the agent has left, and keeps its stream.
	_, err := lab.Cut(node.Host, s.ControlPlanes[0].Host)
	harness.Must(t, err)
	harness.Must(t, agent.Kill())
	s.join(node, proxy.NFTables, 1)
	for i := range s.ControlPlanes {
		s.awaitRoll(i, "rover IN_SYNC "+s.replicaName(1), "1 nodes")
	}
	web := objects.NewService("web")
	s.Apply(web.BackedBy(s.AddPod(node, "a"))...)
	s.ask(0, "wait", "service/web").want(well, "live on 1 node ")
	s.ask(0, "explain", "--node=rover", "service/web").want(well, "agrees")
	s.ask(0, "status").want(well, "Healthy: 1 node,")
}

func TestAnUnreachableReplicaIsNeverHealth(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	near, far := s.AddNode("near"), s.AddNode("far")
	web := objects.NewService("web")
	s.Apply(web.BackedBy(s.AddPod(near, "a"))...)
	s.join(near, proxy.NFTables, 0)
	s.join(far, proxy.NFTables, 1)
	healthy := []string{"far IN_SYNC " + s.replicaName(1), "near IN_SYNC " + s.replicaName(0), "2 nodes"}
	s.awaitRoll(0, healthy...)
	s.ask(0, "explain", "--node=far", "service/web").want(well, "agrees")

	restore, err := lab.Cut(s.ControlPlanes[0].Host, s.ControlPlanes[1].Host)
	harness.Must(t, err)
	t.Log(s.ask(0, "status").want(badNews, "1 of 2 nodes, 1 of 2 replicas", s.replicaName(1)+" unreachable", "far stale"))
	s.ask(0, "wait", "service/web", "--timeout=3s").want(badNews, "1 of 2 nodes", "far it is stale")
	s.ask(0, "explain", "--node=far", "service/web").want(badNews, "could not be checked")
	harness.Must(t, restore())
	s.awaitRoll(0, healthy...)

	// A frozen replica still accepts connections, and must not hold the command up.
	harness.Must(t, s.ControlPlanes[0].Freeze())
	run(t, command(t, append(s.flags(0), "--control-plane="+s.ControlPlanes[1].Address, "status")...)).want(badNews, s.replicaName(0)+" unreachable")
}

func TestWatchOutlastsItsReplica(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 1)
	watch, err := s.AddHost("desk").Start(command(t, append(s.flags(0), "status", "--watch", "--interval=200ms")...))
	harness.Must(t, err)
	awaitPrinted(t, watch, "Fleet: 0 in sync")
	harness.Must(t, s.ControlPlanes[0].Kill())
	awaitPrinted(t, watch, "Lost the control plane")
	s.AddNode("newcomer")
	harness.Must(t, s.ControlPlanes[0].Restart())
	awaitPrinted(t, watch, "newcomer")
	harness.Must(t, watch.Stop())
}

func awaitPrinted(t *testing.T, process *lab.Process, phrase string) {
	t.Helper()
	harness.Eventually(t, func() error {
		if !strings.Contains(process.Log(), phrase) {
			return fmt.Errorf("%s has not printed %q", process, phrase)
		}
		return nil
	})
}
