package simulated

import (
	"context"
	"fmt"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab"
)

// Fleet is some simulated agents.
type Fleet []*Agent

// NodeName returns the name of a fleet's nth node, counting from 0.
func NodeName(n int) string { return fmt.Sprintf("simulated-%05d", n) }

// StartFleet starts agents that differ only in their [NodeName]. It does not wait.
func StartFleet(ctx context.Context, size int, options Options) Fleet {
	fleet := make(Fleet, size)
	for n := range fleet {
		options.Node = NodeName(n)
		fleet[n] = Start(ctx, options)
	}
	return fleet
}

// Stop stops every agent.
func (f Fleet) Stop() {
	for _, agent := range f {
		agent.stop()
	}
	for _, agent := range f {
		agent.Stop()
	}
}

// Spread counts the agents by the address of their replica. Those that have
// none count under the empty string.
func (f Fleet) Spread() map[string]int {
	spread := map[string]int{}
	for _, agent := range f {
		spread[agent.Status().Replica]++
	}
	return spread
}

// Await waits until every agent's status satisfies holds at once, or ctx ends.
func (f Fleet) Await(ctx context.Context, holds func(Status) bool) error {
	return lab.Poll(ctx, func() error {
		for _, agent := range f {
			if status := agent.Status(); !holds(status) {
				return fmt.Errorf("%s is not as wanted: %+v", agent.Node(), status)
			}
		}
		return nil
	})
}

// Served is for [Fleet.Await]: a replica has brought the agent up to date.
func Served(s Status) bool { return s.Replica != "" }

// Holding is for [Fleet.Await]: the agent is served, and has this cluster layer.
func Holding(cluster state.Digest) func(Status) bool {
	return func(s Status) bool { return Served(s) && s.Last.Digests[state.Cluster] == cluster }
}
