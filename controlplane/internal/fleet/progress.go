package fleet

import (
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// An agent that moves is with no replica for a moment. So its old replica goes on counting it
// for leaveGrace. The new one leaves earlier changes to that replica for joinGrace, since in a
// large fleet some agent has always just arrived.
const (
	leaveGrace = 2 * time.Second
	joinGrace  = time.Second
)

// Progress is how far this replica's live agents have come.
type Progress struct {
	// Nodes also has the agents that have only just left.
	Nodes []NodeProgress
	// Live counts the nodes with a live agent here, and Wanted the Nodes that should have one somewhere.
	Live, Wanted int
	// Isolated has the Services that some live agent cannot program.
	Isolated        map[state.Name]bool
	BesideKubeProxy bool
}

// NodeProgress is one agent's.
type NodeProgress struct {
	Name   string
	Stream Stream // nil if it has left
	// Through is the newest revision whose changes are all in its kernel.
	Through uint64
	// New says that it has yet to confirm any.
	New bool
}

// Progress leaves out the agents that are silent, and those whose rules are not in use.
func (f *Fleet) Progress() Progress {
	now := time.Now()
	f.mu.RLock()
	defer f.mu.RUnlock()
	p := Progress{Nodes: make([]NodeProgress, 0, f.Streams()), Isolated: map[state.Name]bool{}}
	for name, n := range f.nodes {
		if n.object != nil && n.object.WantsAgent {
			p.Wanted++
		}
		for _, a := range [...]*Agent{n.agent(), n.gone} {
			if a != nil {
				a.addProgress(&p, name, now)
			}
		}
	}
	return p
}

func (a *Agent) addProgress(p *Progress, name string, now time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch proxy := a.report.GetProxy(); {
	case now.Sub(a.heard) > reportTimeout || (a.stream == nil && now.Sub(a.left) > leaveGrace):
	case a.shadow() || proxy == pb.Proxy_PROXY_KUBE_PROXY || proxy == pb.Proxy_PROXY_STANDBY:
		p.BesideKubeProxy = true
	case a.stream == nil:
		p.Nodes = append(p.Nodes, NodeProgress{Name: name, Through: a.confirmed})
	default:
		// The grace relies on the old replica, so a newcomer must not hide that it cannot be asked.
		if a.confirmed > 0 || now.Sub(a.joined) > joinGrace {
			p.Live++
		}
		p.Nodes = append(p.Nodes, NodeProgress{name, a.stream, a.through(now), a.confirmed == 0})
		for _, fault := range a.report.GetFaults() {
			if Isolated(fault) {
				p.Isolated[state.Name(fault.GetService())] = true
			}
		}
	}
}

// through needs the lock, and a stream.
func (a *Agent) through(now time.Time) uint64 {
	if a.confirmed == 0 && now.Sub(a.joined) > joinGrace {
		return 0
	}
	return a.stream.Through(a.confirmed)
}

// Confirm records that a revision is in the agent's kernel.
func (a *Agent) Confirm(revision uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stream != nil {
		a.confirmed = max(a.confirmed, revision)
	}
}

// Down reports whether a node, whose status may be nil, has no live agent.
func Down(node *pb.NodeStatus) bool {
	state := node.GetState()
	return state == pb.NodeState_NODE_STATE_NO_AGENT || state == pb.NodeState_NODE_STATE_DISCONNECTED ||
		(state == pb.NodeState_NODE_STATE_STALE && node.GetReportAge().AsDuration() > reportTimeout)
}

// moveTime is added to the last news of an agent whose replica has stopped answering,
// because that agent needs up to 15 s to notice and come to another.
const moveTime = 8 * time.Second

// LastHeard returns when any replica last heard from a node's agent, or the zero time.
func (p *Peers) LastHeard(name string) (last time.Time) {
	hear := func(at time.Time) {
		if at.After(last) {
			last = at
		}
	}
	p.fleet.mu.RLock()
	if n := p.fleet.nodes[name]; n != nil {
		for _, a := range [...]*Agent{n.agent(), n.gone} {
			if a != nil {
				a.mu.Lock()
				hear(a.heard)
				a.mu.Unlock()
			}
		}
	}
	p.fleet.mu.RUnlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, peer := range p.peers {
		if node := peer.last.byName[name]; node != nil {
			hear(peer.last.asked.Add(-node.GetReportAge().AsDuration()))
			if peer.err != nil && !Down(node) {
				hear(peer.last.asked.Add(min(moveTime, time.Since(peer.last.asked))))
			}
		}
	}
	return last
}
