// Package verdict judges a fleet's status, and says why a node is in its state. The
// command and the dashboard both use it, so that they cannot disagree. It is pure.
package verdict

import (
	"fmt"
	"slices"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// DefaultMaxLag is the lag up to which a change is merely on its way.
	DefaultMaxLag = 10 * time.Second
	// ReportTimeout is how long without a report makes an agent silent. Agents report at least every ten seconds.
	ReportTimeout = 15 * time.Second
)

// EmptyFleet says why there is no node to speak of.
const EmptyFleet = "no agent is connected, and no Node matches the replicas' --agent-node-selector"

// Standard says what counts as healthy.
type Standard struct {
	// MaxLag is how far behind a node may be before it needs attention.
	MaxLag time.Duration
	// NeedsFirstSync says that a node may be behind only once its agent has written the kernel.
	NeedsFirstSync bool
	// NeedsLiveAgent says that a shadow will not do.
	NeedsLiveAgent bool
	// Filtered says that the nodes are only some of the fleet's.
	Filtered bool
}

// Usual is the standard of `switchyard status` with no flags.
var Usual = Standard{MaxLag: DefaultMaxLag}

// NeedsAttention reports whether a node keeps the fleet from being healthy.
func (s Standard) NeedsAttention(node *pb.NodeStatus) bool {
	switch {
	case node.GetFaultCount() > 0:
		return true
	case node.GetState() == pb.NodeState_NODE_STATE_SHADOW:
		return s.NeedsLiveAgent
	case node.GetState() == pb.NodeState_NODE_STATE_BEHIND:
		return node.GetLag().AsDuration() > s.MaxLag || (s.NeedsFirstSync && node.GetLastSync() == nil)
	}
	return node.GetState() != pb.NodeState_NODE_STATE_IN_SYNC
}

// NotServing reports whether a replica keeps the fleet from being healthy.
func NotServing(replica *pb.ReplicaStatus) bool {
	return replica.GetState() != pb.ReplicaState_REPLICA_STATE_SERVING
}

// OnKubeProxy reports whether a node's agent leaves its traffic to kube-proxy.
func OnKubeProxy(node *pb.NodeStatus) bool {
	proxy := node.GetProxy()
	return node.GetState() == pb.NodeState_NODE_STATE_SHADOW || proxy == pb.Proxy_PROXY_KUBE_PROXY || proxy == pb.Proxy_PROXY_STANDBY
}

// Healthy reports whether there are no Troubles.
func (s Standard) Healthy(fleet *pb.ListNodesResponse) bool { return len(s.Troubles(fleet)) == 0 }

// Troubles names what needs attention, as in "3 of 4 nodes".
func (s Standard) Troubles(fleet *pb.ListNodesResponse) []string {
	troubles := s.EndpointTroubles(fleet)
	if fleet.GetSummary().GetNodes() == 0 {
		troubles = append(troubles, EmptyFleet)
	} else if n := countFunc(fleet.GetNodes(), s.NeedsAttention); n > 0 {
		troubles = append(troubles, fmt.Sprintf("%d of %s", n, s.Nodes(fleet)))
	}
	if n := countFunc(fleet.GetReplicas(), NotServing); n > 0 {
		troubles = append(troubles, fmt.Sprintf("%d of %s", n, Count(len(fleet.GetReplicas()), "replica")))
	}
	return troubles
}

// Nodes counts those that are judged, in words.
func (s Standard) Nodes(fleet *pb.ListNodesResponse) string {
	if s.Filtered {
		return Count(len(fleet.GetNodes()), "selected node")
	}
	return Count(len(fleet.GetNodes()), "node")
}

// EndpointTroubles returns nothing for a selection of nodes, which asks only about those.
func (s Standard) EndpointTroubles(fleet *pb.ListNodesResponse) (troubles []string) {
	guard := fleet.GetSummary().GetGuard()
	if s.Filtered {
		return nil
	}
	if outage := guard.GetOutage(); outage != nil {
		troubles = append(troubles, Count(outage.GetServices(), "Service")+" without endpoints")
	}
	if guard.GetEndpoints() > 0 {
		troubles = append(troubles, Count(guard.GetEndpoints(), "endpoint")+" in doubt")
	}
	return troubles
}

func countFunc[T any](all []T, counts func(T) bool) (n int) {
	for _, item := range all {
		if counts(item) {
			n++
		}
	}
	return n
}

// Complaints returns what a node's agent says is wrong.
func Complaints(node *pb.NodeStatus) (all []string) {
	if node.GetError() != "" {
		all = append(all, node.GetError())
	}
	for _, fault := range node.GetFaults() {
		what := "is not programmed"
		if fault.GetKind() == pb.ServiceFault_KIND_HEALTH_PORT {
			what = "has no health-check port"
		}
		all = append(all, fmt.Sprintf("%s %s: %s", fault.GetService(), what, fault.GetCause()))
	}
	return all
}

// Cause says in one line what is wrong with a node, or nothing.
func Cause(node *pb.NodeStatus, replicas []*pb.ReplicaStatus) string {
	heard := "; last heard " + Brief(node.GetReportAge().AsDuration()) + " ago"
	replicaIs := func(state pb.ReplicaState) bool {
		return slices.ContainsFunc(replicas, func(r *pb.ReplicaStatus) bool { return r.GetName() == node.GetReplica() && r.GetState() == state })
	}
	const stale, disconnected = pb.NodeState_NODE_STATE_STALE, pb.NodeState_NODE_STATE_DISCONNECTED
	switch state, all := node.GetState(), Complaints(node); {
	case state == pb.NodeState_NODE_STATE_NO_AGENT:
		return "no replica knows of an agent; look at its pod"
	case state == disconnected && node.GetTimedOut():
		return "its agent fell silent, and its stream timed out" + heard
	case state == disconnected:
		return "its agent's stream has ended" + heard
	case state == stale && replicaIs(pb.ReplicaState_REPLICA_STATE_UNREACHABLE):
		return "its replica cannot be reached" + heard
	case state == stale && node.GetReportAge().AsDuration() > ReportTimeout:
		return "its agent is frozen or cut off" + heard
	case state == stale:
		return "its replica has lost the API server" + heard
	case len(all) == 0:
		return ""
	case len(all) == 1:
		return Clip(all[0])
	default:
		return fmt.Sprintf("%s (and %d more)", Clip(all[0]), len(all)-1+int(node.GetFaultCount())-len(node.GetFaults()))
	}
}
