package store

import (
	"context"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// StaleAfter is how long a replica may lack contact with the API server before it is stale.
const StaleAfter = 10 * time.Second

// Source fills a store, from the API server or from manifests.
type Source interface {
	// Run fills the store until ctx ends.
	Run(ctx context.Context)
	// ContactAge returns how long ago the objects were last known to be current.
	ContactAge() time.Duration
	// CatchUp returns nil once what has been published is no older than the versions that a node has.
	CatchUp(ctx context.Context, node string, versions state.Versions) error
	// Read reads one Service and its slices consistently.
	Read(ctx context.Context, service state.Name) (ConsistentRead, error)
	// WaitObserved returns nil once what has been published includes the read.
	WaitObserved(ctx context.Context, read ConsistentRead) error
}

// Relists carries requests to a source's goroutine, which closes each one when a
// listing that began after the request is in the store.
type Relists chan chan struct{}

// Request asks for a listing, and waits for it.
func (r Relists) Request(ctx context.Context) error {
	done := make(chan struct{})
	for requests := r; ; requests = nil {
		select {
		case requests <- done:
		case <-done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
