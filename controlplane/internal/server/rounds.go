package server

import (
	"context"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/pause"
)

const (
	// Turns are paced to take this share of one core. The replica uses a little more,
	// since no turn counts as longer than maxTurn.
	coreShare = 0.6
	minTurn   = 50 * time.Microsecond
	maxTurn   = 150 * time.Microsecond
	maxRound  = 2 * time.Second

	turnsAtOnce = 64
	// batchesAveraged is enough of those to outlast a garbage collection.
	batchesAveraged = 1000

	// A report costs about what an update does, so a large fleet is asked for fewer.
	reportPerStream = 8 * maxTurn
	minReportPeriod = time.Second
	maxReportPeriod = 6 * time.Second
)

func reportPeriod(streams int) time.Duration {
	return min(max(reportPerStream*time.Duration(streams), minReportPeriod), maxReportPeriod)
}

// spread shortens a report period at random. Agents that began to report at the same
// change would otherwise go on doing so together, and hold up a round each time.
func spread(period time.Duration) time.Duration { return max(period-rand.N(period/3), minReportPeriod) }

// rounds deals out the turns in which streams send their changes.
type rounds struct {
	turns   chan struct{}
	streams func() int
	cpu     func() time.Duration // all that the process has used
	turn    atomic.Int64         // how long one lasts, as a time.Duration
}

func newRounds(streams func() int, cpu func() time.Duration) *rounds {
	r := &rounds{turns: make(chan struct{}), streams: streams, cpu: cpu}
	r.turn.Store(int64(maxTurn))
	return r
}

func processCPU() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // every Linux has that clock
	return time.Duration(used.Nano())
}

// Round returns the time in which, under churn, each stream gets one update.
func (s *Server) Round() time.Duration { return s.rounds.length(s.Fleet.Streams()) }

func (r *rounds) length(streams int) time.Duration {
	return min(time.Duration(r.turn.Load())*time.Duration(streams), maxRound)
}

// deal lets the streams that have something to send do so, in the order in
// which they asked, until ctx ends. After a quiet spell there is a turn for each at
// once. Under churn each takes the newest revision when its turn comes, so a change
// waits for one round at most, and not for a broadcast on top of that.
func (r *rounds) deal(ctx context.Context) {
	defer close(r.turns)
	used := r.cpu()
	for batch, due := 1, (time.Time{}); pause.For(ctx, time.Until(due)); batch++ {
		for range turnsAtOnce {
			select {
			case r.turns <- struct{}{}:
			case <-ctx.Done():
				return
			}
		}
		// Those go first. On a busy processor a long queue of senders would starve the watch.
		runtime.Gosched()
		before := used
		used = r.cpu()
		r.learn(used-before, min(batch, batchesAveraged))

		all := r.streams() + turnsAtOnce
		// Turns that nobody wanted are saved up, but only one round of them.
		if earliest := time.Now().Add(-r.length(all)); due.Before(earliest) {
			due = earliest
		}
		due = due.Add(r.length(all) * turnsAtOnce / time.Duration(all))
	}
}

// learn takes one batch's cost into the average. Each is bounded, since it also counts
// the other work of a quiet spell, and that of a program that embeds the replica.
func (r *rounds) learn(cost time.Duration, batches int) {
	wanted := min(max(time.Duration(float64(cost)/turnsAtOnce/coreShare), minTurn), maxTurn)
	r.turn.Add((int64(wanted) - r.turn.Load()) / int64(batches))
}
