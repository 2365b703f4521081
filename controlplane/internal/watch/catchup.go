package watch

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// catchUpGrace is how long the watches get to catch up by themselves.
	catchUpGrace = 500 * time.Millisecond
	// catchUpPause is the least time between the listings that agents can cause.
	// For each node by itself, that time grows to maxNodePause.
	catchUpPause = 2 * time.Second
	maxNodePause = 30 * time.Second
)

// catchUp lets any number of waiters share one listing.
type catchUp struct {
	wanted  chan struct{}
	perNode *flowcontrol.Backoff

	mu   sync.Mutex
	next *sharedListing // not yet begun
}

type sharedListing struct {
	target state.Versions
	done   chan struct{}
	err    error
}

// CatchUp returns nil once what has been published is no older than the versions
// that a node's agent holds. If the watches do not get there soon, it lists afresh,
// while they go on. After that the replica is current even if its versions are
// lower than the agent's, as they are when etcd has been restored from a backup.
func (s *Source) CatchUp(ctx context.Context, node string, target state.Versions) error {
	var (
		grace  = time.After(catchUpGrace)
		shared *sharedListing
		listed <-chan struct{}
	)
	for {
		reached, moved := s.store.Progress()
		if !reached.Behind(target) {
			return nil
		}
		select {
		case <-moved:
		case now := <-grace:
			if s.catchUp.perNode.IsInBackOffSinceUpdate(node, now) {
				grace = time.After(catchUpGrace)
				continue
			}
			s.catchUp.perNode.Next(node, now)
			shared = s.catchUp.join(target)
			listed = shared.done
		case <-listed:
			if shared.err != nil {
				return shared.err
			}
			return s.store.Drain(ctx)
		case <-ctx.Done():
			return fmt.Errorf("waiting for the API server: %w", ctx.Err())
		}
	}
}

func (c *catchUp) join(target state.Versions) *sharedListing {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.next == nil {
		c.next = &sharedListing{done: make(chan struct{})}
		c.wanted <- struct{}{}
	}
	t := &c.next.target
	t.Services, t.Slices, t.Nodes = max(t.Services, target.Services), max(t.Slices, target.Slices), max(t.Nodes, target.Nodes)
	return c.next
}

func (s *Source) serveCatchUps(ctx context.Context) {
	for {
		select {
		case <-s.catchUp.wanted:
		case <-ctx.Done():
			return
		}
		s.catchUp.mu.Lock()
		l := s.catchUp.next
		s.catchUp.next = nil
		s.catchUp.mu.Unlock()

		began := time.Now()
		l.err = s.listBehind(ctx, l.target)
		close(l.done)
		s.catchUp.perNode.GC()
		pause.For(ctx, max(catchUpPause, time.Since(began)/2))
	}
}

// listBehind lists the resources that have not reached the target.
func (s *Source) listBehind(ctx context.Context, target state.Versions) error {
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	var group errgroup.Group
	for r, version := range map[*reflector]uint64{s.services: target.Services, s.slices: target.Slices, s.nodes: target.Nodes} {
		if r.sink.Seen() >= version {
			continue
		}
		group.Go(func() error {
			if err := r.refresh(ctx); err != nil {
				return fmt.Errorf("listing %s: %w", r.resource, err)
			}
			return nil
		})
	}
	return group.Wait()
}
