package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

const (
	// fleetChurnRate is the changes a second under which a fleet is measured.
	fleetChurnRate = 100
	// verifiers is the number of simulated agents that keep and check the whole view.
	verifiers = 5
	// A fleet of more than mostCompared agents gets no profile, no rolling update, no deletions and no references, to save time.
	mostCompared = 5000
)

// crowd is one real replica, and simulated agents in this process.
type crowd struct {
	*testbed
	replica *proxy.ControlPlane
	agents  simulated.Fleet
	figures figures
	hooks   hooks

	mu       sync.Mutex
	arrivals []arrival
}

// arrival says that one agent got the changes after one version up to another.
type arrival struct {
	after, upTo uint64
	at          time.Time
}

func (c *testbed) measureFleet(ctx context.Context, agents int) (_ fleetResult, err error) {
	// Real agents would not all stop for one garbage collection.
	defer debug.SetGCPercent(debug.SetGCPercent(200))
	f := &crowd{testbed: c, figures: figures{}}
	result := fleetResult{Workload: c.workload.name, Agents: agents, Figures: f.figures}
	defer func() {
		f.agents.Stop()
		err = errors.Join(err, c.removeHosts(), c.unflip(ctx))
	}()
	if err := c.enrol(ctx, agents); err != nil {
		return result, err
	}
	var bundle []byte
	if f.replica, bundle, err = c.startSecureReplica(ctx); err != nil {
		return result, err
	}
	steps := []step{
		{allCold, func(ctx context.Context) error { return f.startCold(ctx, agents, bundle) }},
		{propagationP99, f.underChurn},
		{historyCPU, f.profileHistory},
		{rolloutTail, f.rollOut},
		{deletionCPU, f.deletePods},
		{allReconnect, f.reconnect},
		{broadcastP99, func(ctx context.Context) error { return c.measureBroadcast(ctx, agents, f.figures) }},
		{watchCPU, func(ctx context.Context) error { return c.measureWatches(ctx, agents, f.figures) }},
	}
	if agents > mostCompared {
		steps = slices.DeleteFunc(steps, func(s step) bool {
			return slices.Contains([]figure{historyCPU, rolloutTail, deletionCPU, broadcastP99, watchCPU}, s.first)
		})
	}
	for _, step := range steps {
		limited, cancel := context.WithTimeout(ctx, c.limit+c.window)
		err := step.run(limited)
		capped := errors.Is(limited.Err(), context.DeadlineExceeded)
		cancel()
		if err != nil && capped {
			progress("  %s: not reached within the limit of %s: %v", step.first, c.limit, err)
			delete(f.figures, step.first)
			return result, nil
		} else if err != nil {
			return result, fmt.Errorf("%s: %w", step.first, err)
		}
		progress("  %s: %s", step.first, step.first.format(f.figures[step.first]))
	}
	return result, nil
}

// enrol gives each simulated agent a Node and a token.
func (c *testbed) enrol(ctx context.Context, agents int) error {
	var group errgroup.Group
	group.SetLimit(8)
	enrolled := len(c.tokens)
	c.tokens = append(c.tokens, make([]string, max(agents-enrolled, 0))...)
	for n := enrolled; n < agents; n++ {
		group.Go(func() (err error) {
			meta := simulatedNode(n)
			if _, err = c.api.Client.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: meta}, metav1.CreateOptions{}); err == nil {
				c.tokens[n], err = c.agentToken(ctx, meta.Name)
			}
			return err
		})
	}
	return group.Wait()
}

func (f *crowd) startCold(ctx context.Context, agents int, bundle []byte) error {
	alone, _ := memory(f.replica.PID())
	began := time.Now()
	for n := range agents {
		dial, err := trust.DialOptions(bundle, func() (string, error) { return f.tokens[n], nil })
		if err != nil {
			return err
		}
		var held uint64
		f.agents = append(f.agents, simulated.Start(context.WithoutCancel(ctx), simulated.Options{
			Node: simulated.NodeName(n), Replicas: []string{f.replica.Address}, DialOptions: dial, Verify: n < verifiers, OnDrained: f.hooks.answered,
			OnUpdate: func(u simulated.Update) {
				f.mu.Lock()
				defer f.mu.Unlock()
				f.arrivals, held = append(f.arrivals, arrival{held, u.Versions.Slices, u.At}), u.Versions.Slices
			},
		}))
	}
	err := f.agents.Await(ctx, simulated.Served)
	f.figures.set(allCold, time.Since(began).Seconds())
	served, _ := memory(f.replica.PID())
	f.figures.set(memoryPerAgent, (float64(served)-float64(alone))/float64(agents))
	return err
}

// observe runs some writes, waits until every agent has them all, and returns how
// long each took to reach each agent, and the replica's processor time.
func (f *crowd) observe(ctx context.Context, change func() ([]write, error)) (writes []write, took latencies, cpu time.Duration, err error) {
	cpu, err = cpuDuring(f.replica.PID(), func() (err error) {
		if writes, err = change(); err != nil {
			return err
		}
		slices.SortFunc(writes, func(a, b write) int { return cmp.Compare(a.Version, b.Version) })
		return f.agents.Await(ctx, func(s simulated.Status) bool { return s.Last.Versions.Slices >= writes[len(writes)-1].Version })
	})
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, a := range f.arrivals {
		first, _ := slices.BinarySearchFunc(writes, a.after+1, func(w write, version uint64) int { return cmp.Compare(w.Version, version) })
		for i := first; i < len(writes) && writes[i].Version <= a.upTo; i++ {
			took.add(a.at.Sub(writes[i].Began))
		}
	}
	f.arrivals = nil
	return writes, took, cpu, err
}

// awaitWrites returns once every agent has all that has been written so far.
func (f *crowd) awaitWrites(ctx context.Context) error {
	_, _, _, err := f.observe(ctx, func() ([]write, error) {
		w, err := f.update(ctx, f.nextFlip())
		return []write{w}, err
	})
	return err
}

func (f *crowd) underChurn(ctx context.Context) error {
	s := script{Pace: f.churnPace(fleetChurnRate)}
	for range int(fleetChurnRate * f.window.Seconds()) {
		s.Slices = append(s.Slices, f.nextFlip())
	}
	if err := f.collectGarbage(ctx); err != nil {
		return err
	}
	writes, took, cpu, err := f.observe(ctx, func() ([]write, error) { return f.perform(ctx, s) })
	if err != nil {
		return err
	}
	lasted := writes[len(writes)-1].Began.Sub(writes[0].Began)
	f.figures.set(achievedRate, float64(len(writes)-1)/lasted.Seconds())
	f.figures.set(propagationP50, took.quantile(0.5))
	f.figures.set(propagationP99, took.quantile(0.99))
	f.figures.set(deliveryCPU, cpu.Seconds()/float64(len(writes)*len(f.agents)))
	f.figures.set(replicaCores, cpu.Seconds()/lasted.Seconds())
	return nil
}

// rollOut replaces each pod of one Service, one write after another.
func (f *crowd) rollOut(ctx context.Context) error {
	all := f.builder.back(newService("rolled"), f.rollout)
	if err := errors.Join(f.api.Apply(ctx, all...), f.awaitWrites(ctx)); err != nil {
		return err
	}
	s := script{Pace: pace{PerSecond: fleetChurnRate, AtOnce: 1}}
	for _, slice := range slicesIn(all) {
		for i := range slice.Endpoints {
			slice.Endpoints[i] = f.builder.pod()
			s.Slices = append(s.Slices, slice.DeepCopy())
		}
	}
	before := f.agents[len(f.agents)-1].Status().Bytes
	writes, _, cpu, err := f.observe(ctx, func() ([]write, error) { return f.perform(ctx, s) })
	if err != nil {
		return err
	}
	var last time.Time
	for _, agent := range f.agents {
		if at := agent.Status().Last.At; at.After(last) {
			last = at
		}
	}
	f.figures.set(rolloutTail, last.Sub(writes[len(writes)-1].Began).Seconds())
	f.figures.set(rolloutCPU, cpu.Seconds())
	f.figures.set(rolloutBytes, float64(f.agents[len(f.agents)-1].Status().Bytes-before))
	return f.api.Delete(ctx, all...)
}

// reconnect kills the replica and starts it again, and then ends the crowd.
func (f *crowd) reconnect(ctx context.Context) error {
	// Light agents that had missed a change would need the whole view again.
	if err := f.awaitWrites(ctx); err != nil {
		return err
	}
	_, peak := memory(f.replica.PID())
	began := time.Now()
	if err := f.replica.Restart(); err != nil {
		return err
	}
	if err := f.agents.Await(ctx, func(s simulated.Status) bool { return simulated.Served(s) && s.Last.At.After(began) }); err != nil {
		return err
	}
	took := time.Since(began)
	_, secondPeak := memory(f.replica.PID())
	f.figures.set(replicaMemory, float64(max(peak, secondPeak)))
	verified := f.agents[0].View().Digests()[state.Cluster]
	for _, agent := range f.agents {
		if status := agent.Status(); status.Mismatches > 0 || status.Last.Digests[state.Cluster] != verified {
			return fmt.Errorf("%s has not converged on the verified view: %+v", agent.Node(), status)
		}
	}
	f.figures.set(allReconnect, took.Seconds())
	f.agents.Stop()
	return f.replica.Host.Remove()
}
