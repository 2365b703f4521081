package reconcile

import (
	"context"
	"errors"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// BetweenSyncs runs f on the loop's goroutine, so that no write overlaps it.
func (r *Reconciler) BetweenSyncs(ctx context.Context, f func() error) error {
	done := make(chan error)
	select {
	case r.requests <- func() { done <- f() }:
		return <-done
	case <-ctx.Done():
		return errors.New("a write to the kernel is still under way")
	}
}

// Compare reads the kernel, and returns the differences that affect one Service
// and the node that the rules were made for. It repairs nothing.
func (r *Reconciler) Compare(ctx context.Context, name state.Name) (differences []backend.Difference, node backend.Node, err error) {
	err = r.BetweenSyncs(ctx, func() error {
		all, err := r.Backend.ReadBack(ctx, backend.Compare)
		differences = slices.DeleteFunc(all, func(d backend.Difference) bool {
			affectsAll := d.Service == "" && d.Drift != backend.Orphan
			return d.Service != name && (!affectsAll || r.staged[name] == nil)
		})
		node = r.node.Node
		return err
	})
	return differences, node, err
}
