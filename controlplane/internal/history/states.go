package history

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// The time between looks is lookSpacing times what the last one took, and at least minLookGap.
	minLookGap  = 2 * time.Second
	lookSpacing = 200
	// settleTime outlasts the moment in which an agent that moves seems to be with no replica.
	settleTime = 4 * time.Second
	// maxKeptNodes bounds one entry.
	maxKeptNodes = 500
)

// Fleet is the whole fleet at one time, as one replica sees it.
type Fleet struct {
	// Replica is that one's name.
	Replica  string
	Nodes    []*pb.NodeStatus
	Replicas []*pb.ReplicaStatus
}

// own returns the nodes whose arrivals this replica answers for.
func (f Fleet) own() map[string]bool {
	own := map[string]bool{}
	for _, node := range f.Nodes {
		if node.GetReplica() == f.Replica && !verdict.OnKubeProxy(node) {
			own[node.GetName()] = true
		}
	}
	return own
}

// nodeState is the state that is on record for a node, and the one that it has been seen in since some time.
type nodeState struct {
	recorded, seen pb.NodeState
	since, looked  time.Time
}

// Watch records the nodes' changes of state until ctx ends.
func (h *History) Watch(ctx context.Context, fleet func() Fleet) {
	for gap := minLookGap; pause.For(ctx, gap); {
		began := time.Now()
		h.look(fleet(), began)
		gap = max(minLookGap, lookSpacing*time.Since(began))
	}
}

func (h *History) look(fleet Fleet, now time.Time) {
	type move struct {
		before, after pb.NodeState
		since         time.Time
	}
	moves := map[move][]*pb.NodeStatus{}
	for _, node := range fleet.Nodes {
		n, current := cmp.Or(h.states[node.GetName()], &nodeState{}), node.GetState()
		// Every node is behind for a moment at every change.
		if current == pb.NodeState_NODE_STATE_BEHIND && node.GetLag().AsDuration() <= verdict.DefaultMaxLag {
			current = pb.NodeState_NODE_STATE_IN_SYNC
		}
		if h.states[node.GetName()], n.looked = n, now; current != n.seen {
			n.seen, n.since = current, now
		} else if current != n.recorded && now.Sub(n.since) >= settleTime {
			if m := (move{n.recorded, current, n.since}); m.before != pb.NodeState_NODE_STATE_UNSPECIFIED {
				moves[m] = append(moves[m], node)
			}
			n.recorded = current
		}
	}
	maps.DeleteFunc(h.states, func(_ string, n *nodeState) bool { return !n.looked.Equal(now) })
	for m, all := range moves {
		for nodes := range slices.Chunk(all, maxKeptNodes) {
			change := &pb.StateChange{
				Before: verdict.Word(m.before), After: verdict.Word(m.after), NodeCount: uint32(len(nodes)), Cause: verdict.Cause(nodes[0], fleet.Replicas),
			}
			for _, node := range nodes {
				change.Nodes = append(change.Nodes, node.GetName())
			}
			h.record(nodes[0].GetName(), m.since, &pb.HistoryEntry{Kind: &pb.HistoryEntry_StateChange{StateChange: change}})
		}
	}
	own := fleet.own()
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.followers, func(node string, f *Follower) bool { return f.cursor == nil && !own[node] })
}
