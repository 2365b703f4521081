//go:build integration

package fleet

import (
	"strings"
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

// says waits until every replica gives an answer.
func (s stage) says(status int, args []string, phrases ...string) {
	s.t.Helper()
	for i := range s.ControlPlanes {
		harness.Eventually(s.t, func() error { return s.ask(i, args...).check(status, phrases...) })
	}
}

func TestEveryReplicaTellsTheWholeFleetsHistory(t *testing.T) {
	t.Parallel()
	s := newStage(t, options.Source, 2)
	home, away := s.AddNode("home"), s.AddNode("away")
	old, next, web := s.AddPod(home, "old"), s.AddPod(home, "next"), objects.NewService("web").Families(lab.IPv4)
	s.join(home, options.Mode, 0, "--iptables-sync-period=1s")
	other := s.simulate(1, simulated.Options{Node: away.Name})
	watch, err := s.AddHost("desk").Start(command(t, append(s.flags(0), "history", "-w")...))
	harness.Must(t, err)
	awaitPrinted(t, watch, "reaches back to")
	ofWeb := []string{"history", "service/web"}

	s.Apply(web.BackedBy(old)...)
	s.await(0, web)
	s.says(well, ofWeb, "default/web was created; 2 nodes: half in", "clusterIPs: "+web.Target(lab.IPv4).Address.Addr().String(), "absent -> ready")

	other.Set(simulated.Condition{Stuck: true})
	s.Apply(web.Slices("main", objects.Draining(old), objects.Ready(next))...)
	s.says(well, ofWeb, "not confirmed by away "+old.IP[lab.IPv4].String(), "ready -> terminating")
	s.says(well, []string{"history", "--node=away"}, "not confirmed by away", "away: in sync -> behind")
	other.Set(simulated.Condition{})
	s.says(well, append(ofWeb, "--limit=1"), "newest 1 entries", "(slowest: away 1")

	deleteByHand(t, home, web.Target(lab.IPv4).Address, next.Addr(objects.PodPort))
	s.says(well, []string{"history", "--node=home"}, "home started its agent", "home repaired its rules in IPv4")
	s.Apply(web.Affinity(60))
	s.says(well, ofWeb, "sessionAffinity: ClientIP for 1m0s")
	s.Delete(web)
	s.says(well, ofWeb, "default/web was deleted")
	awaitPrinted(t, watch, "default/web was deleted")
	if log := watch.Log(); strings.Count(log, "default/web was created") != 1 || strings.Count(log, "ready -> terminating") != 1 {
		t.Errorf("the watch has repeated or lost an entry:\n%s", log)
	}

	s.ask(0, "history", "service/wbe").want(noReply, "does not exist")
	s.ask(0, "history", "--node=nowhere").want(noReply, `no node "nowhere"`)
	s.ask(0, "history", "--since=1ms").want(well, "No entry matches")
	answer := grpcurl(t, "-plaintext", "-d", `{"service": "default/web"}`, s.ControlPlanes[1].Address, "switchyard.v1.Inspect/History").want(well)
	if first := decode(t, answer.stdout, &pb.HistoryResponse{}).GetEntries()[0].GetChange(); first.GetArrival().GetNodes() != 2 {
		t.Errorf("the first change is {%v}", first)
	}

	harness.Must(t, s.ControlPlanes[0].Kill())
	harness.Eventually(t, func() error {
		return s.ask(1, ofWeb...).check(well, "are not counted, since they cannot be asked: "+s.replicaName(0))
	})
	harness.Must(t, s.ControlPlanes[0].Restart())
	s.says(well, ofWeb, "default/web was created")
}
