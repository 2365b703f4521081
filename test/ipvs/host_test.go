//go:build integration && fullkernel

package ipvs

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// confine runs a command with a read-only /proc/sys and only the network capabilities.
const confine = `#!/bin/sh
exec unshare --mount sh -c 'mount -o bind,ro /proc/sys /proc/sys &&
	exec setpriv --inh-caps=-all --bounding-set=-all,+net_admin,+net_raw "$@"' sh `

func TestAMissingSchedulerIsNamed(t *testing.T) {
	s := newStage(t)
	agent := s.StartProxy(s.node, "--ipvs-scheduler=absent")
	if err := agent.Wait(t.Context()); err == nil || !strings.Contains(agent.Log(), "load the module ip_vs_absent") {
		t.Errorf("the agent ended with %v:\n%s", err, agent.Log())
	}
}

func TestAConfinedAgentFollowsOneThatSetTheSysctls(t *testing.T) {
	s := newStage(t)
	flags := []string{"--ipvs-strict-arp", "--ipvs-scheduler=lc"}
	harness.Must(t, s.start(flags...).Stop())
	got := s.run(s.node.Host, "sh", "-c", "cd /proc/sys/net/ipv4 && echo $(cat ip_forward vs/conntrack vs/expire_nodest_conn "+
		"vs/expire_quiescent_template conf/all/arp_ignore conf/all/arp_announce)")
	if want := "1 1 1 1 1 2"; got != want {
		t.Errorf("the sysctls are %s, want %s", got, want)
	}

	// Only a change of rules makes the confined agent run iptables-restore.
	s.run(s.node.Host, "iptables", "-t", "nat", "-F")
	program, err := lab.FindSwitchyardProgram("switchyard-agent")
	harness.Must(t, err)
	wrappers := t.TempDir()
	harness.Must(t, os.WriteFile(filepath.Join(wrappers, "switchyard-agent"), []byte(confine+"'"+program+`' "$@"`), 0o755))
	t.Setenv("SWITCHYARD_BIN", wrappers)
	service := objects.NewService("web")
	s.Apply(service.BackedBy(s.a, s.b)...)
	s.start(flags...)

	// The scheduler is least-connection, so a pod with an open one is passed over.
	target := service.Target(lab.IPv4)
	busy := s.connect(target).Ask(lab.AnswerTimeout)
	harness.Must(t, busy.Err)
	idle := map[string]*lab.Pod{s.a.Name: s.b, s.b.Name: s.a}[busy.Server]
	s.Expect(s.caller.Host, target, harness.Reaches(idle))
}
