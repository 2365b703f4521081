//go:build e2e

package e2e

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/e2e/load"
)

// The drills in this file need -machines, and are named for that.

// joinNode returns a node that is removed again at the end of the drill. It registers with a taint, unless that is empty.
func (c *cluster) joinNode(taint string) string {
	c.t.Helper()
	node := fmt.Sprint("node", len(c.nodes)+1)
	s := c.with("NODE="+node, "TAINT="+taint)
	c.t.Cleanup(func() {
		c.stopTraffic(node)
		s.run("$MACHINES remove $NODE; kubectl delete pods -A --field-selector spec.nodeName=$NODE --force")
	})
	s.run("$MACHINES add $NODE $TAINT")
	return node
}

func (c *cluster) addNode() string {
	c.t.Helper()
	node := c.joinNode("")
	c.with("NODE=" + node).run("switchyard status $NODE --wait")
	return node
}

// awaitClient waits until the node can run a sender.
func (c *cluster) awaitClient(node string) {
	c.t.Helper()
	eventually(c.t, func() error {
		pod, err := c.podOn(node, "client")
		if err == nil {
			_, err = c.with("POD=" + pod).try("kubectl -n drill exec $POD -- true")
		}
		return err
	})
}

func TestMachineIsAdded(t *testing.T) {
	c := installed(t)
	node := c.addNode()
	c.awaitClient(node)
	c.startTraffic(node)
	c.replaceServers()
}

//go:embed testdata/eager.yaml
var eagerClient string

func TestMachineGetsNoPodBeforeItsRules(t *testing.T) {
	const taint = "switchyard/not-ready"
	c := installed(t)
	c.with("TAINT="+taint).follow("install.md", "No pod before its rules")
	target := c.clusterTarget()
	s := c.with("OBJECTS=" + strings.NewReplacer(
		"REGISTRY", *registry, "OLD-NODES", strings.Join(c.nodes, ", "), "ADDRESSES", fmt.Sprint(target.HTTP, " ", target.DNS)).Replace(eagerClient))
	t.Cleanup(func() { s.run(`kubectl delete -f - <<<"$OBJECTS"`) })

	// With no replica the new agent gets no view, so an eager pod would be sure to come first.
	s.run(`
		kubectl apply -f - <<<"$OBJECTS"
		kubectl -n kube-system scale deployment switchyard-controlplane --replicas=0
		kubectl -n kube-system wait pods --for=delete --timeout=3m -l app.kubernetes.io/component=controlplane`)
	node := c.joinNode(taint)
	s = s.with("NODE=" + node)
	s.run("kubectl wait node $NODE --for=condition=Ready --timeout=3m; kubectl taint node $NODE other=kept:PreferNoSchedule")
	throughout(t, 10*time.Second, func() error {
		if pod, err := c.podOn(node, "eager"); err == nil {
			return fmt.Errorf("%s is on the node, which has no rules", pod)
		}
		return nil
	})

	s.run("kubectl -n kube-system scale deployment switchyard-controlplane --replicas=2")
	var result load.Result
	eventually(t, func() error {
		log, err := s.try("kubectl -n drill logs daemonset/eager")
		return errors.Join(err, json.Unmarshal([]byte(log), &result))
	})
	if c.requests += result.Sent; result.Lost > 0 || result.Sent == 0 {
		t.Errorf("the node's first pod lost %d of its first %d requests: %q", result.Lost, result.Sent, result.Examples)
	}
	if taints := s.run("kubectl get node $NODE -o 'jsonpath={.spec.taints[*].key}'"); taints != "other" {
		t.Errorf("the node has the taints %q", taints)
	}
}

func TestMachineRebootsWithNoReplicaUp(t *testing.T) {
	c := installed(t)
	node := c.nodes[2]
	c.run(`
		kubectl -n kube-system scale deployment switchyard-controlplane --replicas=0
		kubectl -n kube-system wait pods --for=delete --timeout=3m -l app.kubernetes.io/component=controlplane`)

	c.stopTraffic(node)
	c.with("NODE=" + node).run("$MACHINES stop $NODE; $MACHINES start $NODE")
	c.expectRules([]string{node}, nftablesRules)
	c.awaitClient(node)
	c.startTraffic(node)
	c.run("sleep 10")

	c.run(`
		kubectl -n kube-system scale deployment switchyard-controlplane --replicas=2
		switchyard status --wait`)
	c.replaceServers()
}

func TestMachineWithADeadRuntimeDoesNotKeepAReplica(t *testing.T) {
	c := installed(t)
	dead := c.addNode()
	// With the others cordoned for a moment, the scheduler has to make its worst choice.
	c.with("NODE=" + dead).run(`
		$MACHINES on $NODE sh -c 'touch /run/hold-containerd; kill $(pidof containerd)'
		kubectl wait node $NODE --for=condition=Ready=false --timeout=3m
		kubectl cordon -l kubernetes.io/hostname!=$NODE
		kubectl -n kube-system delete $(kubectl -n kube-system get pods -l app.kubernetes.io/component=controlplane -o name | sed 1q)`)
	eventually(t, func() error {
		if nodes := c.replicaNodes(); !slices.Contains(nodes, dead) {
			return fmt.Errorf("the replicas are on %v", nodes)
		}
		return nil
	})
	c.run("kubectl uncordon -l kubernetes.io/os=linux")

	// Naming a good node leaves only the replicas to be at fault.
	s := c.with("NODE=" + c.nodes[0])
	eventually(t, func() error {
		status, err := s.try("switchyard status $NODE")
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 2 {
			return errors.Join(fmt.Errorf("want the exit status 2 for:\n%s", status), err)
		}
		return contains(status, "missing")
	})
	c.replaceServers()
	s.run("switchyard status $NODE --wait")
}

//go:embed testdata/cloud-controller.yaml
var cloudController string

// TestNewCloudCluster needs a cluster that was started with --external-cloud and --no-cni.
func TestNewCloudCluster(t *testing.T) {
	c := connect(t)
	if addresses := c.run(`kubectl get nodes -o 'jsonpath={.items[*].status.addresses[?(@.type=="InternalIP")].address}'`); addresses != "" {
		t.Fatalf("the Nodes already have the addresses %s", addresses)
	}
	c.follow("install.md", "With Helm")

	var addresses string
	for _, node := range c.nodes {
		addresses += " " + node + "=" + c.with("NODE="+node).run("$MACHINES on $NODE hostname -i")
	}
	c.with("OBJECTS="+cloudController, "ADDRESSES="+addresses).run(`
		sed -e "s|REGISTRY|$REGISTRY|" -e "s|ADDRESSES|$ADDRESSES|" <<<"$OBJECTS" | kubectl apply -f -
		kubectl -n kube-system wait job cloud-controller --for=condition=Complete --timeout=3m`)
	for _, node := range c.nodes {
		c.with("NODE=" + node).run("$MACHINES cni $NODE")
	}

	c.deployWorkload()
	c.run("switchyard status --wait; switchyard wait -n drill service/web; switchyard wait -n drill service/dns")
	c.startTraffic(c.nodes...)
	c.replaceServers()
}
