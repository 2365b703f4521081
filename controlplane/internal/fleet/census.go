package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// maxMissing keeps a mistyped scale from swamping every answer.
const maxMissing = 100

// Census is the whole fleet, with each node counted once. Nothing in it may be changed.
type Census struct {
	Nodes    []*pb.NodeStatus    // sorted by name
	Replicas []*pb.ReplicaStatus // sorted by name
	Summary  *pb.FleetSummary
}

// account is what one replica says of one node.
type account struct {
	status      *pb.NodeStatus
	heard       time.Duration // how long ago, by now
	unreachable bool          // the replica is
}

// rank is lower for the better source. An agent that has moved leaves a stream
// behind that may not have ended yet, so among equals the latest word counts.
func (a account) rank() int {
	switch state := a.status.GetState(); {
	case state == pb.NodeState_NODE_STATE_NO_AGENT:
		return 2
	case state == pb.NodeState_NODE_STATE_DISCONNECTED || a.unreachable || a.heard > silence:
		return 1
	}
	return 0
}

// Census merges this replica's nodes with what the others last said.
func (p *Peers) Census() Census {
	accounts := map[string]account{}
	for _, status := range p.fleet.Statuses() {
		accounts[status.GetName()] = account{status: status, heard: status.GetReportAge().AsDuration()}
	}
	self := p.Self()
	census := Census{Replicas: []*pb.ReplicaStatus{self}}
	counted := map[string]bool{p.Instance: true}

	p.mu.Lock()
	for _, address := range slices.Sorted(maps.Keys(p.peers)) {
		peer := p.peers[address]
		if peer.last.instance == p.Instance {
			self.Address = address
		}
		// A replica has an address in each family.
		if counted[peer.last.instance] {
			continue
		}
		counted[peer.last.instance] = peer.last.instance != ""
		census.Replicas = append(census.Replicas, peer.status(address))
		for _, status := range peer.last.nodes {
			theirs := account{status, status.GetReportAge().AsDuration() + time.Since(peer.last.given), peer.err != nil}
			ours, known := accounts[status.GetName()]
			if (!known && theirs.rank() == 0) || (known && cmp.Or(cmp.Compare(theirs.rank(), ours.rank()), cmp.Compare(theirs.heard, ours.heard)) < 0) {
				accounts[status.GetName()] = theirs
			}
		}
	}
	census.Replicas = append(census.Replicas, p.missing(len(census.Replicas))...)
	p.mu.Unlock()

	for _, name := range slices.Sorted(maps.Keys(accounts)) {
		census.Nodes = append(census.Nodes, accounts[name].believed())
	}
	slices.SortFunc(census.Replicas, func(a, b *pb.ReplicaStatus) int { return cmp.Compare(a.GetName(), b.GetName()) })
	census.Summary = summarise(census.Nodes)
	return census
}

// missing returns a status for each wanted replica beyond those that are known. It needs the lock.
func (p *Peers) missing(known int) (statuses []*pb.ReplicaStatus) {
	for i := range min(p.wanted-known, maxMissing) {
		statuses = append(statuses, &pb.ReplicaStatus{
			Name: fmt.Sprint("missing-", i+1), State: pb.ReplicaState_REPLICA_STATE_MISSING,
			Error: fmt.Sprintf("Deployment %s wants %d replicas and has %d; look at its pods", p.deployment, p.wanted, known),
		})
	}
	return statuses
}

// believed never takes an unreachable replica's old word for health.
func (a account) believed() *pb.NodeStatus {
	if !a.unreachable || a.status.GetState() == pb.NodeState_NODE_STATE_DISCONNECTED {
		return a.status
	}
	status := proto.CloneOf(a.status)
	status.State, status.Healthy, status.Lag, status.ReportAge = pb.NodeState_NODE_STATE_STALE, false, nil, durationpb.New(a.heard)
	return status
}

func (p *peer) status(address string) *pb.ReplicaStatus {
	if p.err == nil && p.last.replica != nil {
		status := proto.CloneOf(p.last.replica)
		status.Address = address
		return status
	}
	status := &pb.ReplicaStatus{
		Name: cmp.Or(p.last.replica.GetName(), address), Address: address,
		State: pb.ReplicaState_REPLICA_STATE_UNREACHABLE, Error: "it has not answered yet",
	}
	if p.err != nil {
		status.Error = p.err.Error()
	}
	return status
}

func summarise(nodes []*pb.NodeStatus) *pb.FleetSummary {
	counts, maxLag := map[pb.NodeState]uint32{}, time.Duration(0)
	for _, node := range nodes {
		counts[node.GetState()]++
		maxLag = max(maxLag, node.GetLag().AsDuration())
	}
	return &pb.FleetSummary{
		Nodes: uint32(len(nodes)), MaxLag: durationpb.New(maxLag),
		InSync: counts[pb.NodeState_NODE_STATE_IN_SYNC], Behind: counts[pb.NodeState_NODE_STATE_BEHIND],
		Failing: counts[pb.NodeState_NODE_STATE_FAILING], Stale: counts[pb.NodeState_NODE_STATE_STALE],
		Disconnected: counts[pb.NodeState_NODE_STATE_DISCONNECTED], NoAgent: counts[pb.NodeState_NODE_STATE_NO_AGENT],
	}
}

// Node returns one node's status, or nil.
func (c Census) Node(name string) *pb.NodeStatus {
	if i, found := slices.BinarySearchFunc(c.Nodes, name, func(n *pb.NodeStatus, name string) int { return cmp.Compare(n.GetName(), name) }); found {
		return c.Nodes[i]
	}
	return nil
}
