package server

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
	for _, streams := range []int{1000, 15000} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), rounds*round(streams))
			defer cancel()
			turns, counts := make(chan struct{}), make([]int, streams)
			var all sync.WaitGroup
			for i := range counts {
				all.Go(func() {
					for range turns {
						counts[i]++
					}
				})
			}
			synctest.Wait()
			dealTurns(ctx, turns, func() int { return streams })
			all.Wait()
			for i, count := range counts {
				if count < rounds-2 || count > rounds+2 {
					t.Fatalf("stream %d of %d had %d turns in %d rounds", i, streams, count, rounds)
				}
			}
		})
	}
}

func TestTheFirstChangeAfterAgentsJoinLeavesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const joining = 5000
		var streams atomic.Int64
		turns := make(chan struct{})
		go dealTurns(t.Context(), turns, func() int { return int(streams.Load()) })
		time.Sleep(time.Minute)
		streams.Store(joining)
		began := time.Now()
		for range joining {
			<-turns
		}
		if waited := time.Since(began); waited > 0 {
			t.Errorf("the last of %d streams waited %s for its turn", joining, waited)
		}
	})
}
