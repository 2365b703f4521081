//go:build integration

package dashboard

import (
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

func TestAMigrationShowsUntilEveryNodeHasMoved(t *testing.T) {
	serving := []pb.Proxy{pb.Proxy_PROXY_SWITCHYARD, pb.Proxy_PROXY_BOTH, pb.Proxy_PROXY_KUBE_PROXY, pb.Proxy_PROXY_KUBE_PROXY}
	c, b := newCluster(t, len(serving)), newBrowser(t)
	start := func(n int, proxy pb.Proxy) {
		c.agents[nodeName(n)] = simulated.Start(t.Context(), simulated.Options{
			Node: nodeName(n), Replicas: []string{c.replicas[n%2].address},
			Shadow: proxy == pb.Proxy_PROXY_KUBE_PROXY, Condition: simulated.Condition{Proxy: proxy},
		})
		t.Cleanup(c.agent(n).Stop)
	}
	for n, proxy := range serving {
		start(n, proxy)
	}
	b.open(c.replicas[0].url)
	b.shows("#migration span", "1 of 4 nodes moved", "1 moving, 2 on kube-proxy")
	b.shows("#verdict h1", "No node needs attention")
	await(b, `[...document.querySelector("#nodes").rows].map(r => r.cells[1].textContent + ": " + r.cells[4].textContent).sort()`,
		[]string{"In sync: Switchyard", "In sync: Switchyard, beside kube-proxy", "Shadow: kube-proxy", "Shadow: kube-proxy"})
	b.photograph("migration")

	for n := range serving {
		c.agent(n).Stop()
		start(n, pb.Proxy_PROXY_SWITCHYARD)
	}
	b.counts(4, 0, 0, 0, 0, 0)
	await(b, `document.querySelector("#migration").checkVisibility()`, false)
}
