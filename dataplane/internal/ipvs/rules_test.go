//go:build integration

package ipvs

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// A rule that iptables spells differently would be rewritten at every audit.
func TestRulesReadBackAsRendered(t *testing.T) {
	for _, family := range state.Families {
		for _, variant := range []xtables.Variant{xtables.NFT, xtables.Legacy} {
			t.Run(fmt.Sprint(family, "/", variant), func(t *testing.T) {
				backendtest.Inside(t, func() { testSpelling(t, family, variant) })
			})
		}
	}
}

func testSpelling(t *testing.T, family state.Family, variant xtables.Variant) {
	sets, err := ipset.Open()
	must(t, err)
	defer sets.Close()
	for r := range roleCount {
		must(t, sets.Create(r.in(family)))
	}
	program, err := xtables.Open(t.Context(), family, variant)
	must(t, err)
	settings, node := backendtest.Settings(family), backendtest.Node(family)
	rules := xtables.NewRuleset(program, chainPrefix, hooks, settings.Metrics)

	detours := map[state.Socket]detour{}
	for _, protocol := range []state.Protocol{state.TCP, state.UDP, state.SCTP} {
		to := state.Socket{Addr: backendtest.Victim(family).ClusterIP, Protocol: protocol, Port: 80}
		detours[state.Socket{Addr: node.Addr, Protocol: protocol, Port: 80}] = detour{to: to}
		detours[state.Socket{Addr: node.Addr, Protocol: protocol, Port: 81}] = detour{to: to, podsOnly: true}
	}
	everyone := backend.PodDetector{CIDR: netip.PrefixFrom(family.Unspecified(), 0)}
	for i, pods := range []backend.PodDetector{{}, node.Pods, {Interface: "cbr0"}, {InterfacePrefix: "veth"}, everyone} {
		settings.MasqueradeAll = i == 2
		for chain, content := range render(settings, backend.Node{Pods: pods}, detours) {
			rules.Set(chain, content)
		}
		must(t, rules.Commit(t.Context()))
		drifted, err := rules.ReadBack(t.Context(), backend.Compare)
		must(t, err)
		for _, f := range drifted {
			t.Errorf("with %+v, %s is\n%swant\n%s", pods, f, f.Held, f.Want)
		}
	}
}
