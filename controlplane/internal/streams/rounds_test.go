package streams

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestUnderChurnEachStreamGetsATurnEachRound(t *testing.T) {
	const rounds = 20
	for name, c := range map[string]struct {
		cores, streams int
		cost, round    time.Duration
	}{
		"the round follows what a turn costs": {1, 1000, 60 * time.Microsecond, 100 * time.Millisecond},
		"on a fast processor":                 {1, 1000, time.Microsecond, 1000 * minTurn},
		"on a slow one":                       {1, 1000, time.Millisecond, 1000 * maxTurn},
		"with more cores":                     {4, 4000, 60 * time.Microsecond, 100 * time.Millisecond},
		"in a huge fleet":                     {1, 15000, time.Millisecond, maxRound},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), rounds*c.round)
				defer cancel()
				var used atomic.Int64
				r := newRounds(c.cores, func() int { return c.streams }, func() time.Duration {
					synctest.Wait()
					return time.Duration(used.Load())
				})
				counts := make([]int, c.streams)
				var all sync.WaitGroup
				for i := range counts {
					all.Go(func() {
						for range r.turns {
							counts[i]++
							used.Add(int64(c.cost))
						}
					})
				}
				r.pace(ctx)
				all.Wait()
				for i, count := range counts {
					if count < rounds-2 || count > rounds+2 {
						t.Fatalf("stream %d had %d turns in %d rounds", i, count, rounds)
					}
				}
			})
		})
	}
}

func TestTheFirstChangeAfterAgentsJoinLeavesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const joining = 5000
		var streams atomic.Int64
		r := newRounds(1, func() int { return int(streams.Load()) }, func() time.Duration { return 0 })
		go r.pace(t.Context())
		time.Sleep(time.Minute)
		streams.Store(joining)
		began := time.Now()
		for range joining {
			<-r.turns
		}
		if waited := time.Since(began); waited > 0 {
			t.Errorf("the last of %d streams waited %s for its turn", joining, waited)
		}
	})
}
