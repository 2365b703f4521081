package main

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
)

// timeChanges returns the seconds from the start of each API write to the first
// connection that reaches the new endpoint.
func (t *trial) timeChanges(ctx context.Context, gap func() time.Duration, enough func(samples int) bool) (samples []float64, _ error) {
	for len(samples) == 0 || !enough(len(samples)) {
		pause.For(ctx, gap())
		slices.Reverse(t.backers[:])
		slice, written := t.probedSlice(), make(chan error, 1)
		since := time.Now()
		go func() {
			_, err := t.update(ctx, slice)
			written <- err
		}()
		took, err := t.await(ctx, since, t.reachesBacker)
		if err := errors.Join(<-written, err); err != nil {
			return nil, err
		}
		samples = append(samples, took.Seconds())
	}
	return samples, nil
}

// untilWindowEnds is for timeChanges. A slow proxy gets at least three changes.
func (t *trial) untilWindowEnds(most int) func(int) bool {
	began := time.Now()
	return func(samples int) bool { return samples >= most || (samples >= 3 && time.Since(began) >= t.window) }
}

func (t *trial) randomGap(mean time.Duration) func() time.Duration {
	return func() time.Duration { return mean/2 + time.Duration(t.random.Int64N(int64(mean))) }
}

func (t *trial) recordChanges(middle, worst figure, samples []float64) {
	t.result.Figures.set(middle, median(samples))
	t.result.Figures.set(worst, slices.Max(samples))
}

func (t *trial) timeIdleChanges(ctx context.Context) error {
	// kube-proxy's second sync is a full one too, and would count against the first change.
	if err := t.passOneChange(ctx); err != nil {
		return err
	}
	pause.For(ctx, quietSpell)
	total, count := t.metric(ctx, syncSeconds+"_sum"), t.metric(ctx, syncSeconds+"_count")
	samples, err := t.timeChanges(ctx, func() time.Duration { return quietSpell }, t.untilWindowEnds(t.samples))
	if err != nil {
		return t.record(changeIdle, 0, err)
	}
	pause.For(ctx, quietSpell/4)
	if syncs := t.metric(ctx, syncSeconds+"_count") - count; syncs > 0 {
		t.result.Figures.set(syncTime, (t.metric(ctx, syncSeconds+"_sum")-total)/syncs)
	}
	t.result.Figures.set(changeIdle, median(samples))
	return nil
}

func (t *trial) passOneChange(ctx context.Context) error {
	slices.Reverse(t.backers[:])
	w, err := t.update(ctx, t.probedSlice())
	if err == nil {
		_, err = t.await(ctx, w.Began, t.reachesBacker)
	}
	return err
}

func (t *trial) timeChangesUnderChurn(ctx context.Context) error {
	var changes int
	if err := t.collectGarbage(ctx); err != nil {
		return err
	}
	cpu, err := cpuDuring(t.process.PID(), func() error {
		stop := t.churn(ctx, t.churnRate)
		// kube-proxy and the iptables modes may write a few changes at once before they begin to pause.
		pause.For(ctx, t.window/8)
		samples, err := t.timeChanges(ctx, t.randomGap(300*time.Millisecond), t.untilWindowEnds(math.MaxInt))
		made, churnErr := stop()
		if changes = made + len(samples); err != nil {
			return t.record(changeUnderChurn, 0, errors.Join(err, churnErr))
		}
		t.recordChanges(changeUnderChurn, worstUnderChurn, samples)
		// Once this one shows, every change before it has been paid for.
		return errors.Join(churnErr, t.passOneChange(ctx))
	})
	if err == nil {
		t.result.Figures.set(cpuPerChange, cpu.Seconds()/float64(changes))
	}
	return err
}
