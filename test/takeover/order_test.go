//go:build integration

package takeover

import (
	"fmt"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestRulesAheadOfKubeProxyStayAhead(t *testing.T) {
	for _, mode := range []proxy.Mode{proxy.IPTablesNFT, proxy.IPTablesLegacy} {
		t.Run(string(mode), func(t *testing.T) { stayAhead(t, route{mode, mode}) })
	}
}

// stayAhead has a policy drop one client and a mesh take another's connections,
// through a takeover and a repair.
func stayAhead(t *testing.T, r route) {
	m := newMigration(t, r)
	banned, meshed, sidecar := m.AddClient("banned", m.node), m.AddClient("meshed", m.node), m.AddPod(m.node, "sidecar")
	addRules := func() {
		m.run("iptables -w -I FORWARD -j POLICY")
		m.run(fmt.Sprintf("iptables -w -t nat -I PREROUTING -s %s -p tcp -j DNAT --to-destination %s", meshed.IP[lab.IPv4], sidecar.Addr(objects.PodPort)))
	}
	m.run("iptables -w -N POLICY")
	m.run(fmt.Sprintf("iptables -w -A POLICY -s %s -j DROP", banned.IP[lab.IPv4]))
	addRules()
	nodePort := m.busy.Targets(objects.NodePort, m.node.IP[lab.IPv4])[0]
	expectOrder := func(when string) {
		t.Helper()
		m.Expect(m.outsider, nodePort, harness.Reaches(m.server))
		m.ExpectAll(
			harness.Check{Name: when, From: banned, To: nodePort, Want: harness.Dropped},
			harness.Check{Name: when, From: meshed, To: nodePort, Want: harness.Reaches(sidecar)},
		)
	}
	expectOrder("with kube-proxy")
	m.takeOver()
	expectOrder("after the takeover")

	// The other programs are quicker to put their rules back.
	m.must(m.agent.Freeze())
	m.run("iptables -w -F FORWARD")
	m.run("iptables -w -t nat -F PREROUTING")
	addRules()
	m.must(m.agent.Thaw())
	expectOrder("after a repair")
}
