package xtables

import (
	"context"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

// partRules is about how many rules AuditPart reads at a time: less work than one write.
const partRules = 2500

// AuditPart implements backend.PartialAuditor. iptables-nft takes seconds to list a large
// table, and starts again whenever anyone commits, but lists single chains
// quickly. iptables-legacy always copies the whole table, as it does for a write.
func (r *Ruleset) AuditPart(ctx context.Context) backend.AuditResult {
	if r.program.variant == Legacy || r.sizes[NAT].Rules+r.sizes[Filter].Rules <= partRules {
		return backend.NeedsResync
	}
	if len(r.unaudited) == 0 {
		if !r.hooksMatch(ctx) || !r.chainCountMatches() {
			return backend.NeedsResync
		}
		for chain := range r.chains.All() {
			r.unaudited = append(r.unaudited, chain)
		}
		return backend.Unfinished
	}
	part := r.nextPart()
	found, err := r.program.listChains(ctx, part, r.owns)
	if err != nil || slices.ContainsFunc(part, func(c Chain) bool { return found.chains[c] != r.chains.Want(c).Value }) {
		r.unaudited = nil
		return backend.NeedsResync
	}
	if len(r.unaudited) > 0 {
		return backend.Unfinished
	}
	r.unaudited = nil
	return backend.Clean
}

// nextPart takes the next chains to read, and skips those deleted since the pass began.
func (r *Ruleset) nextPart() (part []Chain) {
	for rules := 0; rules < partRules && len(r.unaudited) > 0; {
		chain := r.unaudited[0]
		r.unaudited = r.unaudited[1:]
		if want := r.chains.Want(chain); want.Exists {
			part = append(part, chain)
			rules += want.Value.Len() + 1
		}
	}
	return part
}

func (r *Ruleset) hooksMatch(ctx context.Context) bool {
	var builtins []Chain
	for hook := range r.hooks.All() {
		if !slices.Contains(builtins, hook.From) {
			builtins = append(builtins, hook.From)
		}
	}
	found, err := r.program.listChains(ctx, builtins, r.owns)
	return err == nil && len(r.hooks.Compare(found.hooks, backend.Compare)) == 0
}

// chainCountMatches detects orphan chains, which listing our chains by name would miss.
func (r *Ruleset) chainCountMatches() bool {
	count, err := countNFTChains(r.program.family, func(c Chain) bool { return slices.Contains(Tables[:], c.Table) && r.owns(c) })
	return err == nil && count == r.chains.Len()
}
