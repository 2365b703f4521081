//go:build integration

package takeover

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const (
	statusPort = 10282
	// briefDrain spares the two minutes for which IPVS remembers a closed connection.
	briefDrain = "--ipvs-drain-timeout=2s"
)

var (
	clusterCIDR = "--cluster-cidr=" + lab.PodRange.String()

	kubeProxyObject  = regexp.MustCompile(`KUBE-[\w-]+|table ip6? kube-proxy`)
	switchyardObject = regexp.MustCompile(`SWY[\w-]+|table ip6? switchyard`)
	// ipvsObject is a virtual server, or the link for their addresses.
	ipvsObject = regexp.MustCompile(`(?m)^(TCP|UDP) +\S+|kube-ipvs0`)

	// neighbours are chains that no step may touch, by table.
	neighbours = map[string]string{
		"KUBE-IPTABLES-HINT": "mangle", "KUBE-KUBELET-CANARY": "nat", "KUBE-FIREWALL": "filter", "KUBE-ROUTER-INPUT": "filter",
	}
)

// migration is one node that starts out with kube-proxy.
type migration struct {
	*harness.Cluster
	route
	t *testing.T

	node           *lab.Node
	client, server *lab.Pod
	outsider       *lab.Host
	busy, empty    *objects.Service
	// kubeProxyFlags are given to every run of kube-proxy.
	kubeProxyFlags   []string
	kubeProxy, agent *lab.Process
}

// newBareNode has Services, and no proxy yet.
func newBareNode(t *testing.T, r route) *migration {
	m := &migration{Cluster: harness.Shared(t, harness.Options{}), route: r, t: t}
	m.node = m.AddNode("node")
	m.client, m.server, m.outsider = m.AddPod(m.node, "client"), m.AddPod(m.node, "server"), m.AddClient("outsider", m.node)
	m.busy = objects.NewService("busy", objects.Port(lab.TCP, 80, objects.PodPort), objects.Port(lab.UDP, 53, objects.PodPort)).NodePort()
	m.empty = objects.NewService("empty")
	m.Apply(slices.Concat(m.busy.BackedBy(m.server), m.empty.BackedBy())...)
	return m
}

func newMigration(t *testing.T, r route) *migration {
	m := newBareNode(t, r)
	m.startKubeProxy()
	for chain, table := range neighbours {
		if !strings.Contains(m.run("iptables -S -t "+table), "-N "+chain+"\n") {
			m.run("iptables -t " + table + " -N " + chain)
		}
	}
	m.AwaitSync()
	m.Expect(m.client.Host, m.empty.Target(lab.IPv4), harness.Refused)
	return m
}

// startKubeProxy returns once it has written its rules. Packets cannot tell
// that while the agent's are there, nor can its pages, whose ports may be taken.
func (m *migration) startKubeProxy() {
	m.t.Helper()
	m.kubeProxy = m.StartProxyAs(harness.KubeProxy, m.from, m.node, append([]string{clusterCIDR, "-v=4"}, m.kubeProxyFlags...)...)
	for _, family := range lab.Families {
		synced := regexp.MustCompile(`yncProxyRules complete".*ipFamily="` + family.String())
		harness.Eventually(m.t, func() error {
			if !synced.MatchString(m.kubeProxy.Log()) {
				return fmt.Errorf("kube-proxy has not synced %s", family)
			}
			return nil
		})
	}
}

// startAgent returns once it is ready, and has seen kube-proxy.
func (m *migration) startAgent(flags ...string) {
	m.t.Helper()
	m.agent = m.StartProxyAs(harness.Switchyard, m.to, m.node,
		append([]string{clusterCIDR, briefDrain, fmt.Sprint("--status-bind-address=127.0.0.1:", statusPort)}, flags...)...)
	m.awaitPage(statusPort, "/readyz")
	m.awaitKubeProxySeen()
}

// startAgentWithoutHostPID gives the agent a PID namespace and a /proc of its own. It does not wait.
func (m *migration) startAgentWithoutHostPID(flags ...string) {
	m.t.Helper()
	variant := lab.NFT
	if m.to == proxy.IPTablesLegacy {
		variant = lab.Legacy
	}
	_, err := m.node.UseIPTables(variant)
	m.must(err)
	m.agent = m.startWithoutHostPID(nil, append(m.agentFlags(), flags...)...)
}

func (m *migration) agentFlags() []string {
	return []string{
		"--insecure", "--control-plane=" + m.ControlPlanes[0].Address, "--hostname-override=" + m.node.Name, "--proxy-mode=" + m.to.ProxyMode(),
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0",
		clusterCIDR, briefDrain, fmt.Sprint("--status-bind-address=127.0.0.1:", statusPort),
	}
}

func (m *migration) startWithoutHostPID(env []string, flags ...string) *lab.Process {
	m.t.Helper()
	program, err := lab.FindSwitchyardProgram("switchyard-agent")
	m.must(err)
	cmd := m.node.Command("sh", append([]string{"-c", `mount -t proc proc /proc && exec "$@"`, "sh", program, "--state-dir=" + proxy.StateDir(m.node)}, flags...)...)
	cmd.Env = append(cmd.Env, env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID, Unshareflags: syscall.CLONE_NEWNS}
	process, err := m.node.Start(cmd)
	m.must(err)
	return process
}

func (m *migration) awaitLog(process *lab.Process, text string) {
	m.t.Helper()
	harness.Eventually(m.t, func() error {
		if !strings.Contains(process.Log(), text) {
			return fmt.Errorf("%s has not logged %q", process, text)
		}
		return nil
	})
}

// awaitAgentOn waits until it is the agent that answers on a port.
func (m *migration) awaitAgentOn(port uint16) {
	m.t.Helper()
	harness.Eventually(m.t, func() error {
		response, err := m.node.Request(m.t.Context(), http.MethodGet, fmt.Sprintf("http://127.0.0.1:%d/healthz", port))
		if err == nil && response.Header.Get("Server") != "switchyard" {
			err = fmt.Errorf("another program answers on port %d", port)
		}
		return err
	})
}

// expectKept fails if one of the objects goes within the time.
func (m *migration) expectKept(owned *regexp.Regexp, before []string, period time.Duration) {
	m.t.Helper()
	if len(before) == 0 {
		m.t.Fatalf("the node had nothing that matches %s", owned)
	}
	for end := time.Now().Add(period); ; time.Sleep(500 * time.Millisecond) {
		now := m.objects(owned)
		if gone := slices.DeleteFunc(slices.Clone(before), func(name string) bool { return slices.Contains(now, name) }); len(gone) > 0 {
			m.t.Fatalf("the node has lost %v", gone)
		}
		if time.Now().After(end) {
			return
		}
	}
}

func (m *migration) awaitKubeProxySeen() {
	m.t.Helper()
	harness.Eventually(m.t, func() error {
		if !strings.Contains(m.awaitPage(statusPort, "/metrics"), "\nswitchyard_agent_kube_proxy_running 1\n") {
			return fmt.Errorf("%s has not seen kube-proxy", m.agent)
		}
		return nil
	})
}

func (m *migration) awaitPage(port uint16, path string) (body string) {
	m.t.Helper()
	harness.Eventually(m.t, func() (err error) {
		body, err = m.node.GetOK(m.t.Context(), fmt.Sprintf("http://127.0.0.1:%d%s", port, path))
		return err
	})
	return body
}

// objects returns the names of the node's chains, tables and sets that match,
// less the neighbours. What IPVS holds belongs to whichever proxy is alone in using it.
func (m *migration) objects(owned *regexp.Regexp) []string {
	m.t.Helper()
	var listing string
	for _, command := range []string{"nft list tables", "ipset list -n", "iptables-save", "ip6tables-save"} {
		// A listing fails if the agent removes a set that it is about to name.
		harness.Eventually(m.t, func() error {
			words := strings.Fields(command)
			output, err := m.node.Run(words[0], words[1:]...)
			if err == nil {
				listing += output
			}
			return err
		})
	}
	if m.from == proxy.IPTablesLegacy {
		listing += m.run("iptables-legacy-save") + m.run("ip6tables-legacy-save")
	}
	names := owned.FindAllString(listing, -1)
	if m.from != m.to && (m.from == proxy.IPVS && owned == kubeProxyObject || m.to == proxy.IPVS && owned == switchyardObject) {
		names = append(names, ipvsObject.FindAllString(m.run("cat /proc/net/ip_vs /proc/net/dev"), -1)...)
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return neighbours[name] != "" })
}

func (m *migration) awaitNone(owned *regexp.Regexp) {
	m.t.Helper()
	harness.Eventually(m.t, func() error {
		if left := m.objects(owned); len(left) > 0 {
			return fmt.Errorf("the node still has %v", left)
		}
		return nil
	})
}

func (m *migration) expectNeighbours() {
	m.t.Helper()
	save := "iptables-save"
	if m.from == proxy.IPTablesLegacy {
		save = "iptables-legacy-save"
	}
	listing := m.run(save)
	for chain := range neighbours {
		if !strings.Contains(listing, "\n:"+chain+" ") {
			m.t.Errorf("the chain %s is gone", chain)
		}
	}
}

func (m *migration) run(command string) string {
	m.t.Helper()
	words := strings.Fields(command)
	output, err := m.node.Run(words[0], words[1:]...)
	m.must(err)
	return output
}

func (m *migration) must(err error) {
	m.t.Helper()
	harness.Must(m.t, err)
}

// load is traffic to the busy Service, by what it is.
type load struct {
	t       *testing.T
	traffic map[string]*lab.Traffic
}

// startLoad sends TCP and UDP of both families to the ClusterIP and the NodePort.
func (m *migration) startLoad() load {
	interval := 25 * time.Millisecond
	if m.from == proxy.IPVS || m.to == proxy.IPVS {
		interval *= 40 // the processor may be emulated, which stretches any gap as much
	}
	l := load{m.t, map[string]*lab.Traffic{}}
	for _, family := range lab.Families {
		for frontend, from := range map[objects.Frontend]*lab.Host{objects.ClusterIP: m.client.Host, objects.NodePort: m.outsider} {
			for _, target := range m.busy.Targets(frontend, m.node.IP[family]) {
				m.Expect(from, target, harness.Reaches(m.server))
				l.traffic[fmt.Sprint("new connections to ", target)] = from.StartTraffic(target, interval)
				// IPVS keeps connections in a table of its own, so they cannot move into it, and leave it only by a drain.
				if target.Protocol == lab.TCP && (m.from == proxy.IPVS) == (m.to == proxy.IPVS) {
					flow, err := from.StartFlow(target, interval)
					m.must(err)
					l.traffic[fmt.Sprint("one connection to ", target)] = flow
				}
			}
		}
	}
	return l
}

// expectNoFailure lets each kind of traffic go on a little, and then judges all of it.
func (l load) expectNoFailure(step string) {
	l.t.Helper()
	sent := 0
	for name, traffic := range l.traffic {
		enough := traffic.Tally().Sent + 3
		harness.Eventually(l.t, func() error {
			if tally := traffic.Tally(); tally.Sent < enough {
				return fmt.Errorf("%s are stuck: %s", name, tally)
			}
			return nil
		})
		tally := traffic.Tally()
		if sent += tally.Sent; tally.Failed > 0 {
			l.t.Errorf("by the end of %s, %s: %s", step, name, tally)
		}
	}
	l.t.Logf("%d requests by the end of %s", sent, step)
}
