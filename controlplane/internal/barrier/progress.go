package barrier

import (
	"fmt"
	"maps"
	"slices"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// progress is how far one Wait has come.
type progress struct {
	expected  map[string]string // the address of each node's replica, as far as is known
	confirmed map[string]bool
	refused   map[string]string
	// wanted has the Nodes that this replica has known to want an agent, and
	// counted the others that have been in its fleet status.
	wanted, counted map[string]bool
	// live has the nodes that some replica has named as its own, which no shadow is.
	live map[string]bool
	// With skipDown, down has the nodes that had no live agent at the last look, and skipped those that were dropped for it.
	skipDown      bool
	down, skipped map[string]bool

	caughtUp map[string]bool  // by address, for each replica that has answered at all
	failures map[string]error // by address, of the last call
}

func newProgress() *progress {
	return &progress{
		expected: map[string]string{}, confirmed: map[string]bool{}, refused: map[string]string{},
		wanted: map[string]bool{}, counted: map[string]bool{}, live: map[string]bool{}, caughtUp: map[string]bool{}, failures: map[string]error{},
		skipped: map[string]bool{},
	}
}

// update is a response from the replica at an address, or why there is none.
type update struct {
	address  string
	response *pb.ConfirmResponse
	err      error
}

func (p *progress) add(from update) {
	p.caughtUp[from.address] = p.caughtUp[from.address] || from.response.GetCaughtUp()
	p.failures[from.address] = from.err
	// Another replica may know of a Node that this one has yet to see.
	for _, node := range from.response.GetAbsent() {
		if _, known := p.expected[node]; !known && !p.skipped[node] {
			p.expected[node] = ownAddress
		}
	}
	for _, node := range from.response.GetConnected() {
		p.expected[node], p.live[node] = from.address, true
	}
	for _, node := range from.response.GetConfirmed() {
		p.expected[node], p.confirmed[node] = from.address, true
	}
	for _, refusal := range from.response.GetRefused() {
		node := refusal.GetNode()
		p.expected[node], p.refused[node], p.live[node] = from.address, refusal.GetReason(), true
	}
}

// dropShadows stops waiting for nodes whose only agent is a shadow.
func (p *progress) dropShadows(fleetStatus fleet.Status) {
	if fleetStatus.Summary.GetShadow() == 0 {
		return
	}
	maps.DeleteFunc(p.expected, func(node, _ string) bool {
		return !p.live[node] && !p.confirmed[node] && fleetStatus.Node(node).GetState() == pb.NodeState_NODE_STATE_SHADOW
	})
}

// dropDown stops waiting for the nodes that are down at two looks in a row. At one, an agent may only be moving.
func (p *progress) dropDown(fleetStatus fleet.Status) {
	if !p.skipDown {
		return
	}
	before := p.down
	p.down = map[string]bool{}
	for node := range p.expected {
		if p.down[node] = !p.confirmed[node] && fleet.Down(fleetStatus.Node(node)); p.down[node] && before[node] {
			p.skipped[node] = true
			delete(p.expected, node)
		}
	}
}

// countSkipped leaves out the nodes that have come back since.
func (p *progress) countSkipped() (count int) {
	for node := range p.skipped {
		if _, back := p.expected[node]; !back {
			count++
		}
	}
	return count
}

// dropDeparted stops waiting for the Nodes that wanted an agent at an earlier call and no
// longer do, and for agents without such a Node once they have left the fleet status.
func (p *progress) dropDeparted(wantsAgent func(node string) bool, fleetStatus fleet.Status) {
	for node := range p.expected {
		switch counted := fleetStatus.Node(node) != nil; {
		case p.confirmed[node]:
		case wantsAgent(node):
			p.wanted[node] = true
		case p.wanted[node] || (p.counted[node] && !counted):
			delete(p.expected, node)
		case counted:
			p.counted[node] = true
		}
	}
}

func (p *progress) stragglers(statusOf func(node string) *pb.NodeStatus) (stragglers []*pb.Straggler) {
	for _, node := range slices.Sorted(maps.Keys(p.expected)) {
		status, replica := statusOf(node), p.expected[node]
		reason := fleet.WhyUnconfirmed(status)
		switch {
		case p.confirmed[node]:
			continue
		case p.refused[node] != "":
			reason = "it cannot program the Service: " + p.refused[node]
		case p.failures[replica] != nil && status.GetState() == pb.NodeState_NODE_STATE_IN_SYNC:
			reason = fmt.Sprintf("its replica %s cannot be asked: %v", status.GetReplica(), p.failures[replica])
		case !p.caughtUp[replica] && status.GetState() == pb.NodeState_NODE_STATE_IN_SYNC:
			reason = fmt.Sprintf("its replica %s has not seen the change yet", status.GetReplica())
		}
		stragglers = append(stragglers, &pb.Straggler{Node: node, Reason: reason})
	}
	return stragglers
}
