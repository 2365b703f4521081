package streams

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
	// Turns are paced to take this share of each core. The replica uses a little more,
	// since no turn counts as longer than maxTurn on one core.
	coreShare = 0.6
	minTurn   = 50 * time.Microsecond
	maxTurn   = 150 * time.Microsecond
	maxRound  = 2 * time.Second

	turnsAtOnce = 64
	// batchesAveraged is enough batches of turns to smooth over a garbage collection.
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

// rounds paces the streams, so that the cost of churn is bounded however fast changes come.
//
// A stream that has something to send queues for a turn, and then sends all that has
// been published by then as one update. A round is the time in which every stream
// gets one turn. The replica measures the processor time that a turn costs, and hands
// out turns at the rate that uses coreShare of each core. Unused turns are saved up to
// one round's worth, so the first change after a quiet spell reaches every agent at once.
type rounds struct {
	cores   int
	turns   chan struct{}
	streams func() int
	cpu     func() time.Duration // the processor time that the process has used
	turn    atomic.Int64         // how long one lasts on one core, as a time.Duration
}

func newRounds(cores int, streams func() int, cpu func() time.Duration) *rounds {
	r := &rounds{cores: cores, turns: make(chan struct{}), streams: streams, cpu: cpu}
	r.turn.Store(int64(maxTurn))
	return r
}

func processCPU() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // every Linux has that clock
	return time.Duration(used.Nano())
}

// Round returns the time in which, under churn, each stream gets one update.
func (s *Service) Round() time.Duration { return s.rounds.length(s.Fleet.Streams()) }

func (r *rounds) length(streams int) time.Duration {
	return min(time.Duration(r.turn.Load())*time.Duration(streams)/time.Duration(r.cores), maxRound)
}

// pace hands out turns until ctx ends, in the order in which the streams asked.
func (r *rounds) pace(ctx context.Context) {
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
		// Let those streams run first. On a busy processor a long queue of senders would starve the watch.
		runtime.Gosched()
		before := used
		used = r.cpu()
		r.learn(used-before, min(batch, batchesAveraged))

		all := r.streams() + turnsAtOnce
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
