//go:build integration

package node

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// agentCommand has none of the flags that lead to a control plane.
func (s *stage) agentCommand(flags ...string) *exec.Cmd {
	s.t.Helper()
	program, err := lab.FindSwitchyardProgram("switchyard-agent")
	s.must(err)
	return s.node.Command(program, append(flags, "--state-dir="+proxy.StateDir(s.node), "--conntrack-max-per-core=0")...)
}

func (s *stage) cleanUp() {
	s.t.Helper()
	_, err := s.node.Net.Output(s.agentCommand("--cleanup"))
	s.must(err)
}

// elaborate returns a Service that needs every kind of kernel object.
func elaborate() *objects.Service {
	return objects.NewService("web").External().LoadBalancer(lab.PodRange.Strings()...).ExternalLocal().Affinity(60)
}

func TestAChangeOfModeFailsNoConnectionAndLeavesNothing(t *testing.T) {
	for _, other := range modes {
		if other != options.Mode {
			t.Run("to "+string(other)+" and back", func(t *testing.T) { testRoundTrip(newStage(t), other) })
		}
	}
}

func testRoundTrip(s *stage, other proxy.Mode) {
	service := elaborate()
	s.Apply(service.BackedBy(s.a)...)
	agent := s.start()
	before := s.readKernel()
	if len(before[s.Mode]) == 0 {
		s.t.Fatalf("the kernel shows nothing of %s mode", s.Mode)
	}
	load := s.startLoad(service)

	s.must(agent.Stop())
	// IPVS remembers a closed connection for two minutes.
	const briefDrain = "--ipvs-drain-timeout=2s"
	agent = s.launch(other, s.node, briefDrain)
	harness.Eventually(s.t, func() error {
		left := s.readKernel()[s.Mode]
		if other == proxy.IPVS { // which has iptables rules of its own
			left = slices.DeleteFunc(left, func(line string) bool { return strings.Contains(line, "SWYV") })
		}
		if len(left) > 0 {
			return fmt.Errorf("%s mode has left %q", s.Mode, left)
		}
		return nil
	})
	s.Apply(service.BackedBy(s.b)...)
	load.reaches(s.b)

	s.must(agent.Stop())
	s.Apply(service.BackedBy(s.a)...)
	s.launch(s.Mode, s.node, briefDrain)
	s.awaitKernel("back in the first mode", before)
	load.reaches(s.a)
	load.finish()
}

func TestAutoModeMovesANodeThatCanToNFTables(t *testing.T) {
	s, service := newStage(t), elaborate()
	s.Apply(service.BackedBy(s.a)...)
	s.must(s.start().Stop())
	s.Apply(service.BackedBy(s.b)...)
	s.start("--proxy-mode=auto")
	s.expect(service, harness.Reaches(s.b))
	s.fleet.AwaitNode(s.node.Name, func(status *pb.NodeStatus) bool { return status.GetMode() == "nftables" })
}

// foreignTables have objects that the agent has no use for, and one of them is
// in a table that iptables then cannot list.
const foreignTables = `
table inet theirs {
	quota allowance { over 1 mbytes }
	set ranges { type ipv4_addr . inet_service; flags interval; elements = { 192.0.2.0/24 . 1-9 } }
	chain input { type filter hook input priority 10; ip saddr . tcp dport @ranges quota name allowance drop; }
}
table ip mangle {
	chain PREROUTING { type filter hook prerouting priority mangle; ip dscp vmap { 9 : accept, 11 : drop }; }
}`

func TestOtherProgramsRulesOutliveTheAgentAndItsCleanUp(t *testing.T) {
	s := newStage(t)
	s.run("nft", foreignTables)
	var theirs []harness.Check
	for i, program := range []string{"iptables-nft", "iptables-legacy"} {
		address := lab.ExternalRange.Nth(uint16(65400 + i))[lab.IPv4]
		s.run("sh", "-ec", `$0 -t nat -N THEIRS; $0 -t nat -A PREROUTING -j THEIRS; $0 -N THEIRS; $0 -A FORWARD -j THEIRS
			$0 -t nat -A THEIRS -d $1 -p tcp -m comment --comment 'not "SWY-" -j' -j DNAT --to-destination $2`,
			program, address.String(), s.b.Addr(objects.PodPort).String())
		theirs = append(theirs, harness.Check{From: s.client, To: lab.TCP.To(address, objects.ServicePort), Want: harness.Reaches(s.b)})
	}
	// iptables-nft makes a built-in chain at its first use, and leaves it there empty.
	const emptyOutput = "\n\tchain OUTPUT {\n\t\ttype route hook output priority mangle; policy accept;\n\t}\n"
	mangle := func() string {
		return strings.Replace(s.run("nft", "list", "table", "ip", "mangle"), emptyOutput, "", 1)
	}
	before, mangleBefore := s.readKernel(), mangle()

	service := elaborate()
	agent := s.start()
	for _, pods := range [][]*lab.Pod{{s.a}, nil, {s.b}} {
		s.Apply(service.BackedBy(pods...)...)
		s.expect(service, harness.Reaches(pods...))
	}
	s.must(agent.Restart())
	s.AwaitSync()
	s.ExpectAll(theirs...)
	s.must(agent.Stop())

	for _, when := range []string{"after one clean-up", "after a second"} {
		s.cleanUp()
		s.awaitKernel(when, before)
	}
	if after := mangle(); after != mangleBefore {
		t.Errorf("the mangle table was\n%s\nand is\n%s", mangleBefore, after)
	}
	s.expect(service, harness.ReachesHost(s.upstream))
	s.ExpectAll(theirs...)
}

func TestWhatTheHostLacksIsNamedBeforeAnythingIsTouched(t *testing.T) {
	s := newStage(t)
	service := elaborate()
	s.Apply(service.BackedBy(s.a)...)
	s.must(s.start().Stop())
	before := s.readKernel()
	s.Apply(service.BackedBy(s.b)...) // which an agent that got as far as writing would show

	agent := func(mode string, flags ...string) *exec.Cmd {
		return s.agentCommand(append(flags, "--proxy-mode="+mode, "--insecure", "--hostname-override="+s.node.Name, "--control-plane="+s.ControlPlanes[0].Address)...)
	}
	withOnly := func(programs ...string) *exec.Cmd {
		command, dir := agent("iptables"), t.TempDir()
		for _, name := range programs {
			s.must(os.Symlink(filepath.Join(s.node.IPTables().Dir, name), filepath.Join(dir, name)))
		}
		command.Env = append(command.Env, "PATH="+dir)
		return command
	}
	for want, command := range map[string]*exec.Cmd{
		"iptables is missing":         withOnly(),
		"iptables-restore is missing": withOnly("iptables", "iptables-save"),
		"this kernel has no IPVS":     agent("ipvs", "--ipvs-scheduler=absent"),
		"CAP_NET_ADMIN": s.node.Command("setpriv",
			append([]string{"--inh-caps=-net_admin", "--bounding-set=-net_admin"}, agent(s.Mode.ProxyMode()).Args...)...),
	} {
		process, err := s.node.Start(command)
		s.must(err)
		harness.Eventually(t, func() error {
			if process.Running() {
				return fmt.Errorf("the agent runs, and should have said %q", want)
			}
			return nil
		})
		if process.Wait(t.Context()) == nil || !strings.Contains(process.Log(), want) {
			t.Errorf("want a failure that says %q:\n%s", want, process.Log())
		}
	}
	s.awaitKernel("after the failed starts", before)
	s.expect(service, harness.Reaches(s.a))
}

// IPVS binds ClusterIPs to the node, and they stay there until a takeover has ended.
func TestANodeThatHoldsAClusterIPReachesOtherNodesThroughIt(t *testing.T) {
	s := newStage(t)
	far, service := s.AddPod(s.AddNode("remote"), "far"), objects.NewService("web")
	s.Apply(service.BackedBy(far)...)
	for _, family := range lab.Families {
		if s.Mode != proxy.IPVS {
			s.run("ip", "address", "add", service.Target(family).Address.Addr().String(), "dev", "lo")
		}
	}
	s.StartProxyAs(harness.Switchyard, s.Mode, s.node) // with no way to tell pods from other sources
	for _, family := range lab.Families {
		target := service.Target(family)
		target.Source = target.Address.Addr()
		s.Expect(s.node.Host, target, harness.Reaches(far))
	}
}
