package xtables

import (
	"context"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

// pieceRules is about how many rules AuditPart reads at a time: less work than one write.
const pieceRules = 2500

// AuditPart implements backend.PartialAuditor. iptables-nft takes seconds to list a large
// table, and starts again whenever anyone commits, but lists single chains
// quickly. iptables-legacy always copies the whole table, as it does for a write.
func (r *Ruleset) AuditPart(ctx context.Context) backend.AuditResult {
	if r.program.variant == Legacy || r.sizes[NAT].Rules+r.sizes[Filter].Rules <= pieceRules {
		return backend.NeedsResync
	}
	if len(r.unskimmed) == 0 {
		if !r.hooksHold(ctx) || !r.chainCountHolds() {
			return backend.NeedsResync
		}
		for chain := range r.chains.All() {
			r.unskimmed = append(r.unskimmed, chain)
		}
		return backend.Unfinished
	}
	piece := r.nextPiece()
	found, err := r.program.listChains(ctx, piece, r.owns)
	switch {
	case err != nil || slices.ContainsFunc(piece, func(c Chain) bool { return found.chains[c] != r.chains.Want(c).Value }):
		r.unskimmed = nil
		return backend.NeedsResync
	case len(r.unskimmed) > 0:
		return backend.Unfinished
	}
	r.unskimmed = nil
	return backend.Clean
}

// nextPiece passes over the chains that have gone since the round began.
func (r *Ruleset) nextPiece() (piece []Chain) {
	for rules := 0; rules < pieceRules && len(r.unskimmed) > 0; r.unskimmed = r.unskimmed[1:] {
		if want := r.chains.Want(r.unskimmed[0]); want.Exists {
			piece, rules = append(piece, r.unskimmed[0]), rules+want.Value.Len()+1
		}
	}
	return piece
}

func (r *Ruleset) hooksHold(ctx context.Context) bool {
	var builtins []Chain
	for hook := range r.hooks.All() {
		if !slices.Contains(builtins, hook.From) {
			builtins = append(builtins, hook.From)
		}
	}
	found, err := r.program.listChains(ctx, builtins, r.owns)
	return err == nil && len(r.hooks.Compare(found.hooks, backend.Compare)) == 0
}

// chainCountHolds finds the stray chains that no piece would name.
func (r *Ruleset) chainCountHolds() bool {
	count, err := countNFTChains(r.program.family, func(c Chain) bool { return slices.Contains(Tables[:], c.Table) && r.owns(c) })
	return err == nil && count == r.chains.Len()
}
