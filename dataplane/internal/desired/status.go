package desired

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Status says how far the kernel has followed the view.
type Status struct {
	Origin  Origin
	Started time.Time
	// NodeRecords are the Node's and the cluster's own records in the view.
	NodeRecords state.Stack
	// ReceivedRevision is that of the view, and AppliedRevision the newest that every
	// family has written. Each is zero unless it came on the current stream.
	ReceivedRevision, AppliedRevision uint64
	AppliedDigests                    state.Digests
	Families                          []Progress
}

// Progress is the status of one family.
type Progress struct {
	Family state.Family
	// Serving says that rules are in the kernel, this run's or an earlier one's.
	Serving bool
	// PendingSince is when the oldest change that is not in the kernel came. It is zero if there is none.
	PendingSince     time.Time
	LastSync         time.Time
	LastSyncDuration time.Duration
	// Err is why the last sync failed. StandingBy says that it only gave way to kube-proxy.
	Err        error
	StandingBy bool
	// Isolated has the Services whose current rules are not in the kernel. It must not be changed.
	Isolated map[state.Name]error
}

// Status never waits for the kernel or the disk.
func (s *State) Status() Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	applied := s.applied()
	status := Status{Origin: s.current.Origin, Started: s.options.Started, NodeRecords: s.current.View.Stack(state.Unnamed), AppliedDigests: applied.digests}
	if s.generation.stream == s.stream {
		status.ReceivedRevision = s.generation.revision
	}
	if applied.stream == s.stream {
		status.AppliedRevision = applied.revision
	}
	for _, q := range s.queues {
		progress := q.progress
		progress.PendingSince = cmp.Or(q.takenSince, q.queuedSince)
		status.Families = append(status.Families, progress)
	}
	return status
}

// applied returns the newest generation that every family has in the kernel.
func (s *State) applied() Generation {
	return slices.MinFunc(s.queues, func(a, b *Queue) int { return cmp.Compare(a.applied.number, b.applied.number) }).applied
}

// AwaitApplied returns once all that has been accepted so far is in the kernel.
func (s *State) AwaitApplied(ctx context.Context) error {
	s.mu.Lock()
	target := s.generation.number
	behind := func(q *Queue) bool { return q.applied.number < target || q.progress.Err != nil || q.drifted }
	for slices.ContainsFunc(s.queues, behind) {
		progressed := s.progressed
		s.mu.Unlock()
		select {
		case <-progressed:
		case <-ctx.Done():
			return ctx.Err()
		}
		s.mu.Lock()
	}
	s.mu.Unlock()
	return nil
}
