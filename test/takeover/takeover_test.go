//go:build integration

package takeover

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestMain(m *testing.M) { netns.Main(m) }

// route is kube-proxy's mode and the agent's.
type route struct{ from, to proxy.Mode }

func TestTakeoverAndRollback(t *testing.T) {
	travel(t, []route{
		{proxy.IPTablesNFT, proxy.IPTablesNFT},
		{proxy.IPTablesNFT, proxy.NFTables},
		{proxy.IPTablesLegacy, proxy.IPTablesLegacy},
		{proxy.IPTablesLegacy, proxy.NFTables},
		{proxy.NFTables, proxy.NFTables},
		{proxy.NFTables, proxy.IPTablesNFT},
	})
}

func travel(t *testing.T, routes []route) {
	for _, r := range routes {
		t.Run(fmt.Sprint(r.from, " to ", r.to), func(t *testing.T) {
			m := newMigration(t, r)
			traffic := m.startLoad()
			m.takeOver()
			m.Apply(m.empty.BackedBy(m.server)...)
			m.Expect(m.client.Host, m.empty.Target(lab.IPv4), harness.Reaches(m.server))
			m.Expect(m.client.Host, m.empty.Target(lab.IPv6), harness.Reaches(m.server))
			traffic.expectNoFailure("the takeover")
			m.rollBack()
			traffic.expectNoFailure("the rollback")
		})
	}
}

// takeOver runs the agent beside kube-proxy, and then alone.
func (m *migration) takeOver() {
	m.t.Helper()
	before := m.objects(kubeProxyObject)
	m.startAgent()
	if during := m.objects(kubeProxyObject); len(before) == 0 || strings.Join(during, " ") != strings.Join(before, " ") {
		m.t.Fatalf("kube-proxy had %v, and with the agent beside it has %v", before, during)
	}
	if !strings.Contains(m.agent.Log(), "kube-proxy is running") {
		m.t.Error("the agent did not warn of kube-proxy")
	}
	m.must(m.kubeProxy.Kill())
	m.awaitNone(kubeProxyObject)
	m.expectNeighbours()
	m.awaitPage(proxy.HealthPort, "/healthz")
	m.awaitAgentOn(proxy.MetricsPort)
	if strings.Contains(m.agent.Log(), "\tERROR\t") {
		m.t.Errorf("the agent logged an error:\n%s", m.agent.Log())
	}
}

// rollBack brings kube-proxy back and cleans up, with the control plane dead.
func (m *migration) rollBack() {
	m.t.Helper()
	replica := m.ControlPlanes[0]
	m.must(replica.Kill())
	m.startKubeProxy()
	m.must(m.agent.Stop())
	if len(m.objects(switchyardObject)) == 0 {
		m.t.Fatal("the agent's rules did not outlast it")
	}
	m.awaitSuccess(m.startCleanup())
	if left := m.objects(switchyardObject); len(left) > 0 {
		m.t.Errorf("--cleanup left %v", left)
	}
	m.expectNeighbours()
	m.Expect(m.client.Host, m.empty.Target(lab.IPv4), harness.Reaches(m.server))
	m.must(replica.Restart()) // for the next test
	m.must(replica.AwaitReady(m.t.Context()))
}

func TestKubeProxyThatReturnsIsRetiredAgain(t *testing.T) {
	m := newMigration(t, route{proxy.IPTablesNFT, proxy.IPTablesNFT})
	m.takeOver()
	m.startKubeProxy()
	m.awaitKubeProxySeen()
	m.must(m.kubeProxy.Kill())

	successor := m.AddPod(m.node, "successor")
	m.Apply(m.busy.BackedBy(successor)...)
	m.Expect(m.client.Host, m.busy.Targets(objects.ClusterIP, m.node.IP[lab.IPv4])[0], harness.Reaches(successor))
	m.awaitNone(kubeProxyObject)
}

func TestMarkChainStaysWhileAnotherChainUsesIt(t *testing.T) {
	m := newMigration(t, route{proxy.IPTablesNFT, proxy.NFTables})
	m.run("iptables -t nat -N CNI-DN-EXAMPLE")
	m.run("iptables -t nat -A CNI-DN-EXAMPLE -j KUBE-MARK-MASQ")
	m.startAgent()
	m.must(m.kubeProxy.Kill())
	m.awaitNone(regexp.MustCompile(`KUBE-(SERVICES|SVC-|SEP-|POSTROUTING)`))
	rules := m.run("iptables -t nat -S")
	for _, want := range []string{"-A CNI-DN-EXAMPLE -j KUBE-MARK-MASQ", "-A KUBE-MARK-MASQ -j MARK"} {
		if !strings.Contains(rules, want) {
			t.Errorf("%q is gone from:\n%s", want, rules)
		}
	}
}
