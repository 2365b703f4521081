package explain

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const maxNamedNodes = 10

// Fleet is all nodes, for a Case that has no one node.
type Fleet struct {
	Nodes []*pb.NodeStatus
	// Stack returns the Service's entries in a node's view.
	Stack func(node string) state.Stack

	// hintedAt says which layers have endpoints that hints have selected.
	hintedAt [len(state.Levels)]bool
}

// has reports whether an entry has an endpoint in a role, and is meant for a node's own, which are few.
func has(entry *state.Entry, role state.Role, matches func(state.Endpoint) bool) bool {
	for record := range entry.Endpoints().All() {
		if e, err := state.DecodeEndpoint(record); err == nil && e.Role == role && matches(e) {
			return true
		}
	}
	return false
}

func anyEndpoint(state.Endpoint) bool { return true }

// differing groups the nodes that do not forward a Service as the cluster layer has it, the troubled first.
func (f *Fleet) differing(service *objects.Service) []*pb.NodeGroup {
	groups := map[string]*pb.NodeGroup{}
	for _, node := range f.Nodes {
		difference, trouble := f.difference(service, node)
		if difference == "" {
			continue
		}
		g := cmp.Or(groups[difference], &pb.NodeGroup{Difference: difference, Trouble: trouble})
		if groups[difference], g.NodeCount = g, g.GetNodeCount()+1; len(g.GetNodes()) < maxNamedNodes {
			g.Nodes = append(g.Nodes, node.GetName())
		}
	}
	first := map[bool]int{true: 0, false: 1}
	return slices.SortedFunc(maps.Values(groups), func(a, b *pb.NodeGroup) int {
		return cmp.Or(first[a.GetTrouble()]-first[b.GetTrouble()], cmp.Compare(a.GetDifference(), b.GetDifference()))
	})
}

func (f *Fleet) difference(service *objects.Service, node *pb.NodeStatus) (_ string, trouble bool) {
	stack := f.Stack(node.GetName())
	hinted := [...]bool{state.Zone: stack[state.Zone] != nil, state.Own: has(stack[state.Own], state.RoleCluster, anyEndpoint)}
	for level, applies := range hinted {
		f.hintedAt[level] = f.hintedAt[level] || applies
	}
	fault := func(kind pb.ServiceFault_Kind) bool {
		return slices.ContainsFunc(node.GetFaults(), func(f *pb.ServiceFault) bool { return f.GetService() == string(service.Name) && f.GetKind() == kind })
	}
	switch {
	case verdict.OnKubeProxy(node):
		return "served by kube-proxy", false
	case Unconfirmed(node):
		return verdict.Word(node.GetState()) + ", and not known to have this view", true
	case fault(pb.ServiceFault_KIND_ISOLATED):
		return "unable to program this Service", true
	case fault(pb.ServiceFault_KIND_HEALTH_PORT):
		return "unable to bind its health-check port", true
	case (service.Spec.InternalLocal || service.Spec.ExternalLocal) && !stack[state.Cluster].Endpoints().Empty() && !has(stack[state.Own], state.RoleLocal, anyEndpoint):
		return "without an endpoint for the Local policy", false
	case hinted[state.Own]:
		return "kept to their own endpoints by node hints", false
	case hinted[state.Zone]:
		return "kept to the endpoints of zone " + node.GetZone() + " by hints", false
	}
	return "", false
}

// Unconfirmed reports whether a node, whose status may be nil, is not keeping up with its view.
func Unconfirmed(node *pb.NodeStatus) bool {
	switch node.GetState() {
	case pb.NodeState_NODE_STATE_IN_SYNC, pb.NodeState_NODE_STATE_SHADOW:
		return false
	case pb.NodeState_NODE_STATE_BEHIND, pb.NodeState_NODE_STATE_FAILING:
		return node.GetError() != "" || node.GetLag().AsDuration() > verdict.DefaultMaxLag
	}
	return true
}

// judge says whether any node uses an endpoint, and which nodes alone do.
func (f *Fleet) judge(t table, target netip.AddrPort, e *objects.Endpoint) (used bool, scope string) {
	local := t.localPolicy() && has(f.Stack(e.Node)[state.Own], state.RoleLocal, func(e state.Endpoint) bool { return e.Target == target && e.PortName == t.port.Name })
	switch inCluster := t.port.Cluster.Has(target); {
	case t.localPolicy() && t.frontend.Kind == state.ClusterIP:
		return local, "only on " + e.Node + ", by the Local policy"
	case local:
		return true, "from outside only through " + e.Node + ", by the Local policy"
	case t.localPolicy():
		return inCluster, "not from outside, by the Local policy"
	case f.hintedAt[state.Own] && len(e.ForNodes) > 0:
		return inCluster, "hints give it to " + strings.Join(e.ForNodes, ", ")
	case f.hintedAt[state.Zone] && len(e.ForZones) > 0:
		return inCluster, "hints give it to zone " + strings.Join(e.ForZones, ", ")
	default:
		return inCluster, ""
	}
}
