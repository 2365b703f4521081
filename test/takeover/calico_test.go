//go:build integration

package takeover

import (
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestTheAgentWarnsOfCalicoWhileKubeProxyStillRuns(t *testing.T) {
	const advice = "set nftablesMode: Enabled"
	m := newMigration(t, route{proxy.NFTables, proxy.NFTables})
	m.startAgent()
	if strings.Contains(m.agent.Log(), advice) {
		t.Error("the agent warned of Calico on a node without it")
	}
	m.run("nft add table ip calico")
	m.awaitLog(m.agent, advice)

	m.must(m.kubeProxy.Kill())
	m.awaitNone(kubeProxyObject)
	if count := strings.Count(m.agent.Log(), advice); count != 1 {
		t.Errorf("the agent warned %d times", count)
	}
	m.must(m.agent.Stop())
	m.agent = m.StartProxyAs(m.Proxy, m.to, m.node, clusterCIDR)
	m.AwaitSync()
	if strings.Count(m.agent.Log(), advice) > 0 {
		t.Error("the agent warned of Calico with kube-proxy's table gone")
	}
}
