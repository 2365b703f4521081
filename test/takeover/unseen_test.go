//go:build integration

package takeover

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// In these tests the agent has no hostPID, so it cannot see kube-proxy's process.

// pastTheWait is longer than the agent waits for the owner of kube-proxy's rules to show itself.
const pastTheWait = 16 * time.Second

// newAgentFirst has an agent that forwards, and holds both of kube-proxy's ports.
func newAgentFirst(t *testing.T, r route, flags ...string) *migration {
	m := newBareNode(t, r)
	m.startAgentWithoutHostPID(flags...)
	m.awaitPage(statusPort, "/readyz")
	m.awaitAgentOn(proxy.HealthPort)
	return m
}

func TestKubeProxyThatStartsSecondKeepsItsRules(t *testing.T) {
	startSecond(t, []route{
		{proxy.IPTablesNFT, proxy.IPTablesNFT},
		{proxy.IPTablesLegacy, proxy.NFTables},
		{proxy.NFTables, proxy.IPTablesLegacy},
	})
}

func startSecond(t *testing.T, routes []route) {
	for _, r := range routes {
		t.Run(fmt.Sprint(r.from, " to ", r.to), func(t *testing.T) {
			m := newAgentFirst(t, r)
			m.startKubeProxy()
			rules := m.objects(kubeProxyObject)
			m.must(m.agent.Restart())
			m.awaitPage(statusPort, "/readyz")
			m.expectKept(kubeProxyObject, rules, pastTheWait)
			m.awaitKubeProxySeen()
			m.awaitPage(proxy.HealthPort, "/healthz")

			m.must(m.kubeProxy.Kill())
			m.awaitNone(kubeProxyObject)
			m.awaitAgentOn(proxy.MetricsPort)
		})
	}
}

func TestKubeProxyThatStartsBeforeTheFirstViewKeepsItsRules(t *testing.T) {
	m := newBareNode(t, route{proxy.NFTables, proxy.NFTables})
	replica := m.ControlPlanes[0]
	m.must(replica.Freeze())
	t.Cleanup(func() { _ = replica.Thaw() })
	m.startAgentWithoutHostPID()
	m.awaitAgentOn(proxy.HealthPort)
	m.awaitAgentOn(proxy.MetricsPort)
	m.startKubeProxy()
	rules := m.objects(kubeProxyObject)
	m.must(replica.Thaw())
	m.awaitPage(statusPort, "/readyz")
	m.expectKept(kubeProxyObject, rules, pastTheWait)
}

func TestKubeProxyWithItsMetricsOnTheNodesIPKeepsItsRules(t *testing.T) {
	m := newAgentFirst(t, route{proxy.IPTablesNFT, proxy.NFTables})
	m.kubeProxyFlags = []string{fmt.Sprint("--metrics-bind-address=", m.node.IP[lab.IPv4], ":", proxy.MetricsPort)}
	m.startKubeProxy()
	m.expectKept(kubeProxyObject, m.objects(kubeProxyObject), pastTheWait)

	m.must(m.agent.Stop())
	m.awaitSuccess(m.startCleanup())
}

func TestWithNoMetricsPortKubeProxyIsFoundOnTheHealthPort(t *testing.T) {
	const noMetrics = "--metrics-bind-address="
	m := newAgentFirst(t, route{proxy.IPTablesNFT, proxy.NFTables}, noMetrics)
	// kube-proxy takes an empty address for its default, so its server is moved out of sight instead.
	m.kubeProxyFlags = []string{"--metrics-bind-address=127.0.0.1:10259"}
	m.startKubeProxy()
	rules := m.objects(kubeProxyObject)
	m.must(m.agent.Restart())
	m.expectKept(kubeProxyObject, rules, pastTheWait)
	m.awaitPage(proxy.HealthPort, "/healthz")

	m.must(m.agent.Stop())
	cleanup := m.startCleanup(noMetrics)
	m.awaitLog(cleanup, "does not answer on its metrics port")
	m.Apply(m.empty.BackedBy(m.server)...)
	m.awaitSuccess(cleanup)
}

func TestFrozenKubeProxyKeepsItsRules(t *testing.T) {
	m := newMigration(t, route{proxy.IPTablesNFT, proxy.NFTables})
	rules := m.objects(kubeProxyObject)
	m.must(m.kubeProxy.Freeze())
	m.startAgentWithoutHostPID()
	m.awaitPage(statusPort, "/readyz")
	m.expectKept(kubeProxyObject, rules, pastTheWait)
	m.must(m.kubeProxy.Kill())
	m.awaitNone(kubeProxyObject)
}

func TestRulesOfAKubeProxyThatWasNeverSeenAreRemoved(t *testing.T) {
	m := newAgentFirst(t, route{proxy.IPTablesLegacy, proxy.IPTablesLegacy})
	m.must(m.agent.Freeze())
	m.startKubeProxy()
	m.must(m.kubeProxy.Kill())
	m.must(m.agent.Thaw())

	successor := m.AddPod(m.node, "successor")
	m.Apply(m.busy.BackedBy(successor)...)
	m.awaitNone(kubeProxyObject)
	m.Expect(m.client.Host, m.busy.Targets(objects.ClusterIP, m.node.IP[lab.IPv4])[0], harness.Reaches(successor))
	m.awaitAgentOn(proxy.MetricsPort)
}

func TestAgentGetsItsPortWhenTheRemovalFails(t *testing.T) {
	m := newMigration(t, route{proxy.IPTablesNFT, proxy.NFTables})
	// This agent has no iptables, so it finds kube-proxy's chains and cannot delete them.
	path := m.t.TempDir()
	m.must(os.Symlink("/bin/mount", filepath.Join(path, "mount")))
	m.agent = m.startWithoutHostPID([]string{"PATH=" + path}, m.agentFlags()...)
	m.awaitKubeProxySeen()
	m.must(m.kubeProxy.Kill())
	m.awaitAgentOn(proxy.MetricsPort)
	m.awaitLog(m.agent, "may lack the iptables programs")
}
