package watch

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// catchUpGrace is how long the watches get to catch up by themselves.
	catchUpGrace = 500 * time.Millisecond
	// catchUpPause separates the listings that agents can cause.
	catchUpPause = 2 * time.Second
)

// catchUp lets any number of waiters share one listing.
type catchUp struct {
	wanted chan struct{}
	mu     sync.Mutex
	next   *listing // not yet begun
}

type listing struct {
	target state.Versions
	done   chan struct{}
	err    error
}

// CatchUp returns nil once what has been published is no older than the versions
// that an agent holds. If the watches do not get there soon, it lists afresh. After
// that the replica is current even if its versions are lower than the agent's, as
// they are when etcd has been restored from a backup.
func (s *Source) CatchUp(ctx context.Context, target state.Versions) error {
	var (
		grace  = time.After(catchUpGrace)
		shared *listing
		listed <-chan struct{}
	)
	for {
		reached, moved := s.store.Progress()
		if !reached.Behind(target) {
			return nil
		}
		select {
		case <-moved:
		case <-grace:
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

func (c *catchUp) join(target state.Versions) *listing {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.next == nil {
		c.next = &listing{done: make(chan struct{})}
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

		reached, _ := s.store.Progress()
		var behind []*reflector
		for r, isBehind := range map[*reflector]bool{
			s.services: reached.Services < l.target.Services,
			s.slices:   reached.Slices < l.target.Slices,
			s.nodes:    reached.Nodes < l.target.Nodes,
		} {
			if isBehind {
				behind = append(behind, r)
			}
		}
		limited, cancel := context.WithTimeout(ctx, pageTimeout)
		l.err = s.relist(limited, behind)
		cancel()
		close(l.done)
		pause.For(ctx, catchUpPause)
	}
}
