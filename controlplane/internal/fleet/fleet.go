// Package fleet knows which nodes there are and what their agents report, here
// and on the other replicas. It works out who is in sync, trusting no node's
// clock, and evens out the replicas' loads. It never touches a node's view.
package fleet

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// maxStreamsPerNode allows for a rolling update, and for streams whose end has
// not been noticed yet. A further one pushes out the oldest.
const maxStreamsPerNode = 4

// Fleet is the nodes as one replica sees them.
type Fleet struct {
	replica     string
	stale       func() bool
	streams     atomic.Int64
	propagation propagation

	mu      sync.RWMutex
	nodes   map[string]*node
	refused map[string]*refusal
}

// node exists while a Node or a stream has its name.
type node struct {
	object *objects.Node
	agents []*Agent // the newest last
	gone   *Agent   // the last to leave that was no shadow
}

// agent returns the newest agent, and a shadow only if there is no other. It may return nil.
func (n *node) agent() (newest *Agent) {
	for _, a := range n.agents {
		if newest == nil || newest.shadow() || !a.shadow() {
			newest = a
		}
	}
	return newest
}

// New returns an empty fleet. stale says whether the replica has lost the API server.
func New(replica string, stale func() bool, metrics prometheus.Registerer) *Fleet {
	f := &Fleet{replica: replica, stale: stale, nodes: map[string]*node{}, refused: map[string]*refusal{}}
	f.propagation.histogram = metric.With(metrics).Durations("switchyard_propagation_seconds", "Time from the publication of a change until it was in a node's kernel.", 17)
	metric.With(metrics).GaugeFunc("switchyard_streams", "Agents connected to this replica.", func() float64 { return float64(f.Streams()) })
	return f
}

// Spawn runs a task that may outlive its caller. The task's context ends when
// the replica stops, and the replica waits for the task.
type Spawn = func(task func(context.Context))

// Streams returns the number of connected agents.
func (f *Fleet) Streams() int { return int(f.streams.Load()) }

// PutNodes takes in changed Nodes; a nil one is gone.
func (f *Fleet) PutNodes(changed map[string]*objects.Node) {
	// Most batches have no Nodes, and must not wait for someone who is listing the fleet.
	if len(changed) == 0 {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for name, object := range changed {
		f.edit(name, func(n *node) { n.object = object })
	}
}

func (f *Fleet) edit(name string, change func(*node)) {
	n := cmp.Or(f.nodes[name], &node{})
	if change(n); n.object == nil && len(n.agents) == 0 {
		delete(f.nodes, name)
	} else {
		f.nodes[name] = n
	}
}

// Join adds a stream, which must Leave when it ends.
func (f *Fleet) Join(hello *pb.Hello, stream Stream) *Agent {
	a := &Agent{fleet: f, hello: hello, stream: stream, joined: time.Now(), heard: time.Now()}
	f.streams.Add(1)
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.refused, hello.GetNode())
	f.edit(hello.GetNode(), func(n *node) {
		if n.agents = append(n.agents, a); len(n.agents) > maxStreamsPerNode {
			n.agents[len(n.agents)-1-maxStreamsPerNode].stream.Dismiss("newer streams have been opened for this node")
		}
	})
	return a
}

// Leave removes a stream.
func (f *Fleet) Leave(a *Agent) {
	f.streams.Add(-1)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.edit(a.hello.GetNode(), func(n *node) {
		n.agents = slices.DeleteFunc(n.agents, func(other *Agent) bool { return other == a })
		if !a.shadow() {
			n.gone = a
		}
	})
	a.mu.Lock()
	defer a.mu.Unlock()
	a.left = time.Now()
	a.confirmedUntil = a.confirmedBefore(a.left)
	a.confirmed, a.stream = a.through(a.left), nil
}

// Connected returns the stream of each node that has one.
func (f *Fleet) Connected() map[string]Stream { return f.streamsOf(func(*Agent) bool { return true }) }

// Live is Connected without the shadows.
func (f *Fleet) Live() map[string]Stream {
	return f.streamsOf(func(a *Agent) bool { return !a.shadow() })
}

func (f *Fleet) streamsOf(wanted func(*Agent) bool) map[string]Stream {
	f.mu.RLock()
	defer f.mu.RUnlock()
	streams := make(map[string]Stream, f.Streams())
	for name, n := range f.nodes {
		if a := n.agent(); a != nil && wanted(a) {
			streams[name] = a.stream
		}
	}
	return streams
}

// Stream returns one node's stream, or nil. It also says whether that agent is a shadow.
func (f *Fleet) Stream(name string) (_ Stream, shadow bool) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if n := f.nodes[name]; n != nil && len(n.agents) > 0 {
		return n.agent().stream, n.agent().shadow()
	}
	return nil, false
}

// Absent returns the Nodes that should have an agent, and have none here.
func (f *Fleet) Absent() (names []string) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for name, n := range f.nodes {
		if len(n.agents) == 0 && n.object.WantsAgent {
			names = append(names, name)
		}
	}
	return names
}

// Statuses returns every node that has an agent here, is refused here, or should have
// an agent somewhere, in no order.
func (f *Fleet) Statuses() []*pb.NodeStatus {
	now, stale := time.Now(), f.stale()
	f.mu.RLock()
	defer f.mu.RUnlock()
	statuses := make([]*pb.NodeStatus, 0, len(f.nodes))
	for _, r := range f.refused {
		statuses = append(statuses, r.status(f.replica, now))
	}
	for name, n := range f.nodes {
		status := &pb.NodeStatus{Name: name, State: pb.NodeState_NODE_STATE_NO_AGENT}
		if n.object != nil {
			status.Zone = n.object.Zone
		}
		switch {
		case f.refused[name] != nil:
			continue
		case len(n.agents) > 0:
			n.agent().describe(status, now, stale)
		case !n.object.WantsAgent:
			continue
		case n.gone != nil:
			n.gone.describe(status, now, stale)
		}
		statuses = append(statuses, status)
	}
	return statuses
}
