package lab

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	// connectionTimeout is long, so that a busy machine does not count as a failure.
	connectionTimeout = 10 * time.Second
	// flowTimeout is short, so that an unanswered flow never falls silent.
	flowTimeout  = 200 * time.Millisecond
	keptFailures = 10
)

// Traffic is a probe repeated in the background, until Stop or its host's removal.
type Traffic struct {
	cancel context.CancelFunc
	done   chan struct{}

	mu    sync.Mutex
	tally Tally
}

// Tally is what has become of some traffic so far.
type Tally struct {
	Sent     int
	Reached  map[string]int // by server
	Failed   int            // refused, dropped or failed
	Failures []Result       // the first few
	Last     Result
}

func (t Tally) String() string {
	return fmt.Sprintf("%d sent, reached %v, %d failed %v", t.Sent, t.Reached, t.Failed, t.Failures)
}

// StartTraffic probes the target over a new connection at every interval, one
// at a time. TCP sends a lost first packet again, so such a loss shows as a
// delay; over UDP every loss is a failure.
func (h *Host) StartTraffic(target Target, interval time.Duration) *Traffic {
	err := h.lab.forgetEarlyProbes(target)
	traffic := h.repeat(interval, func() Result { return h.Probe(target, connectionTimeout) }, func() {})
	if err != nil {
		traffic.record(failure(err))
	}
	return traffic
}

// StartFlow asks over one lasting connection at every interval. Over UDP that
// is one conntrack entry, which keeps sending whether or not it is answered;
// an answer that takes over 200 ms then counts as dropped.
func (h *Host) StartFlow(target Target, interval time.Duration) (*Traffic, error) {
	conn, err := h.Connect(target, connectionTimeout)
	if err != nil {
		return nil, err
	}
	timeout := connectionTimeout
	if target.Protocol == UDP {
		timeout = flowTimeout
	}
	return h.repeat(interval, func() Result { return conn.Ask(timeout) }, func() { conn.Close() }), nil
}

func (h *Host) repeat(interval time.Duration, probe func() Result, finish func()) *Traffic {
	ctx, cancel := context.WithCancel(context.Background())
	t := &Traffic{cancel: cancel, done: make(chan struct{}), tally: Tally{Reached: map[string]int{}}}
	h.onRemove(func() error {
		cancel()
		return nil
	})
	go func() {
		defer close(t.done)
		defer finish()
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for ctx.Err() == nil {
			t.record(probe())
			select {
			case <-ctx.Done():
			case <-ticker.C:
			}
		}
	}()
	return t
}

func (t *Traffic) record(r Result) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.tally.Sent++
	t.tally.Last = r
	if r.Outcome == Reached {
		t.tally.Reached[r.Server]++
		return
	}
	if t.tally.Failed++; t.tally.Failed <= keptFailures {
		t.tally.Failures = append(t.tally.Failures, r)
	}
}

// Tally returns the counts so far.
func (t *Traffic) Tally() Tally {
	t.mu.Lock()
	defer t.mu.Unlock()
	tally := t.tally
	tally.Reached, tally.Failures = maps.Clone(tally.Reached), slices.Clone(tally.Failures)
	return tally
}

// Stop waits for the probe under way, and returns the final counts.
func (t *Traffic) Stop() Tally {
	t.cancel()
	<-t.done
	return t.Tally()
}
