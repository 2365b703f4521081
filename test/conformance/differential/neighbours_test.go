//go:build integration

package differential

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// Other software's rules, the same on both sides. Their chains are older than the proxies',
// since with newer ones the two proxies differ on purpose.
const neighbourChains = `*nat
:HOSTPORTS -
:OUTGOING -
-A PREROUTING -j HOSTPORTS
-A OUTPUT -j HOSTPORTS
-A POSTROUTING -j OUTGOING
COMMIT
*mangle
:MARKS -
-A PREROUTING -j MARKS
-A OUTPUT -j MARKS
COMMIT
*filter
:POLICY -
-A FORWARD -j POLICY
COMMIT
`

func (s *side) restore(t *testing.T, family lab.Family, rules string) {
	t.Helper()
	cmd := s.node.Command([...]string{"iptables-restore", "ip6tables-restore"}[family], "--noflush", "--wait")
	cmd.Stdin = strings.NewReader(rules)
	_, err := s.node.Net.Output(cmd)
	harness.Must(t, err)
}

func (w *world) addNeighbours(t *testing.T, variant lab.Variant) {
	for _, s := range w.sides {
		_, err := s.node.UseIPTables(variant)
		harness.Must(t, err)
		for _, family := range lab.Families {
			s.restore(t, family, neighbourChains)
		}
	}
}

// varyNeighbours draws host ports on frontends, a CNI's masquerading and marks, and a
// network policy that is ahead of the proxy's rules or behind them. It returns one side's rules.
func (g generator) varyNeighbours(t *testing.T, services []*objects.Service) (drawn string) {
	for _, family := range lab.Families {
		var hostPorts []lab.Target
		for _, service := range services {
			// Source ranges are left out: in iptables mode a host port lifts kube-proxy's.
			if g.chance(0.3) {
				hostPorts = append(hostPorts, service.Targets(objects.ExternalIP, g.remote.IP[family])...)
			}
		}
		masquerades, marks, policy, policyAhead := g.chance(0.5), g.chance(0.5), g.chance(0.5), g.chance(0.5)
		for _, s := range g.sides {
			rules := "*nat\n:HOSTPORTS -\n:OUTGOING -\n"
			for _, target := range hostPorts {
				rules += fmt.Sprintf("-A HOSTPORTS -d %s -p %s --dport %d -j DNAT --to-destination %s\n",
					target.Address.Addr(), target.Protocol, target.Address.Port(), netip.AddrPortFrom(s.pods[1].IP[family], otherPort))
			}
			rules += ruleIf(masquerades, "-A OUTGOING -s %s ! -d %[1]s -j MASQUERADE", s.node.PodRange[family]) +
				"COMMIT\n*mangle\n:MARKS -\n" + ruleIf(marks, "-A MARKS -j MARK --or-mark %#x", 0xff0000) +
				"COMMIT\n*filter\n:POLICY -\n" + ruleIf(policy, "-A POLICY -s %s -p udp -j REJECT", s.client.IP[family]) +
				"-D FORWARD -j POLICY\n" + map[bool]string{true: "-I", false: "-A"}[policyAhead] + " FORWARD -j POLICY\nCOMMIT\n"
			s.restore(t, family, rules)
			if s == g.sides[0] {
				drawn += rules
			}
		}
	}
	return drawn
}

func ruleIf[T any](wanted bool, format string, value T) string {
	if !wanted {
		return ""
	}
	return fmt.Sprintf(format+"\n", value)
}
