package server

import (
	"context"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
)

const (
	// roundPerStream is about twice what it costs to send one stream an update.
	roundPerStream = 150 * time.Microsecond
	maxRound       = 2 * time.Second
	turnsAtOnce    = 64

	// A report costs about what an update does, so a large fleet is asked for fewer.
	roundsPerReport = 8
	minReportPeriod = time.Second
	maxReportPeriod = 6 * time.Second
)

// Round returns the time in which, under churn, each stream gets one update.
func (s *Server) Round() time.Duration { return round(s.Fleet.Streams()) }

func round(streams int) time.Duration { return min(roundPerStream*time.Duration(streams), maxRound) }

func reportPeriod(streams int) time.Duration {
	return min(max(roundsPerReport*round(streams), minReportPeriod), maxReportPeriod)
}

// spread shortens a report period at random. Agents that began to report at the same
// change would otherwise go on doing so together, and hold up a round each time.
func spread(period time.Duration) time.Duration { return max(period-rand.N(period/3), minReportPeriod) }

// dealTurns lets the streams that have something to send do so, in the order in
// which they asked, until ctx ends. After a quiet spell there is a turn for each at
// once. Under churn each takes the newest revision when its turn comes, so a change
// waits for one round at most, and not for a broadcast on top of that.
func dealTurns(ctx context.Context, turns chan<- struct{}, streams func() int) {
	defer close(turns)
	for due := (time.Time{}); pause.For(ctx, time.Until(due)); {
		for range turnsAtOnce {
			select {
			case turns <- struct{}{}:
			case <-ctx.Done():
				return
			}
		}
		// Those go first. On a busy processor a long queue of senders would starve the watch.
		runtime.Gosched()
		all := streams() + turnsAtOnce
		// Turns that nobody wanted are saved up, but only one round of them.
		if earliest := time.Now().Add(-round(all)); due.Before(earliest) {
			due = earliest
		}
		due = due.Add(round(all) * turnsAtOnce / time.Duration(all))
	}
}
