package xtables

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// Where a hook goes. A rule that is ahead of a proxy's jump can drop or redirect what
// the proxy would accept, and a CNI's policy depends on that. So a hook is put where
// the proxy before us had its jumps, and a repair puts it back among the same rules.
// With neither to go by, it goes first, as kube-proxy's does.

// Hook is a jump into one of our chains from a chain that is not ours.
type Hook struct {
	From Chain
	Rule string
}

const hookComment = "switchyard"

// NewHook returns the jump from a built-in chain to the chain named to.
func NewHook(table Table, builtin, to string) Hook { return Hook{Chain{table, builtin}, hookRule(to)} }

// To returns the chain that the hook leads to.
func (h Hook) To() Chain { return Chain{h.From.Table, jumpTarget(h.Rule)} }

func hookRule(to string) string { return "-m comment --comment " + hookComment + " -j " + to }

// kubeProxyEntries are the chains to which kube-proxy jumps from built-in ones.
var kubeProxyEntries = []string{
	"KUBE-SERVICES", "KUBE-POSTROUTING", "KUBE-FORWARD", "KUBE-EXTERNAL-SERVICES", "KUBE-NODEPORTS", "KUBE-PROXY-FIREWALL",
	"KUBE-NODE-PORT", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER",
}

// leadsToProxy reports whether a rule is a jump of kube-proxy's, or of one of our modes.
func leadsToProxy(rule string) bool {
	return slices.Contains(kubeProxyEntries, jumpTarget(rule)) || strings.HasPrefix(rule, hookRule(""))
}

// place is the rules that were last seen on either side of a hook.
type place struct{ ahead, behind []string }

// position returns how many of a chain's rules must stay ahead of the hook.
func (p place) position(rules []string) int {
	ahead := max(slices.IndexFunc(rules, func(rule string) bool { return slices.Contains(p.behind, rule) }), 0)
	for i, rule := range rules {
		switch {
		case slices.Contains(p.ahead, rule) && !slices.Contains(p.behind, rule):
			ahead = max(ahead, i+1)
		case leadsToProxy(rule) && i > 0 && !leadsToProxy(rules[i-1]):
			// kube-proxy has several jumps in a chain, and our one does the work of them all.
			ahead = max(ahead, i)
		}
	}
	return ahead
}

// link returns the steps that add and delete hooks. It reads their chains afresh, since
// others edit them too. With the nft variant it makes the deletions itself.
func (p *Program) link(ctx context.Context, edits []hookEdit, places map[Hook]place) (steps []step, _ error) {
	var deletions []step
	var lacking []Chain
	for _, edit := range edits {
		hook, surplus := edit.Key, edit.Held.Value-edit.Want.Value
		if surplus < 0 {
			lacking = append(lacking, hook.From)
		} else if p.variant == Legacy {
			deletions = append(deletions, slices.Repeat([]step{{command: "-D " + hook.From.Name + " " + hook.Rule}}, surplus)...)
		} else if err := withNFT(p.family, func(c nftConn) error { return c.deleteHook(hook, surplus) }); err != nil {
			return nil, err
		}
	}
	if len(lacking) == 0 {
		return deletions, nil
	}
	rules, err := p.rulesOf(ctx, lacking)
	for _, edit := range edits {
		if hook := edit.Key; edit.Held.Value < edit.Want.Value {
			steps = append(steps, step{command: fmt.Sprint("-I ", hook.From.Name, " ", places[hook].position(rules[hook.From])+1, " ", hook.Rule)})
		}
	}
	return append(steps, deletions...), err
}
