package desired

import (
	"cmp"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/wake"
)

// Queue is one family's share of a State. Changes merge in it while the family's
// reconciler writes, so the stream never waits for the kernel.
type Queue struct {
	state *State
	ready wake.Signal

	// The State's lock guards the rest.
	queued      Batch
	queuedSince time.Time // when the oldest change that is not yet taken came
	takenSince  time.Time // when the oldest change that is taken, but not written, came
	drifted     bool      // something else has changed the rules, and they are not yet repaired
	applied     Generation
	progress    Progress
}

// Batch is all that has changed since the last Take.
type Batch struct {
	// Services has the current entries of each. Under state.Unnamed are the Node's and the cluster's.
	Services map[state.Name]state.Stack
	// Triggers has the times of the events behind the changes.
	Triggers map[state.Name][]time.Time
	// AddressesChanged says that the host may have gained or lost an address.
	AddressesChanged bool
	Generation       Generation
}

func (b *Batch) add(name state.Name, triggers []time.Time) {
	if b.Services == nil {
		b.Services, b.Triggers = map[state.Name]state.Stack{}, map[state.Name][]time.Time{}
	}
	b.Services[name] = state.Stack{} // Take fills it in
	if len(triggers) > 0 {
		b.Triggers[name] = append(b.Triggers[name], triggers...)
	}
}

// AddQueue returns a family's queue, with the whole view in it. It must be called
// before any goroutine uses the State.
func (s *State) AddQueue(family state.Family) *Queue {
	q := &Queue{state: s, ready: wake.New(), progress: Progress{Family: family}}
	for _, level := range state.Levels {
		for name := range s.current.View[level].All() {
			q.queued.add(name, nil)
		}
	}
	if s.current.Node != nil {
		q.queued.add(state.Unnamed, nil)
	}
	s.queues = append(s.queues, q)
	return q
}

// AddressesChanged tells every family that the host's addresses may have changed.
func (s *State) AddressesChanged() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, q := range s.queues {
		q.queued.AddressesChanged = true
		q.ready.Raise()
	}
}

// Ready signals that there may be something to Take.
func (q *Queue) Ready() <-chan struct{} { return q.ready }

// Take empties the queue, and adds the Services in retry to the batch. The batch
// counts as pending until Done.
func (q *Queue) Take(retry []state.Name) Batch {
	s := q.state
	s.writingAhead.Lock()
	defer s.writingAhead.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	batch := q.queued
	for _, name := range retry {
		batch.add(name, nil)
	}
	for name := range batch.Services {
		batch.Services[name] = s.current.Stack(name)
	}
	batch.Generation = s.generation
	q.takenSince = cmp.Or(q.takenSince, q.queuedSince)
	q.queued, q.queuedSince = Batch{}, time.Time{}
	s.metrics.servicesPending.Set(0)
	s.metrics.endpointsPending.Set(0)
	return batch
}

// Done records that a generation is in the kernel, except for the isolated
// Services. began is when the sync started, or zero if it had nothing to write.
func (q *Queue) Done(generation Generation, isolated map[state.Name]error, began time.Time) {
	s, p := q.state, &q.progress
	s.mu.Lock()
	defer s.mu.Unlock()
	before, hadFaults := s.applied(), q.drifted || p.Err != nil || len(p.Isolated) > 0
	q.applied, q.takenSince, q.drifted = generation, time.Time{}, false
	p.Serving, p.Isolated, p.Err, p.StandingBy = true, isolated, nil, false
	if !began.IsZero() {
		p.LastSync, p.LastSyncDuration = time.Now(), time.Since(began)
	}
	close(s.progressed)
	s.progressed = make(chan struct{})
	if now := s.applied(); now != before && now.stream == s.stream {
		s.news.addWrite(now.revision)
	}
	// One family's advance is not worth a report until the other has come as far.
	if s.applied() != before || hadFaults || len(isolated) > 0 {
		s.options.ReportDue()
	}
}

// Fail records that a sync has failed as a whole.
func (q *Queue) Fail(err error, standingBy bool) {
	q.state.mu.Lock()
	defer q.state.mu.Unlock()
	q.progress.Err, q.progress.StandingBy = err, standingBy
	q.takenSince = cmp.Or(q.takenSince, time.Now())
	q.state.options.ReportDue()
}

// MarkDrifted records that the kernel lacks something, although nothing new has come.
func (q *Queue) MarkDrifted() {
	q.state.mu.Lock()
	defer q.state.mu.Unlock()
	q.takenSince, q.drifted = time.Now(), true
	q.state.options.ReportDue()
}

// SetServing records, before the first sync, whether an earlier run's rules are in the kernel.
func (q *Queue) SetServing(serving bool) {
	q.state.mu.Lock()
	defer q.state.mu.Unlock()
	q.progress.Serving = serving
}
