package reconcile

import (
	"testing"
	"time"
)

func TestCostlyWritesArePacedOnlyUnderChurn(t *testing.T) {
	for _, took := range []time.Duration{5 * time.Millisecond, 40 * time.Millisecond, 3 * time.Second} {
		var p pacer
		now := time.Now()
		write := func() (pause time.Duration) {
			pause = max(p.charge(now, now.Add(took)), 0)
			now = now.Add(took + pause)
			return pause
		}
		for range 2 {
			if pause := write(); pause > 0 {
				t.Errorf("after a quiet spell, a write of %s is followed by a pause of %s", took, pause)
			}
			for range 100 {
				write()
			}
			if got, want := write(), min(writeSpacing*took, maxWritePause); got != want {
				t.Errorf("under churn, a write of %s is followed by a pause of %s, want %s", took, got, want)
			}
			now = now.Add(maxSavedTime)
		}
	}
}
