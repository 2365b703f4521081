//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"regexp"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// longerThanATakeover is enough for an agent that starts to remove rules that it takes for abandoned.
const longerThanATakeover = 25 * time.Second

// prepared returns a cluster that runs kubeadm's kube-proxy and the shadows, with traffic under way.
func prepared(t *testing.T) *cluster {
	c := withoutProxy(t)
	c.run(`
		kubectl -n kube-system get configmap switchyard-e2e -o 'jsonpath={.data.kube-proxy\.yaml}' | kubectl apply -f -
		kubectl -n kube-system rollout status daemonset kube-proxy`)
	c.expectRules(c.nodes, kubeProxyRules)
	c.startTraffic(c.nodes...)
	before := c.readHosts()
	c.prove()
	if changes := cmp.Diff(before, c.readHosts()); changes != "" {
		t.Errorf("the shadows have changed their nodes:\n%s", changes)
	}
	return c
}

func (c *cluster) prove() {
	c.t.Helper()
	report := c.follow("migrate.md", "Prove it")
	must(c.t, contains(report, fmt.Sprintf("No problem found: %d hosts checked", len(c.nodes))))
	must(c.t, contains(report, fmt.Sprintf("No real difference: %d nodes asked", len(c.nodes))))
}

// readHosts returns every node's tables, rules and sysctls. It leaves out counters, and kube-proxy's
// rules for Services, because the chart brings a Service.
func (c *cluster) readHosts() (all []string) {
	c.t.Helper()
	for _, node := range c.nodes {
		state, err := c.onHost(node, `nft list tables; iptables-save | sed -e '/^#/d' -e '/KUBE-S[EV]/d' -e 's/ \[[0-9:]*\]$//' | sort
			cat /proc/net/ip_tables_names; grep -rs . /proc/sys/net | grep -v nf_conntrack_count`)
		must(c.t, err)
		all = append(all, state)
	}
	return all
}

func TestMigrateInterruptAndRollBack(t *testing.T) {
	c := prepared(t)
	// The first interruption leaves a node between the two proxies.
	for _, label := range []string{"switchyard/agent=on", "switchyard/kube-proxy=off"} {
		must(t, contains(c.with("LABEL="+label).run(`
			$(type -P switchyard) migrate --yes >log 2>&1 &
			until [[ $(kubectl get nodes -l $LABEL -o name) ]]; do kill -0 $! || { cat log; exit 1; }; sleep 0.2; done
			kill -INT $!
			! wait $!
			cat log`), "the same command goes on from here"))
	}
	must(t, contains(c.run("switchyard status --wait"), "Migration: "))
	c.replaceServers()

	t.Log(c.follow("migrate.md", "Move"))
	c.expectRules(c.nodes, iptablesRules)
	c.replaceServers()
	c.expectNoComplaints()

	c.run("kubectl -n kube-system scale deployment switchyard-controlplane --replicas=0")
	t.Log(c.follow("migrate.md", "Roll back"))
	c.expectRules(c.nodes, kubeProxyRules)
	c.replaceServers()
	c.run("kubectl -n kube-system scale deployment switchyard-controlplane --replicas=2; switchyard status --wait")
	eventually(t, func() error {
		report, err := c.try("switchyard diff")
		return errors.Join(err, contains(report, fmt.Sprintf("%d nodes asked", len(c.nodes))))
	})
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

func TestFinishAndRollBack(t *testing.T) {
	c := prepared(t)
	c.follow("migrate.md", "Move")
	c.follow("migrate.md", "Finish")
	c.expectRules(c.nodes, iptablesRules)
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

	c.prove()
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
