//go:build integration && fullkernel

package takeover

import (
	"fmt"
	"strings"
	"testing"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestKubeProxyThatStartsSecondKeepsItsRulesWithIPVS(t *testing.T) {
	startSecond(t, []route{{proxy.IPVS, proxy.IPVS}, {proxy.IPVS, proxy.NFTables}})
}

func TestTakeoverAndRollbackWithIPVS(t *testing.T) {
	travel(t, []route{
		{proxy.IPVS, proxy.IPVS},
		{proxy.IPVS, proxy.NFTables},
		{proxy.IPVS, proxy.IPTablesNFT},
		{proxy.IPTablesNFT, proxy.IPVS},
	})
}

func TestConnectionsOutlastAMoveFromKubeProxysIPVS(t *testing.T) {
	m := newMigration(t, route{proxy.IPVS, proxy.NFTables})
	fleet, traffic := harness.Inspect(t, m.ControlPlanes[0].Address), m.startLoad()
	flows, datagrams := load{t, map[string]*lab.Traffic{}}, map[string]*lab.Traffic{}
	for _, ip := range m.node.IP {
		for from, frontend := range map[*lab.Host]objects.Frontend{m.client.Host: objects.ClusterIP, m.node.Host: objects.ClusterIP, m.outsider: objects.NodePort} {
			for _, target := range m.busy.Targets(frontend, ip) {
				flow, err := from.StartFlow(target, time.Second)
				m.must(err)
				if name := fmt.Sprint("the flow from ", from, " to ", target); target.Protocol == lab.TCP {
					flows.traffic[name] = flow
				} else {
					datagrams[name] = flow
				}
			}
		}
	}
	m.startAgent("--ipvs-drain-timeout=1h")
	flows.expectNoFailure("the agent's start")
	m.must(m.kubeProxy.Kill())
	fleet.AwaitNode(m.node.Name, func(n *pb.NodeStatus) bool { return n.GetProxy() == pb.Proxy_PROXY_DRAINING })
	m.Apply(m.empty.BackedBy(m.server)...)
	m.Expect(m.client.Host, m.empty.Target(lab.IPv4), harness.Reaches(m.server))
	flows.expectNoFailure("the takeover")

	// A UDP flow moves to the new rules, and may lose a few datagrams as it does.
	for name, flow := range datagrams {
		sent := flow.Tally().Sent
		harness.Eventually(t, func() error {
			if tally := flow.Tally(); tally.Sent <= sent+1 || tally.Last.Server != m.server.Name {
				return fmt.Errorf("%s gets no answer: %s", name, tally)
			}
			return nil
		})
		t.Logf("%s: %s", name, flow.Stop())
	}
	for _, flow := range flows.traffic {
		flow.Stop()
	}
	// IPVS remembers a closed connection for two minutes.
	time.Sleep(time.Minute)
	m.awaitNone(kubeProxyObject)
	if routes := m.run("ip route show table all"); strings.Contains(routes, "proto 83") {
		t.Errorf("the drain has left its routes:\n%s", routes)
	}
	fleet.AwaitNode(m.node.Name, func(n *pb.NodeStatus) bool { return n.GetProxy() == pb.Proxy_PROXY_SWITCHYARD })
	traffic.expectNoFailure("the drain")
}
