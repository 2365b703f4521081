//go:build integration

package faults

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestAgentRestartAdoptsTheKernelAndWritesNothing(t *testing.T) {
	s := newStage(t, options.Source)
	sticky := objects.NewService("sticky", objects.Port(lab.TCP, 80, objects.PodPort), objects.Port(lab.UDP, 53, objects.PodPort))
	s.Apply(sticky.Affinity(600).LoadBalancer("10.0.0.0/8", "fd00::/8").ExternalLocal().BackedBy(s.a, s.b)...)
	spread := objects.NewService("spread").NodePort().External()
	s.Apply(spread.BackedBy(s.b, s.c)...)
	s.Apply(objects.NewService("empty").Backed()...)
	replica := s.startReplicas(1, direct)[0]
	s.startAgent()
	// After changes, the kernel's order is no longer the one that a fresh start would give.
	s.Apply(spread.BackedBy(s.a, s.b, s.c)...)
	s.expect(s.client, spread, s.a, s.b, s.c)
	fleet := harness.Inspect(t, replica.Address)
	fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)

	flow, err := s.client.StartFlow(s.web.Target(lab.IPv4), trafficInterval)
	s.must(err)
	traffic, writes := s.startTraffic(), s.recordWrites()
	restart := func() {
		s.must(s.agent.Restart())
		s.metrics.AwaitAtLeast(1, "switchyard_agent_connections_total")
		for _, family := range lab.Families {
			s.metrics.AwaitAtLeast(1, "kubeproxy_sync_proxy_rules_last_timestamp_seconds", "ip_family="+family.String())
		}
		fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
	}
	s.must(s.agent.Stop())
	restart()
	s.must(s.agent.Kill())
	s.must(os.RemoveAll(proxy.StateDir(s.node)))
	restart()
	s.expectUnbroken(traffic, s.a)
	s.expectUnbroken(flow, s.a)
	if written := writes(); written != "" {
		t.Fatalf("the restarts wrote:\n%s", written)
	}

	s.backWeb(s.b)
	s.expectWeb(s.b)
	if s.mode != proxy.IPVS && writes() == "" {
		t.Error("a real change was not recorded as a write")
	}
}

// recordWrites returns a function that gives the rules written since.
func (s *stage) recordWrites() func() string {
	s.t.Helper()
	if s.mode != proxy.NFTables {
		s.must(s.node.IPTables().RecordRestore())
		return func() string {
			inputs, err := s.node.IPTables().Recorded()
			s.must(err)
			return strings.Join(inputs, "")
		}
	}
	monitor, err := s.node.Start(s.node.Command("stdbuf", "-oL", "nft", "monitor"))
	s.must(err)
	// A table of the test's own shows that the monitor has come this far.
	marks := 0
	mark := func() {
		before := strings.Count(monitor.Log(), "mark-")
		s.eventually(func() error {
			if strings.Count(monitor.Log(), "mark-") > before {
				return nil
			}
			marks++
			_, err := s.node.Run("nft", "add", "table", "arp", fmt.Sprint("mark-", marks))
			return errors.Join(err, errors.New("nft monitor shows nothing"))
		})
	}
	mark()
	return func() string {
		mark()
		lines := slices.Collect(strings.Lines(monitor.Log()))
		return strings.Join(slices.DeleteFunc(lines, func(line string) bool { return !strings.Contains(line, " switchyard") || line[0] == '#' }), "")
	}
}

func TestRebootWithEverythingDownServesTheLastView(t *testing.T) {
	s := newStage(t, options.Source)
	s.Apply(s.web.LoadBalancer().ExternalLocal())
	replicas := s.startReplicas(2, direct)
	s.startAgent(auditOften...)
	// The checkpoint must be there without a clean stop.
	s.eventually(func() error {
		_, err := os.Stat(s.stateFile("checkpoint"))
		return err
	})
	servesStale := func() {
		t.Helper()
		s.expectHealthy()
		s.expectWeb(s.a)
		s.awaitMetric(s.metrics, 1, "switchyard_agent_stale")
		s.eventually(func() error {
			_, err := s.node.GetOK(t.Context(), "http://"+s.node.Addr(uint16(s.web.Spec.HealthCheckNodePort)).String())
			return err
		})
	}

	traffic := s.startTraffic()
	s.killReplicas()
	s.backWeb(s.b)
	// Longer than twice the sync period, after which a waiting change would fail the probes.
	s.metrics.AwaitAtLeast(3, "switchyard_agent_view_age_seconds")
	s.expectHealthy()
	s.must(s.agent.Restart())
	servesStale()
	s.expectUnbroken(traffic, s.a)

	for range 2 {
		s.must(s.agent.Kill())
		s.flushEverything()
		// The note of the last write is not synced, and counts only until a reboot.
		s.must(os.RemoveAll(s.stateFile("newest")))
		s.expectUnanswered(s.client, s.web.Target(lab.IPv4))
		s.must(s.agent.Restart())
		servesStale()
	}

	s.revive(replicas[1])
	s.expectWeb(s.b)
	s.awaitMetric(s.metrics, 0, "switchyard_agent_stale")
}

func TestAnOutdatedCheckpointIsWrittenOnlyAfterAFlush(t *testing.T) {
	s := newStage(t, options.Source)
	replica := s.startReplicas(1, direct)[0]
	s.startAgent(auditOften...)
	old := s.stopAndKeepCheckpoint()
	s.must(s.agent.Restart())
	s.backWeb(s.b)
	s.expectWeb(s.b)

	traffic := s.startTraffic()
	s.killReplicas()
	s.restartWithCheckpoint(old)
	s.expectHealthy()
	s.metrics.AwaitAtLeast(2, "switchyard_agent_view_age_seconds")
	s.expectUnbroken(traffic, s.b)

	s.freeze(s.agent)
	s.flushEverything()
	s.must(s.agent.Thaw())
	s.expectWeb(s.a)
	s.awaitMetric(s.metrics, 1, driftRepairs, "ip_family=IPv4", "found_by=flush")
	s.revive(replica)
	s.expectWeb(s.b)
}

func TestAUDPFlowEndsWithAServiceDeletedWhileTheAgentWasDown(t *testing.T) {
	s := newStage(t, options.Source)
	dns := objects.NewService("dns", objects.Port(lab.UDP, 53, objects.PodPort))
	s.Apply(dns.BackedBy(s.a)...)
	replica := s.startReplicas(1, direct)[0]
	s.startAgent()
	s.expect(s.client, dns, s.a)
	// An outdated checkpoint is never written, so no write of the new run removes dns.
	old := s.stopAndKeepCheckpoint()
	s.must(s.agent.Restart())
	s.backWeb(s.b)
	s.expectWeb(s.b)

	var flows []*lab.Traffic
	for _, family := range lab.Families {
		flow, err := s.client.StartFlow(dns.Target(family), trafficInterval)
		s.must(err)
		flows = append(flows, flow)
	}
	awaitFlows := func(answered bool) {
		for _, flow := range flows {
			s.eventually(func() error {
				if tally := flow.Tally(); tally.Sent == 0 || (tally.Last.Outcome == lab.Reached) != answered {
					return fmt.Errorf("want answers to be %t: %s", answered, tally)
				}
				return nil
			})
		}
	}
	awaitFlows(true)

	s.must(s.agent.Kill())
	s.killReplicas()
	s.Delete(dns.BackedBy(s.a)...)
	s.revive(replica)
	s.restartWithCheckpoint(old)
	awaitFlows(false)
}

func TestAnUnusableCheckpointIsSetAside(t *testing.T) {
	s := newStage(t, options.Source)
	replica := s.startReplicas(1, direct)[0]
	s.startAgent()
	other := s.AddNode("other")
	othersAgent := s.startAgentOn(other)
	s.expect(other.Host, s.web, s.a)
	s.must(othersAgent.Stop())
	others, err := os.ReadFile(filepath.Join(proxy.StateDir(other), "checkpoint"))
	s.must(err)
	good := s.stopAndKeepCheckpoint()
	s.killReplicas()
	flip := func(at int) []byte {
		content := slices.Clone(good)
		content[at] ^= 2
		return content
	}
	const lastByteOfFormat = 11

	traffic := s.startTraffic()
	for _, bad := range []struct {
		content []byte
		cause   string
	}{
		{good[:len(good)/2], "torn or corrupt"},
		{flip(len(good) / 2), "torn or corrupt"},
		{nil, "not a checkpoint"},
		{flip(lastByteOfFormat), "it has format 3, and this release reads format 1"},
		{others, "that of node"},
	} {
		logged := len(s.agent.Log())
		s.restartWithCheckpoint(bad.content)
		s.expectHealthy()
		if log := s.agent.Log()[logged:]; !strings.Contains(log, "set aside") || !strings.Contains(log, bad.cause) {
			t.Errorf("the log does not say that the checkpoint is set aside, with %q:\n%s", bad.cause, log)
		}
		if aside, err := os.ReadFile(s.stateFile("checkpoint.unusable")); err != nil || !bytes.Equal(aside, bad.content) {
			t.Errorf("%s: the file was not kept as it was: %v", bad.cause, err)
		}
	}
	s.expectUnbroken(traffic, s.a)

	s.backWeb(s.b)
	s.revive(replica)
	s.expectWeb(s.b)
	s.stopAndKeepCheckpoint()
}

// mountStateFolder gives the agent a small file system of its own.
func (s *stage) mountStateFolder() {
	s.t.Helper()
	dir := proxy.StateDir(s.node)
	s.must(os.MkdirAll(dir, 0o700))
	s.must(unix.Mount("tmpfs", dir, "tmpfs", 0, "size=64k"))
	s.t.Cleanup(func() { s.must(unix.Unmount(dir, unix.MNT_DETACH)) })
}

func TestABadStateFolderDoesNotStopForwarding(t *testing.T) {
	t.Parallel()
	fill := func(s *stage) {
		if err := os.WriteFile(s.stateFile("filler"), make([]byte, 1<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
			s.t.Fatalf("filling the state folder: %v", err)
		}
	}
	protect := func(s *stage) { s.must(unix.Mount("", proxy.StateDir(s.node), "", unix.MS_REMOUNT|unix.MS_RDONLY, "")) }
	for name, test := range map[string]struct {
		spoil         func(*stage)
		hasCheckpoint bool
	}{
		"Full": {fill, true}, "FullFromTheStart": {fill, false}, "ReadOnly": {protect, true}, "ReadOnlyFromTheStart": {protect, false},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t, options.Source)
			s.mountStateFolder()
			s.startReplicas(1, direct)
			if test.hasCheckpoint {
				s.startAgent(auditOften...)
				s.stopAndKeepCheckpoint()
			}
			test.spoil(s)
			s.startAgent(auditOften...)
			s.backWeb(s.b)
			s.expectWeb(s.b)
			s.metrics.AwaitAtLeast(1, "switchyard_agent_checkpoint_failures_total")
			s.awaitLog(s.agent, "Cannot save the checkpoint")
			s.expectHealthy()

			// Any checkpoint that is there still leads to a.
			traffic := s.startTraffic()
			s.killReplicas()
			s.must(s.agent.Restart())
			s.expectHealthy()
			s.expectUnbroken(traffic, s.b)
		})
	}
}
