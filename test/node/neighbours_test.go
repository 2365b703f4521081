//go:build integration

package node

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// onlyIn runs a test if the mode is one of those that have its behaviour.
func onlyIn(t *testing.T, test func(*testing.T), modes ...proxy.Mode) {
	for _, mode := range modes {
		if mode == options.Mode {
			t.Run(string(mode), test)
		}
	}
}

// iptables-nft refuses to list a table, or a chain, that has a rule which only nft can express.
func TestRulesMadeByNFTInIPTablesTables(t *testing.T) {
	onlyIn(t, func(t *testing.T) {
		s := newStage(t)
		const native = "ct state established tcp dport { 1, 2 } accept"
		s.run("iptables-nft", "-A", "OUTPUT", "-p", "sctp", "-j", "ACCEPT")
		s.run("nft", "table ip filter { chain other { "+native+"; }; }; table ip nat { chain other { "+native+"; }; }; add rule ip filter OUTPUT "+native)
		web := objects.NewService("web")
		s.Apply(web.BackedBy(s.a)...)
		agent := s.start("--iptables-sync-period=1s", "--ipvs-sync-period=1s")
		s.expect(web, harness.Reaches(s.a))

		ours := map[proxy.Mode]string{proxy.IPTablesNFT: "SWY-FORWARD", proxy.IPVS: "SWYV-FORWARD"}[s.Mode]
		s.run("nft", "insert rule ip filter "+ours+" ct state established tcp dport { 3, 4 } accept")
		s.metrics.AwaitAtLeast(1, "switchyard_agent_drift_repairs_total", "found_by=audit")
		s.Apply(web.BackedBy(s.b)...)
		s.expect(web, harness.Reaches(s.b))
		s.run("iptables-nft", "-S", ours)

		s.must(agent.Stop())
		s.must(s.StartProxy(s.node, "--cleanup").Wait(t.Context()))
		if left := s.run("nft", "list", "ruleset"); strings.Contains(left, "SWY") || strings.Count(left, "dport { 1, 2 }") != 3 {
			t.Errorf("the clean-up left:\n%s", left)
		}
	}, proxy.IPTablesNFT, proxy.IPVS)
}

// In a pod /proc/sys is read-only, so the agent cannot undo what a hardening script sets.
func TestASysctlThatCannotBeSetFailsNoSync(t *testing.T) {
	onlyIn(t, func(t *testing.T) {
		s := newStage(t)
		web := objects.NewService("web").NodePort()
		s.Apply(web.BackedBy(s.a)...)
		s.must(s.StartProxy(s.node, "--init-only").Wait(t.Context()))
		s.run("sh", "-c", "echo 0 >/proc/sys/net/ipv4/"+map[bool]string{false: "conf/all/route_localnet", true: "vs/expire_nodest_conn"}[s.Mode == proxy.IPVS])

		program, err := lab.FindSwitchyardProgram("switchyard-agent")
		s.must(err)
		cmd := s.node.Command("sh", "-c", `mount -o bind,ro /proc/sys /proc/sys && exec "$@"`, "sh", program,
			"--insecure", "--control-plane="+s.ControlPlanes[0].Address, "--hostname-override="+s.node.Name, "--proxy-mode="+s.Mode.ProxyMode(),
			"--state-dir="+proxy.StateDir(s.node), "--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0")
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		agent, err := s.node.Start(cmd)
		s.must(err)
		s.expect(web, harness.Reaches(s.a))
		s.Apply(web.BackedBy(s.b)...)
		s.ExpectAll(s.checks(s.client, web, objects.NodePort, harness.Reaches(s.b))...)
		s.fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
		if log := agent.Log(); !strings.Contains(log, "read-only file system") || strings.Contains(log, "\tERROR\t") {
			t.Errorf("want a warning and no error, and got:\n%s", log)
		}
	}, proxy.IPTablesNFT, proxy.IPTablesLegacy, proxy.IPVS)
}

func TestAScrapeRunsNoProgram(t *testing.T) {
	onlyIn(t, func(t *testing.T) {
		s := newStage(t)
		web := objects.NewService("web").NodePort()
		s.Apply(web.BackedBy(s.a)...)
		agent := s.start("--repair-drift=false")
		s.Expect(s.node.Host, web.Targets(objects.NodePort, netip.MustParseAddr("127.0.0.1"))[0], harness.Reaches(s.a))
		// The kernel adds a child's page faults to its parent's account when the child ends.
		childFaults := func() string {
			stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", agent.PID()))
			s.must(err)
			return strings.Fields(string(stat))[10]
		}
		harness.Eventually(t, func() error {
			before := childFaults()
			if got := s.metrics.Value("kubeproxy_iptables_localhost_nodeports_accepted_packets_total"); got == 0 {
				t.Fatal("no connection to 127.0.0.1 was counted")
			}
			if childFaults() != before {
				return errors.New("the agent ran a program during a scrape")
			}
			return nil
		})
	}, proxy.IPTablesNFT, proxy.IPTablesLegacy)
}

func TestTheAgentNamesTheOldestNFTThatCanListItsTable(t *testing.T) {
	onlyIn(t, func(t *testing.T) {
		if log := newStage(t).start().Log(); !strings.Contains(log, "nft, it must be 1.0.3 or newer") {
			t.Errorf("the agent logged:\n%s", log)
		}
	}, proxy.NFTables)
}

func TestAnAuditThatHangsHoldsNoChange(t *testing.T) {
	onlyIn(t, func(t *testing.T) {
		s := newStage(t)
		web := objects.NewService("web")
		s.Apply(web.BackedBy(s.a)...)
		s.start("--iptables-sync-period=1s")
		s.must(s.node.IPTables().StallListings())
		hangs := func() error {
			if !s.node.IPTables().FirstListingHangs() {
				return errors.New("no audit hangs")
			}
			return nil
		}
		harness.Eventually(t, hangs)
		s.Apply(web.BackedBy(s.b)...)
		s.expect(web, harness.Reaches(s.b))
		s.must(hangs())
	}, proxy.IPTablesNFT)
}

// iptables-nft begins a listing again after any program's commit.
func TestRulesAreReadBackBesideABusyTable(t *testing.T) {
	onlyIn(t, func(t *testing.T) {
		s := newStage(t)
		web := objects.NewService("web")
		all, endpoints := web.BackedBy(s.a), []objects.Endpoint{}
		for n := range uint16(20) {
			endpoints = append(endpoints, objects.Endpoint{IP: lab.PodRange.Nth(60000 + n), Node: "elsewhere"})
		}
		for n := range 500 {
			all = append(all, objects.NewService(fmt.Sprint("other-", n)).Families(lab.IPv4).Backed(endpoints...)...)
		}
		s.Apply(all...)
		agent := s.start()
		_, err := s.node.Start(s.node.Command("sh", "-c", "while nft 'add table ip busy; delete table ip busy'; do sleep 0.01; done"))
		s.must(err)

		s.must(agent.Stop())
		s.Apply(web.BackedBy(s.b)...)
		s.launch(s.Mode, s.node)
		s.expect(web, harness.Reaches(s.b))
	}, proxy.IPTablesNFT)
}
