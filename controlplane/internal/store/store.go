// Package store holds the control plane's current objects, and gathers their
// changes into batches for its one reader, the publisher. A Source fills it.
// It knows nothing of API clients, views or agents.
package store

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/wake"
)

// Store is safe for concurrent use. An edit that leaves an object as it was is no change.
type Store struct {
	ServiceTable Table[state.Name, objects.Service]
	SliceTable   Table[state.Name, objects.Slice]
	NodeTable    Table[string, objects.Node]
	CIDRTable    Table[string, objects.ServiceCIDR]

	started time.Time
	changed wake.Signal

	held sync.Mutex // keeps Take waiting

	mu       sync.Mutex // also guards the tables
	triggers map[state.Name][]time.Time
	flips    map[state.Name]objects.Flips
	dirty    bool // there is something to take

	// These say how far the reader has come, in batches and in versions.
	batchesTaken, batchesDone uint64
	taken, done               state.Versions
	progress                  chan struct{} // closed when they may have moved
}

// New returns an empty store.
func New() *Store {
	s := &Store{started: time.Now(), changed: wake.New(), triggers: map[state.Name][]time.Time{}, flips: map[state.Name]objects.Flips{}}
	s.ServiceTable.init(s, func(service *objects.Service) state.Name { return service.Name })
	s.SliceTable.init(s, func(slice *objects.Slice) state.Name { return slice.Service })
	s.NodeTable.init(s, nil)
	s.CIDRTable.init(s, nil)
	s.SliceTable.owned, s.SliceTable.follow = map[state.Name][]state.Name{}, s.noteFlips
	s.NodeTable.stamp = stampReadySince
	return s
}

// ReplaceAll takes in a listing of every kind at once, from a source that has no versions.
func (s *Store) ReplaceAll(all objects.Batch) {
	s.edit(func() {
		s.ServiceTable.replace(unversioned(all.Services), 0)
		s.SliceTable.replace(unversioned(all.Slices), 0)
		s.NodeTable.replace(unversioned(all.Nodes), 0)
		s.CIDRTable.replace(unversioned(all.ServiceCIDRs), 0)
	})
}

// Changed signals that there is a batch to take. It is silent until every kind
// of object has been listed.
func (s *Store) Changed() <-chan struct{} { return s.changed }

// Hold keeps Take waiting until release is called, so that the edits in between make one batch.
func (s *Store) Hold() (release func()) {
	s.held.Lock()
	return s.held.Unlock
}

// Take returns what changed. The reader calls Done once it has acted on it.
func (s *Store) Take() objects.Batch {
	defer s.Hold()()
	s.mu.Lock()
	defer s.mu.Unlock()
	batch := objects.Batch{
		Services: s.ServiceTable.take(), Slices: s.SliceTable.take(), Nodes: s.NodeTable.take(), ServiceCIDRs: s.CIDRTable.take(),
		Flips: s.flips, Triggers: s.triggers,
		Versions: state.Versions{Services: s.ServiceTable.lastChange, Slices: s.SliceTable.lastChange, Nodes: s.NodeTable.lastChange},
	}
	s.triggers, s.dirty, s.taken = map[state.Name][]time.Time{}, false, s.seen()
	s.flips = map[state.Name]objects.Flips{}
	s.batchesTaken++
	return batch
}

// Done says that the last batch has been acted on.
func (s *Store) Done() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.batchesDone, s.done = s.batchesTaken, s.taken
	s.noteProgress()
}

// Progress returns the versions up to which everything has been acted on, and
// a channel that is closed when they may have moved.
func (s *Store) Progress() (state.Versions, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.progress == nil {
		s.progress = make(chan struct{})
	}
	return s.done, s.progress
}

// Drain returns once all that is in the store now has been acted on.
func (s *Store) Drain(ctx context.Context) error {
	s.mu.Lock()
	target := s.batchesTaken
	if s.dirty {
		target++
	}
	s.mu.Unlock()
	return s.await(ctx, func() bool { return s.batchesDone >= target })
}

// await returns once a condition holds. It tests the condition under the lock.
func (s *Store) await(ctx context.Context, condition func() bool) error {
	for {
		_, moved := s.Progress()
		s.mu.Lock()
		holds := condition()
		s.mu.Unlock()
		if holds {
			return nil
		}
		select {
		case <-moved:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Service returns a Service, or nil.
func (s *Store) Service(name state.Name) *objects.Service {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ServiceTable.rows[name].Object
}

// ServiceAndSlices returns a Service, which may be nil, and its slices sorted by name.
func (s *Store) ServiceAndSlices(name state.Name) (service *objects.Service, sorted []*objects.Slice) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, slice := range s.SliceTable.owned[name] {
		sorted = append(sorted, s.SliceTable.rows[slice].Object)
	}
	slices.SortFunc(sorted, func(a, b *objects.Slice) int { return cmp.Compare(a.Name, b.Name) })
	return s.ServiceTable.rows[name].Object, sorted
}

// Services returns all Services, in no order.
func (s *Store) Services() []*objects.Service { return s.ServiceTable.objects() }

// Slices returns all slices, in no order.
func (s *Store) Slices() []*objects.Slice { return s.SliceTable.objects() }

// Nodes returns all Nodes, in no order.
func (s *Store) Nodes() []*objects.Node { return s.NodeTable.objects() }

// Node returns a Node, or nil.
func (s *Store) Node(name string) *objects.Node {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.NodeTable.rows[name].Object
}

func (s *Store) seen() state.Versions {
	return state.Versions{Services: s.ServiceTable.seen, Slices: s.SliceTable.seen, Nodes: s.NodeTable.seen}
}

// edit runs f under the lock, and then wakes whoever waits on its effects.
func (s *Store) edit(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
	if s.dirty && s.ServiceTable.listed && s.SliceTable.listed && s.NodeTable.listed && s.CIDRTable.listed {
		s.changed.Raise()
	}
	s.noteProgress()
}

func (s *Store) noteProgress() {
	if !s.dirty && s.batchesDone == s.batchesTaken {
		s.done = s.seen()
	}
	if s.progress != nil {
		close(s.progress)
		s.progress = nil
	}
}
