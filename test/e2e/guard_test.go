//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"testing"
	"time"
)

// cutOff returns a script that drops a program's connections to a port, and any new one of root's.
// The node's other programs keep those that they have.
func cutOff(program string, port int) string {
	return fmt.Sprintf(`
	ports=$(ss -Htnp 'dport = :%[2]d' | awk '/"%[1]s/ { sub(/.*:/, "", $4); print $4 }' | paste -sd ,)
	nft -f - <<-END
		table ip cut {
			chain output {
				type filter hook output priority 0
				tcp dport %[2]d tcp sport { $ports } drop
				tcp dport %[2]d tcp flags syn meta skuid 0 drop
			}
			chain input {
				type filter hook input priority 0
				tcp sport %[2]d tcp dport { $ports } drop
			}
		}
	END`, program, port)
}

func (c *cluster) onMachines(script string, nodes ...string) {
	c.t.Helper()
	for _, node := range nodes {
		c.with("NODE="+node, "SCRIPT="+script).run(`$MACHINES on $NODE sh -ec "$SCRIPT"`)
	}
}

func TestMachinesKeepTheirEndpointsWhileEveryKubeletIsCutOff(t *testing.T) {
	c := installed(t)
	c.follow("guard.md", "Turn it on")
	// The last node goes back to kube-proxy, so that both proxies meet the same outage.
	theirs := c.nodes[len(c.nodes)-1]
	c.stopTraffic(theirs)
	c.with("NODE=" + theirs).run(`
		kubectl label node $NODE switchyard/cleanup=true
		kubectl -n kube-system get configmap switchyard-e2e -o 'jsonpath={.data.kube-proxy\.yaml}' |
			sed "s|kubernetes.io/os: linux|kubernetes.io/hostname: $NODE|" | kubectl apply -f -`)
	c.expectRules([]string{theirs}, kubeProxyRules)
	if before := c.lossDuring(theirs, 1, func() { time.Sleep(2 * time.Second) }); before.Lost > 0 {
		t.Fatalf("kube-proxy does not work to begin with: %+v", before)
	}

	// A query that happened to reuse an earlier flow's port would still be answered.
	_, err := c.onHost(theirs, "conntrack -F")
	must(t, err)
	t.Cleanup(func() { c.onMachines("nft delete table ip cut || true", c.nodes...) })
	c.onMachines(cutOff("kubelet", 6443), c.nodes...)
	cut := time.Now()
	eventually(t, func() error {
		ready, err := c.try(`kubectl -n drill get endpointslices -o 'jsonpath={.items[*].endpoints[*].conditions.ready}'`)
		return errors.Join(err, contains("["+ready+"]", "[false false false]"))
	})
	t.Logf("every endpoint was unready %s after the cut", time.Since(cut).Round(time.Second))
	time.Sleep(5 * time.Second)
	result := c.lossDuring(theirs, 1, func() {
		status, _ := c.try("switchyard status") // its exit status is 2
		t.Log(status)
		must(t, contains(status, "is lost, and its agent is not"))
		time.Sleep(time.Until(cut.Add(3 * time.Minute)))
	})
	t.Logf("from then on, kube-proxy lost %d of %d requests", result.Lost, result.Sent)
	if result.Lost != result.Sent {
		t.Error("kube-proxy was expected to lose them all")
	}

	c.onMachines("nft delete table ip cut", c.nodes...)
	mended := time.Now()
	c.run("kubectl wait nodes --all --for=condition=Ready --timeout=3m")
	nodesReady := time.Since(mended)
	c.run("switchyard wait -n drill service/web --timeout=3m; switchyard wait -n drill service/dns --timeout=3m")
	t.Logf("after the cut the Nodes were ready in %s, and the holds had ended in %s", nodesReady.Round(time.Second), time.Since(mended).Round(time.Second))
	c.awaitWorkload()
	c.run("switchyard status --wait")
}
