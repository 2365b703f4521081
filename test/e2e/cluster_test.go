//go:build e2e

package e2e

import (
	_ "embed"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
)

//go:embed testdata/workload.yaml
var workload string

// cluster is the one that $KUBECONFIG leads to, during one drill.
type cluster struct {
	shell
	// nodes are sorted. The servers run on the first two, so a drill may switch any other off.
	nodes []string
	// senders has the traffic that is under way, by node.
	senders  map[string][]*sender
	requests int
}

func connect(t *testing.T) *cluster {
	c := &cluster{shell: newShell(t, *checkout), senders: map[string][]*sender{}}
	if _, err := c.try("kubectl -n kube-system get configmap switchyard-e2e"); err != nil {
		t.Fatalf("the drills break Services, so they run only in a cluster that is marked for them; see docs/cluster.md\n%v", err)
	}
	c.nodes = strings.Fields(c.run("kubectl get nodes -o 'jsonpath={.items[*].metadata.name}'"))
	server := c.run(`kubectl get endpointslice kubernetes -n default -o 'jsonpath={.endpoints[0].addresses[0]}:{.ports[0].port}'`)
	c.shell = c.with("REGISTRY="+*registry, "TAG="+*tag, "POD_CIDR="+*podCIDR, "API_SERVER="+server, "MACHINES="+*machines)
	t.Cleanup(c.finish)
	return c
}

// withoutProxy returns a cluster that runs the workload, and has no proxy and no rules of one.
func withoutProxy(t *testing.T) *cluster {
	c := connect(t)
	if len(c.nodes) < 3 {
		t.Fatalf("the drills need three nodes, and the cluster has %v", c.nodes)
	}
	c.run(`
		helm uninstall switchyard -n kube-system --ignore-not-found
		kubectl delete --ignore-not-found -f deploy/switchyard.yaml
		kubectl -n kube-system delete --ignore-not-found daemonset,configmap kube-proxy
		kubectl -n kube-system delete pods -l 'app.kubernetes.io/name=switchyard'
		kubectl -n kube-system delete pods -l k8s-app=kube-proxy
		kubectl delete events --all -n default
		kubectl label nodes --all switchyard/agent- switchyard/kube-proxy- switchyard/cleanup-
		kubectl uncordon -l kubernetes.io/os=linux`)
	c.deployWorkload()
	for _, node := range c.nodes {
		_, err := c.onHost(node, `switchyard-agent --cleanup
			iptables-save | grep -vP 'KUBE-(?!FIREWALL|KUBELET|IPTABLES-HINT)' | iptables-restore`)
		must(t, err)
	}
	c.expectRules(c.nodes)
	return c
}

func (c *cluster) deployWorkload() {
	c.t.Helper()
	objects := strings.NewReplacer("REGISTRY", *registry, "FIRST-NODE", c.nodes[0], "SECOND-NODE", c.nodes[1]).Replace(workload)
	c.with("OBJECTS=" + objects).run(`kubectl apply -f - <<<"$OBJECTS"`)
	c.awaitWorkload()
}

func (c *cluster) awaitWorkload() {
	c.t.Helper()
	c.run("kubectl -n drill rollout status deployment,daemonset")
}

// podOn names the pod of one of the workload's DaemonSets.
func (c *cluster) podOn(node, app string) (string, error) {
	return c.with("NODE="+node, "APP="+app).try(`kubectl -n drill get pods -l app=$APP --field-selector spec.nodeName=$NODE -o 'jsonpath={.items[0].metadata.name}'`)
}

// onHost runs a script from the agent's image, in a node's own network.
func (c *cluster) onHost(node, script string) (string, error) {
	pod, err := c.podOn(node, "host")
	if err != nil {
		return "", err
	}
	return c.with("POD="+pod, "SCRIPT="+script).try(`kubectl -n drill exec $POD -- sh -ec "$SCRIPT"`)
}

// ruleset is one proxy's rules in one mode, by a text that only they have.
type ruleset string

const (
	kubeProxyRules ruleset = ":KUBE-SERVICES"
	iptablesRules  ruleset = ":SWY-"
	nftablesRules  ruleset = "table ip switchyard"
)

// checkRules fails unless each of the nodes has exactly these rulesets, which know the Service web.
func (c *cluster) checkRules(nodes []string, want ...ruleset) error {
	web := c.clusterTarget().HTTP.Addr().String()
	for _, node := range nodes {
		listing, err := c.onHost(node, "iptables-save; nft list table ip switchyard 2>/dev/null || true")
		if err != nil {
			return err
		}
		for _, rules := range []ruleset{kubeProxyRules, iptablesRules, nftablesRules} {
			if has := strings.Contains(listing, string(rules)); has != slices.Contains(want, rules) {
				return fmt.Errorf("%s should have the rules %q, but whether it has %q is %t", node, want, rules, has)
			}
		}
		if len(want) > 0 && !strings.Contains(listing, web) {
			return fmt.Errorf("the rules on %s do not have %s", node, web)
		}
	}
	return nil
}

func (c *cluster) expectRules(nodes []string, want ...ruleset) {
	c.t.Helper()
	eventually(c.t, func() error { return c.checkRules(nodes, want...) })
}

// replaceServers gives the Service web new pods. Rules that no longer follow changes then lose requests.
func (c *cluster) replaceServers() {
	c.t.Helper()
	c.run(`
		old=$(kubectl -n drill get pods -l app=web -o name)
		kubectl -n drill rollout restart deployment web
		kubectl -n drill rollout status deployment web
		kubectl -n drill wait --for=delete --timeout=3m $old
		sleep 1`)
}

// finish gives the count of requests, and after a failure the state of the cluster.
func (c *cluster) finish() {
	c.stopTraffic(slices.Collect(maps.Keys(c.senders))...)
	if !c.t.Failed() {
		c.t.Logf("%d requests, none lost", c.requests)
		if c.requests == 0 {
			c.t.Error("the drill sent no request")
		}
		return
	}
	output, err := c.try(`set +e
		kubectl get nodes,pods -A -o wide
		kubectl get events -A --field-selector type=Warning
		kubectl -n kube-system logs -l app.kubernetes.io/name=switchyard --all-containers --prefix --tail=25 --ignore-errors; true`)
	c.t.Log(output, err)
}
