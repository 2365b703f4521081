//go:build e2e

package e2e

import (
	"regexp"
	"testing"
	"time"
)

// longerThanATakeover is enough for an agent that starts to remove rules that it takes for abandoned.
const longerThanATakeover = 25 * time.Second

// prepared returns a cluster that runs kubeadm's kube-proxy, and is ready to migrate, with traffic under way.
func prepared(t *testing.T) *cluster {
	c := withoutProxy(t)
	c.run(`
		kubectl -n kube-system get configmap switchyard-e2e -o 'jsonpath={.data.kube-proxy\.yaml}' | kubectl apply -f -
		kubectl -n kube-system rollout status daemonset kube-proxy`)
	c.expectRules(c.nodes, kubeProxyRules)
	c.startTraffic(c.nodes...)
	c.follow("migrate.md", "Prepare")
	return c
}

func (c *cluster) move(nodes ...string) {
	c.t.Helper()
	for _, node := range nodes {
		c.with("NODE="+node).follow("migrate.md", "Move a node")
	}
	c.expectRules(nodes, iptablesRules)
}

func TestMigrateAndRollBackOneNode(t *testing.T) {
	c := prepared(t)
	node := c.nodes[1]
	c.move(node)
	c.replaceServers()
	c.expectNoComplaints()

	c.with("NODE="+node).follow("migrate.md", "Roll back a node")
	c.expectRules(c.nodes, kubeProxyRules)
	c.replaceServers()

	c.move(node)
	c.replaceServers()
}

// expectNoComplaints fails if an agent has logged an error, or has caused a Warning Event.
func (c *cluster) expectNoComplaints() {
	c.t.Helper()
	logs := c.run("kubectl -n kube-system logs -l app.kubernetes.io/component=agent --all-containers --tail=-1")
	must(c.t, contains(logs, "kube-proxy is running"))
	if errs := regexp.MustCompile(`(?im)^\S+\s+error\s.*$`).FindAllString(logs, -1); len(errs) > 0 {
		c.t.Errorf("the agents logged %q", errs)
	}
	events := c.run("kubectl get events -n default -o custom-columns=BY:reportingComponent,TYPE:type,MESSAGE:message")
	if ours := regexp.MustCompile(`(?m)^switchyard.*$`).FindAllString(events, -1); len(ours) == 0 || regexp.MustCompile(`(?m)^switchyard\S*\s+Warning`).MatchString(events) {
		c.t.Errorf("want Events from Switchyard, and no Warning among them:\n%s", events)
	}
}

func TestFinishRollBackAndMigrateAgain(t *testing.T) {
	c := prepared(t)
	c.move(c.nodes...)
	c.follow("migrate.md", "Finish")
	c.replaceServers()

	// The agents now have no hostPID, and hold the ports that kube-proxy would show itself on.
	c.follow("migrate.md", "Roll back after finishing")
	c.expectRules(c.nodes, iptablesRules, kubeProxyRules)
	c.run(`
		kubectl -n kube-system delete pods -l app.kubernetes.io/component=agent
		switchyard status --wait`)
	throughout(t, longerThanATakeover, func() error { return c.checkRules(c.nodes, iptablesRules, kubeProxyRules) })
	c.uninstall()
	c.expectRules(c.nodes, kubeProxyRules)
	c.replaceServers()

	c.follow("migrate.md", "Prepare")
	c.move(c.nodes...)
	c.replaceServers()
}

func TestCleanupWaitsForKubeProxyAndThenLetsTheAgentBack(t *testing.T) {
	c := installed(t)
	node := c.nodes[2:3]
	s := c.with("NODE=" + node[0])
	s.run("kubectl label node $NODE switchyard/cleanup=true")
	eventually(t, func() error {
		_, err := s.try(`kubectl -n kube-system logs -l app.kubernetes.io/component=cleanup -c cleanup | grep .`)
		return err
	})
	throughout(t, 10*time.Second, func() error { return c.checkRules(node, nftablesRules) })

	s.run(`
		kubectl label node $NODE switchyard/cleanup-
		switchyard status $NODE --wait`)
	c.replaceServers()
}
