//go:build e2e

package e2e

import (
	"slices"
	"strings"
	"testing"
)

func TestChangeMode(t *testing.T) {
	c := installed(t)
	c.with("MODE=iptables").follow("migrate.md", "Changing mode")
	c.expectRules(c.nodes, iptablesRules)
	c.replaceServers()
	c.with("MODE=nftables").follow("migrate.md", "Changing mode")
	c.expectRules(c.nodes, nftablesRules)
	c.replaceServers()
}

func (c *cluster) replicaNodes() []string {
	return strings.Fields(c.run("kubectl -n kube-system get pods -l app.kubernetes.io/component=controlplane -o 'jsonpath={.items[*].spec.nodeName}'"))
}

func TestDrainAReplicasNode(t *testing.T) {
	c := installed(t)
	// The first node has the only DNS server, so take the other replica's.
	node := slices.Max(c.replicaNodes())
	c.with("NODE="+node).follow("install.md", "Drain a node")
	if nodes := c.replicaNodes(); len(nodes) != 2 || slices.Contains(nodes, node) {
		t.Errorf("after draining %s the replicas are on %v", node, nodes)
	}
	c.replaceServers()
}
