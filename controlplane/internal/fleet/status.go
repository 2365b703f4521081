package fleet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sort"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// maxMissing keeps a mistyped scale from swamping every answer.
const maxMissing = 100

// Status is the whole fleet, with each node counted once. Nothing in it may be changed.
type Status struct {
	Nodes    []*pb.NodeStatus    // sorted by name
	Replicas []*pb.ReplicaStatus // sorted by name
	Summary  *pb.FleetSummary
}

// nodeReport is what one replica says of one node.
type nodeReport struct {
	status             *pb.NodeStatus
	heard              time.Duration // how long ago the agent reported
	replicaUnreachable bool
}

// rank is lower for the report to prefer. An agent that has moved leaves a stream
// behind that may not have ended yet, so between equal ranks the newer report wins.
func (r nodeReport) rank() rank {
	switch state := r.status.GetState(); {
	case state == pb.NodeState_NODE_STATE_NO_AGENT:
		return neverHeard
	case state == pb.NodeState_NODE_STATE_DISCONNECTED || r.replicaUnreachable || r.heard > reportTimeout:
		return lost
	case state == pb.NodeState_NODE_STATE_SHADOW:
		return shadowing
	}
	return live
}

type rank int

const (
	live rank = iota
	shadowing
	lost
	neverHeard
)

// Status returns the whole fleet. It merges this replica's nodes with what the others last said.
func (p *Peers) Status() Status {
	own := p.fleet.Statuses()
	reports := make(map[string]nodeReport, len(own))
	for _, status := range own {
		reports[status.GetName()] = nodeReport{status: status, heard: status.GetReportAge().AsDuration()}
	}
	self := p.Self()
	all := Status{Replicas: []*pb.ReplicaStatus{self}}
	counted := map[string]bool{p.Instance: true}

	p.mu.Lock()
	for _, address := range slices.Sorted(maps.Keys(p.peers)) {
		peer := p.peers[address]
		if peer.last.instance == p.Instance {
			self.Address = address
		}
		// A dual-stack replica has two addresses, and must count once.
		if counted[peer.last.instance] {
			continue
		}
		counted[peer.last.instance] = peer.last.instance != ""
		all.Replicas = append(all.Replicas, peer.status(address))
		for _, status := range peer.last.byName {
			theirs := nodeReport{status, status.GetReportAge().AsDuration() + time.Since(peer.last.asked), peer.err != nil}
			ours, known := reports[status.GetName()]
			if (!known && theirs.rank() < lost) || (known && cmp.Or(cmp.Compare(theirs.rank(), ours.rank()), cmp.Compare(theirs.heard, ours.heard)) < 0) {
				reports[status.GetName()] = theirs
			}
		}
	}
	all.Replicas = append(all.Replicas, p.missing(len(all.Replicas))...)
	p.mu.Unlock()

	for _, name := range slices.Sorted(maps.Keys(reports)) {
		all.Nodes = append(all.Nodes, reports[name].effective())
	}
	slices.SortFunc(all.Replicas, func(a, b *pb.ReplicaStatus) int { return cmp.Compare(a.GetName(), b.GetName()) })
	all.Summary = summarise(all.Nodes)
	all.Summary.Guard = gravestGuard(all.Replicas)
	return all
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

// effective returns the status to show. A node whose replica is unreachable is
// stale, unless it had left that replica, and its ages go on growing.
func (r nodeReport) effective() *pb.NodeStatus {
	if !r.replicaUnreachable {
		return r.status
	}
	status, passed := proto.CloneOf(r.status), r.heard-r.status.GetReportAge().AsDuration()
	if status.ReportAge = durationpb.New(r.heard); status.GetConfirmedAge() != nil {
		status.ConfirmedAge = durationpb.New(status.GetConfirmedAge().AsDuration() + passed)
	}
	if status.GetState() != pb.NodeState_NODE_STATE_DISCONNECTED {
		status.State, status.Healthy, status.Lag = pb.NodeState_NODE_STATE_STALE, false, nil
	}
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
		Shadow: counts[pb.NodeState_NODE_STATE_SHADOW], Migration: migrationOf(nodes),
	}
}

// gravestGuard returns the most holds and the largest outage of any replica, or nil. One that
// has just started has seen no outage, and one that has lost the API server has not seen its end.
func gravestGuard(replicas []*pb.ReplicaStatus) (gravest *pb.GuardStatus) {
	var outage *pb.Outage
	for _, replica := range replicas {
		guard := replica.GetGuard()
		if guard == nil || replica.GetState() == pb.ReplicaState_REPLICA_STATE_STALE {
			continue
		}
		if gravest == nil || guard.GetEndpoints() > gravest.GetEndpoints() {
			gravest = proto.CloneOf(guard)
		}
		if guard.GetOutage().GetServices() > outage.GetServices() {
			outage = guard.GetOutage()
		}
		gravest.Outage = outage
	}
	return gravest
}

// migrationOf returns nil unless a migration is under way.
func migrationOf(nodes []*pb.NodeStatus) *pb.Migration {
	m := &pb.Migration{}
	for _, node := range nodes {
		switch proxy := node.GetProxy(); {
		case verdict.OnKubeProxy(node):
			m.Waiting++
		case proxy == pb.Proxy_PROXY_BOTH:
			m.Moving++
		case proxy == pb.Proxy_PROXY_DRAINING || proxy == pb.Proxy_PROXY_SWITCHYARD:
			m.Moved++
		}
	}
	if m.GetWaiting()+m.GetMoving() == 0 {
		return nil
	}
	return m
}

// Node returns one node's status, or nil.
func (s Status) Node(name string) *pb.NodeStatus {
	if i, found := slices.BinarySearchFunc(s.Nodes, name, func(n *pb.NodeStatus, name string) int { return cmp.Compare(n.GetName(), name) }); found {
		return s.Nodes[i]
	}
	return nil
}

// Address returns that of the replica with a name, or "" if it is not known.
func (s Status) Address(replica string) string {
	if i := slices.IndexFunc(s.Replicas, func(r *pb.ReplicaStatus) bool { return r.GetName() == replica }); i >= 0 {
		return s.Replicas[i].GetAddress()
	}
	return ""
}

// After returns the nodes whose names come after one.
func (s Status) After(name string) []*pb.NodeStatus {
	return s.Nodes[sort.Search(len(s.Nodes), func(i int) bool { return s.Nodes[i].GetName() > name }):]
}

// WhyUnconfirmed says why a node, whose status may be nil, has not answered a question.
func WhyUnconfirmed(node *pb.NodeStatus) string {
	silent := node.GetReportAge().AsDuration().Round(time.Second)
	switch state := node.GetState(); {
	case node == nil || state == pb.NodeState_NODE_STATE_NO_AGENT:
		return "it has no agent"
	case state == pb.NodeState_NODE_STATE_DISCONNECTED:
		return fmt.Sprintf("its agent is disconnected, and was last heard %s ago", silent)
	case state == pb.NodeState_NODE_STATE_STALE:
		return fmt.Sprintf("it is stale: its agent was last heard %s ago by replica %s, and one of them is cut off", silent, node.GetReplica())
	case node.GetError() == otherCluster:
		return otherCluster
	case node.GetError() != "":
		return "its kernel writes fail: " + node.GetError()
	case node.GetLag() != nil:
		return fmt.Sprintf("it is %s behind; its agent was last heard %s ago", node.GetLag().AsDuration().Round(time.Millisecond), silent)
	}
	return fmt.Sprintf("its agent does not answer, and was last heard %s ago", silent)
}
