package xtables

import (
	"context"
	"errors"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// OpenIfUsed returns nil if the variant certainly has no chain that owns accepts, or lacks its programs.
func OpenIfUsed(ctx context.Context, family state.Family, variant Variant, owns func(Chain) bool) (*Program, error) {
	if !mayHave(family, variant, owns) {
		return nil, nil
	}
	program, err := Open(ctx, family, variant)
	if errors.Is(err, ErrMissing) {
		return nil, nil
	}
	return program, err
}

// RemoveIfUsed is OpenIfUsed, and then Remove if there is a program.
func RemoveIfUsed(ctx context.Context, family state.Family, variant Variant, owns func(Chain) bool, shared ...Chain) (removed int, _ error) {
	program, err := OpenIfUsed(ctx, family, variant, owns)
	if program == nil {
		return 0, err
	}
	return program.Remove(ctx, owns, shared...)
}

// Chains returns the chains that owns accepts.
func (p *Program) Chains(ctx context.Context, owns func(Chain) bool) (map[Chain]Rules, error) {
	found, err := p.list(ctx, owns)
	return found.chains, err
}

// Remove deletes the chains that owns accepts, and all jumps to them. A chain
// among shared stays if a chain that is not being removed jumps to it. Remove
// returns how many chains it has deleted.
func (p *Program) Remove(ctx context.Context, owns func(Chain) bool, shared ...Chain) (removed int, _ error) {
	found, err := p.survey(ctx, owns)
	if err != nil {
		return 0, err
	}
	for hook := range found.hooks {
		if target := hook.To(); slices.Contains(shared, target) {
			delete(found.chains, target)
			delete(found.hooks, hook)
		}
	}
	var none Ruleset
	chains, hooks := none.chains.Compare(found.chains, backend.Compare), none.hooks.Compare(found.hooks, backend.Compare)
	// The nat table goes last, because reject rules without it would turn working Services away.
	for _, table := range [...]Table{Mangle, Filter, NAT} {
		err = errors.Join(err, p.edit(ctx, table, inTable(table, chains), fromTable(table, hooks), nil))
	}
	return len(found.chains), err
}
