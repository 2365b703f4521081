package main

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// This file measures each kind of change alone, on an idle node.

// cpuUntilQuiet returns the processor time of some processes from the start of f until they
// have all but stopped using any. That leaves out work that waits on time.
func (t *trial) cpuUntilQuiet(ctx context.Context, pids []int, f func() error) (float64, error) {
	const look, quiet = 25 * time.Millisecond, 150 * time.Microsecond
	var err error
	used := func() (sum time.Duration) {
		for _, pid := range pids {
			one, readErr := cpuTime(pid)
			sum, err = sum+one, cmp.Or(err, readErr)
		}
		return sum
	}
	before := used()
	err = cmp.Or(err, f())
	for began, last := time.Now(), time.Duration(0); err == nil && pause.For(ctx, look); {
		now := used()
		if now-last < quiet {
			return (last - before).Seconds(), err
		}
		if last = now; time.Since(began) > t.limit {
			return 0, errLimit
		}
	}
	return 0, cmp.Or(err, ctx.Err())
}

// medianCPU takes the dearer of two directions, for a change that goes back and forth.
func (t *trial) medianCPU(ctx context.Context, name figure, samples int, pids []int, change func() error) error {
	var directions [2][]float64
	for i := range 2 * samples {
		cpu, err := t.cpuUntilQuiet(ctx, pids, change)
		if err != nil {
			return err
		}
		directions[i%2] = append(directions[i%2], cpu)
	}
	t.result.Figures.set(name, max(median(directions[0]), median(directions[1])))
	progress("  %s: %s", name, t.result.Figures.text(name))
	return nil
}

func (t *trial) costOfToggles(ctx context.Context, toggles []*toggle, samples int, pids ...int) error {
	for _, one := range toggles {
		if err := t.medianCPU(ctx, one.name, samples, pids, func() error { return one.change(ctx, t.api) }); err != nil {
			return err
		}
	}
	return nil
}

// costEachKind measures the agent's processor time, and for the stage's own kinds the replica's as well.
func (t *trial) costEachKind(ctx context.Context) error {
	agent, node := t.process.PID(), objects.Node(t.node, nodeZone)
	moved := node.DeepCopy()
	moved.Status.Addresses[0].Address = lab.ExternalRange.Nth(1)[lab.IPv4].String()
	ofNode := []*toggle{
		{name: nodeAddressChange, states: [2]objects.Object{node, moved}},
		{name: nodeZoneChange, states: [2]objects.Object{node, objects.Node(t.node, "zone-1")}},
	}
	err := t.costOfToggles(ctx, t.toggles, t.samples, agent)
	if err == nil {
		// A collection in either program costs many changes, and must not move the median.
		err = t.costOfToggles(ctx, t.ownToggles, 5*t.samples, agent, t.replica.PID())
	}
	if err == nil {
		err = t.medianCPU(ctx, explainOne, t.samples, []int{agent}, func() error { return t.explain(ctx, t.service.Name) })
	}
	if err == nil {
		err = t.costOfToggles(ctx, ofNode, 1, agent)
	}
	return err
}

// timeEachKind takes the proxy's own word for how long it took to sync each kind of change.
func (t *trial) timeEachKind(ctx context.Context) error {
	for _, one := range slices.Concat(t.toggles[:1], t.toggles) { // the first also waits out any earlier sync
		count := t.metric(ctx, syncSeconds+"_count")
		total := t.metric(ctx, syncSeconds+"_sum")
		if err := one.change(ctx, t.api); err != nil {
			return err
		}
		// Two writes to the API server may take two syncs.
		_, err := t.await(ctx, time.Now(), func() bool { return pause.For(ctx, time.Second) && t.metric(ctx, syncSeconds+"_count") > count })
		if err == nil {
			err = t.awaitSyncs(ctx)
		}
		if err != nil {
			return err
		}
		t.result.Figures.set(one.name, (t.metric(ctx, syncSeconds+"_sum")-total)/(t.metric(ctx, syncSeconds+"_count")-count))
		progress("  %s: %s", one.name, t.result.Figures.text(one.name))
	}
	return nil
}

// awaitSyncs returns once the proxy has used under a fifth of a core for a second.
func (t *trial) awaitSyncs(ctx context.Context) error {
	_, err := t.await(ctx, time.Now(), func() bool {
		cpu, _ := cpuDuring(t.process.PID(), func() error {
			pause.For(ctx, time.Second)
			return nil
		})
		return cpu < time.Second/5
	})
	return err
}
