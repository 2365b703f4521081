package iptables

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// entry is a rule that matches one socket, and belongs in a leaf of a tree.
type entry struct {
	tree   xtables.Chain
	socket state.Socket
	rule   xtables.Rules
}

// branch is one step down a tree: a chain, and the match that leads there.
type branch struct{ chain, match string }

// firewallSteps are the prefix lengths on which the firewall's tree branches. It goes by a
// packet's original destination, and iptables can save that match only with a prefix as its mask.
var firewallSteps = [...][]int{state.IPv4: {8, 16, 24, 28}, state.IPv6: {48, 112, 120, 124}}

// path returns the steps from the root to the entry's leaf. Addresses branch on the
// two halves of their last byte, which allocators spread well; ports branch by range.
func (e entry) path() (steps []branch) {
	root, s := e.tree.Name, e.socket
	if e.tree == firewallTree {
		for _, bits := range firewallSteps[state.FamilyOf(s.Addr)] {
			prefix := netip.PrefixFrom(s.Addr, bits).Masked().String()
			steps = append(steps, branch{root + "-" + shortHash(prefix), "-m conntrack --ctorigdst " + prefix})
		}
		return steps
	}
	if s.Addr.IsUnspecified() {
		step := func(width uint16) branch {
			first := s.Port &^ (width - 1)
			return branch{
				chain: fmt.Sprintf("%s-%s-%d+%d", root, s.Protocol, first, width),
				match: fmt.Sprintf("-p %s -m %[1]s --dport %d:%d", s.Protocol, first, first+width-1),
			}
		}
		return []branch{step(256), step(16)}
	}
	last := s.Addr.As16()[15]
	low := last & 0xf
	endingIn := func(b byte) netip.Addr {
		addr, _ := netip.AddrFromSlice(append(make([]byte, s.Addr.BitLen()/8-1), b))
		return addr
	}
	return []branch{
		{fmt.Sprintf("%s-%X", root, low), fmt.Sprintf("-d %s/%s", endingIn(low), endingIn(0xf))},
		{fmt.Sprintf("%s-%02X", root, last), fmt.Sprintf("-d %s/%s", endingIn(last), endingIn(0xff))},
	}
}

func (e entry) leaf() string {
	path := e.path()
	return path[len(path)-1].chain
}

// links returns, from the root down, each chain on the entry's path and the
// rule in it that the entry needs. A branch is a goto, since no sibling can match.
func (e entry) links() (chains []xtables.Chain, rules []xtables.Rules) {
	chains = append(chains, e.tree)
	for _, b := range e.path() {
		rules = append(rules, xtables.Rule(b.match, "-g", b.chain))
		chains = append(chains, xtables.Chain{Table: e.tree.Table, Name: b.chain})
	}
	return chains, append(rules, e.rule)
}

// dispatcher keeps the trees' chains in a Ruleset. Below the roots, a chain exists
// only while it has rules.
type dispatcher struct {
	rules *xtables.Ruleset
	// nodes has each chain's rules, and for those in a leaf the Service.
	nodes   map[xtables.Chain]map[xtables.Rules]state.Name
	changed map[xtables.Chain]bool
}

func newDispatcher(rules *xtables.Ruleset) dispatcher {
	for _, root := range trees {
		rules.Set(root, "")
	}
	return dispatcher{rules: rules, nodes: map[xtables.Chain]map[xtables.Rules]state.Name{}, changed: map[xtables.Chain]bool{}}
}

func (d *dispatcher) add(e entry, owner state.Name) {
	chains, rules := e.links()
	for i, chain := range slices.Backward(chains) {
		d.changed[chain] = true
		if node := d.nodes[chain]; node != nil {
			node[rules[i]] = owner
			return
		}
		d.nodes[chain] = map[xtables.Rules]state.Name{rules[i]: owner}
		owner = "" // the rules above a leaf belong to no Service
	}
}

func (d *dispatcher) remove(e entry) {
	chains, rules := e.links()
	for i, chain := range slices.Backward(chains) {
		d.changed[chain] = true
		delete(d.nodes[chain], rules[i])
		if len(d.nodes[chain]) > 0 {
			return
		}
		delete(d.nodes, chain)
	}
}

// render hands the chains that have changed to the Ruleset.
func (d *dispatcher) render() {
	for chain := range d.changed {
		if d.nodes[chain] == nil && !slices.Contains(trees, chain) {
			d.rules.Delete(chain)
			continue
		}
		var text strings.Builder
		for _, rule := range slices.Sorted(maps.Keys(d.nodes[chain])) {
			text.WriteString(string(rule))
		}
		d.rules.Set(chain, xtables.Rules(text.String()))
	}
	d.changed = map[xtables.Chain]bool{}
}
