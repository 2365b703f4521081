//go:build integration

package node

import (
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// fallback is how long a hook is held when the agent cannot know.
const fallback = 5 * time.Second

var patientHook = []string{harness.DrainFlag, "--drain-timeout=10m"}

func (s *stage) callHook(pod *lab.Pod, family lab.Family) *harness.Hook {
	return harness.CallHook(s.t, s.node.Host, pod.IP[family], "/drain")
}

func TestTheDrainHookTakesOnlyTheNodesCallsToItsOwnPods(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	other := s.AddNode("other")
	remote, local := s.AddPod(other, "remote", proxy.DrainPort), s.AddPod(s.node, "local", proxy.DrainPort)
	// The Node gives no range, so the agent knows its pods only from the slices.
	bare := objects.Node(s.node, "")
	bare.Spec.PodCIDR, bare.Spec.PodCIDRs = "", nil
	web := objects.NewService("web")
	s.Apply(append(web.Backed(objects.Ready(s.a), objects.Draining(local), objects.Unready(s.b), objects.Ready(remote)), bare)...)
	agent := s.start(append(patientHook, "--iptables-sync-period=1s", "--ipvs-sync-period=1s")...)

	for _, family := range lab.Families {
		s.callHook(local, family).Ends("200 drained", 0)
		s.callHook(s.b, family).Ends("200 drained", 0)
	}
	s.ExpectAll(tcpAt(s.node.Host, remote.IP, proxy.DrainPort, harness.Reaches(remote))...)
	for _, from := range []*lab.Host{s.caller.Host, s.client} {
		s.ExpectAll(tcpAt(from, local.IP, proxy.DrainPort, harness.Reaches(local))...)
		s.ExpectAll(tcpAt(from, s.node.IP, proxy.DrainPort, harness.Refused)...)
	}
	s.Apply(objects.Node(s.node, ""))
	s.AwaitSync()
	for _, family := range lab.Families {
		s.callHook(s.caller, family).Ends("200 drained", 0)
	}

	audits := s.metrics.Value("switchyard_agent_audit_duration_seconds")
	s.metrics.AwaitAtLeast(audits+2, "switchyard_agent_audit_duration_seconds")
	if repairs := s.metrics.Value("switchyard_agent_drift_repairs_total"); repairs != 0 {
		t.Errorf("the agent took its own rules for drift %v times", repairs)
	}
	s.must(agent.Stop())
	s.start()
	s.ExpectAll(tcpAt(s.node.Host, local.IP, proxy.DrainPort, harness.Reaches(local))...)
	if rules := s.run("sh", "-c", "nft list ruleset; iptables-save"); strings.Contains(strings.ToLower(rules), "drain") {
		t.Errorf("without the flag, rules of the hook are left:\n%s", rules)
	}
}

func TestTheDrainHookHoldsAPodWhileItsAgentIsAway(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	web, crashed := objects.NewService("web"), s.AddPod(s.node, "crashed")
	s.Apply(web.BackedBy(s.a, s.b, crashed)...)
	agent := s.start(patientHook...)

	underWay := s.callHook(s.a, lab.IPv4)
	harness.IsHeld(underWay)
	s.must(agent.Stop())
	underWay.Ends("200 fallback", fallback)

	refused := []*harness.Hook{s.callHook(s.a, lab.IPv4), s.callHook(s.a, lab.IPv6)}
	for _, hook := range refused {
		hook.Ends("connection refused", fallback-time.Second)
	}

	agent = s.start(patientHook...)
	cutShort := s.callHook(crashed, lab.IPv4)
	harness.IsHeld(cutShort)
	s.must(agent.Kill())
	harness.IsHeld(cutShort)
	if s.Mode == proxy.IPVS {
		return // under emulation an agent takes longer to start than a hook waits
	}
	early := s.callHook(s.b, lab.IPv4)
	s.Apply(web.BackedBy(s.a)...)
	s.start(patientHook...)
	early.Ends("200 drained", 0)
}
