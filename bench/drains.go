package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

// hooks times the preStop hooks of a crowd's pods.
type hooks struct {
	mu      sync.Mutex
	waiting map[string]time.Time // by IP
	held    latencies
	doubt   string
}

func (h *hooks) call(agent *simulated.Agent, ip string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.waiting == nil {
		h.waiting = map[string]time.Time{}
	}
	h.waiting[ip] = time.Now()
	agent.Drain(ip)
}

func (h *hooks) answered(drained *pb.Drained) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if called, waiting := h.waiting[drained.GetAddress()]; waiting {
		h.held.add(time.Since(called))
		h.doubt += drained.GetDoubt()
		delete(h.waiting, drained.GetAddress())
	}
}

func (h *hooks) await(ctx context.Context) error {
	return lab.Poll(ctx, func() error {
		h.mu.Lock()
		defer h.mu.Unlock()
		if len(h.waiting) > 0 || h.doubt != "" {
			return fmt.Errorf("%d hooks are still held, and the doubts are %.200q", len(h.waiting), h.doubt)
		}
		return nil
	})
}

// soleSlices returns those that are their Service's only one, so that one write takes a pod away for good.
func soleSlices(all []*discoveryv1.EndpointSlice) []*discoveryv1.EndpointSlice {
	slicesOf := map[string]int{}
	for _, slice := range all {
		slicesOf[slice.Labels[discoveryv1.LabelServiceName]]++
	}
	return slices.DeleteFunc(all, func(slice *discoveryv1.EndpointSlice) bool {
		return len(slice.Endpoints) == 0 || slicesOf[slice.Labels[discoveryv1.LabelServiceName]] > 1
	})
}

// deletable returns the sole slices whose first pod has an agent, and the agents by node.
func (f *crowd) deletable() (all []*discoveryv1.EndpointSlice, agents map[string]*simulated.Agent) {
	agents = map[string]*simulated.Agent{}
	for _, agent := range f.agents {
		agents[agent.Node()] = agent
	}
	return slices.DeleteFunc(slices.Clone(f.sole), func(slice *discoveryv1.EndpointSlice) bool {
		return agents[ptr.Deref(slice.Endpoints[0].NodeName, "")] == nil
	}), agents
}

// deletePods takes pods out of their slices at the churn's rate, in turns with and without their
// hooks. The turns are short and alternate, because the machine's speed wanders.
func (f *crowd) deletePods(ctx context.Context) error {
	if err := f.unflip(ctx); err != nil {
		return err
	}
	all, agents := f.deletable()
	turns := []bool{false, true, true, false}
	size, cpu := min(int(fleetChurnRate*f.window.Seconds()*2/3), len(all)/len(turns)), map[bool]time.Duration{}
	if size == 0 {
		return nil
	}
	for turn, hooked := range turns {
		s := script{Pace: f.churnPace(fleetChurnRate)}
		for _, slice := range all[turn*size : (turn+1)*size] {
			s.Slices, f.flipped[slice] = append(s.Slices, flip(slice)), true
		}
		if err := f.collectGarbage(ctx); err != nil {
			return err
		}
		_, _, used, err := f.observe(ctx, func() ([]write, error) {
			var caller sync.WaitGroup
			caller.Go(func() {
				limiter := rate.NewLimiter(fleetChurnRate, 5)
				for i := 0; hooked && i < size && limiter.Wait(ctx) == nil; i++ {
					pod := s.Slices[i].Endpoints[0]
					f.hooks.call(agents[*pod.NodeName], pod.Addresses[0])
				}
			})
			writes, err := f.perform(ctx, s)
			if caller.Wait(); err == nil {
				err = f.hooks.await(ctx)
			}
			return writes, err
		})
		if cpu[hooked] += used; err != nil {
			return err
		}
	}
	f.figures.set(deletionCPU, cpu[false].Seconds()/float64(2*size))
	f.figures.set(hookedDeletionCPU, cpu[true].Seconds()/float64(2*size))
	f.figures.set(hookP50, f.hooks.held.quantile(0.5))
	f.figures.set(hookP99, f.hooks.held.quantile(0.99))
	return nil
}
