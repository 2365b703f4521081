package iptables

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

func (b *Backend) Audit(ctx context.Context, lock backend.Lock) error {
	return b.rules.Audit(ctx, lock)
}

func (b *Backend) Inspect(ctx context.Context, lock backend.Lock, service *state.Service) ([]backend.Difference, error) {
	if err := lock.Acquire(ctx); err != nil {
		return nil, err
	}
	r := b.renderer
	lock.Release()

	rendered, chains := r.service(service), r.fixedChains()
	maps.Copy(chains, rendered.chains)
	for _, e := range rendered.entries {
		path, _ := e.links()
		for _, chain := range path {
			chains[chain] = ""
		}
	}
	drifted, err := b.rules.Inspect(ctx, lock, slices.Collect(maps.Keys(chains)))
	var differences []backend.Difference
	lockErr := lock.Do(ctx, func() error {
		differences = b.attribute(drifted)
		return nil
	})
	// A leaf of a tree also has other Services' rules.
	others := func(d backend.Difference) bool { return d.Service != "" && d.Service != service.Name }
	return slices.DeleteFunc(differences, others), cmp.Or(err, lockErr)
}
