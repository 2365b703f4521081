package reconcile

import (
	"context"
	"errors"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// BetweenSyncs runs f so that no write overlaps it.
func (r *Reconciler) BetweenSyncs(ctx context.Context, f func() error) error {
	if r.lock.Acquire(ctx) != nil {
		return errors.New("a write to the kernel is still under way")
	}
	defer r.lock.Release()
	return f()
}

// Compare reads one Service's rules from the kernel, while changes go on. It returns how they
// differ from what they should be, and the node that they were made for. It repairs nothing.
func (r *Reconciler) Compare(ctx context.Context, name state.Name) (differences []backend.Difference, node backend.Node, err error) {
	var service *state.Service
	err = r.BetweenSyncs(ctx, func() error {
		service, node = r.staged[name], r.node.Node
		return nil
	})
	if service == nil {
		return nil, node, err
	}
	err = r.inspecting.Do(ctx, func() (err error) {
		differences, err = r.Backend.Inspect(ctx, r.lock, service)
		return err
	})
	return differences, node, err
}
