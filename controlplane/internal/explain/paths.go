package explain

import (
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	fromPod       = pb.Path_SOURCE_POD
	fromNode      = pb.Path_SOURCE_NODE
	fromElsewhere = pb.Path_SOURCE_ELSEWHERE

	toCluster = pb.Path_OUTCOME_CLUSTER_ENDPOINTS
	toLocal   = pb.Path_OUTCOME_LOCAL_ENDPOINTS
	dropped   = pb.Path_OUTCOME_DROPPED
	rejected  = pb.Path_OUTCOME_REJECTED
	untouched = pb.Path_OUTCOME_UNTOUCHED
)

// table is what one node's back end does with one frontend. It restates the back
// ends, which it may not import; test/fleet compares it with their packets.
type table struct {
	service  *state.Service
	port     *state.Port
	frontend state.Frontend
	node     *pb.KernelReading
	// held says that the frontend's address is one of the node's own.
	held bool
}

func (t table) paths() (all []*pb.Path) {
	row := t.netfilterRow
	if t.ipvs() {
		row = t.ipvsRow
	}
	for _, source := range []pb.Path_Source{fromPod, fromNode, fromElsewhere} {
		outcome, rewritten := row(source)
		all = append(all, &pb.Path{Source: source, Outcome: outcome, SourceRewritten: rewritten})
	}
	return all
}

// netfilterRow is for iptables and nftables, which can tell sources apart.
func (t table) netfilterRow(source pb.Path_Source) (_ pb.Path_Outcome, rewritten bool) {
	internal := t.frontend.Kind == state.ClusterIP
	external := source == fromElsewhere || (source == fromPod && !t.detectsPods())
	switch {
	case t.port.Cluster.Empty():
		// iptables refuses external and load-balancer IPs only as they come in or pass through.
		if t.node.GetMode() == "iptables" && source == fromNode && !internal && t.frontend.Kind != state.NodePort && !t.held {
			return untouched, false
		}
		return rejected, false
	case !t.localPolicy():
		return toCluster, !internal || t.masqueradesClusterIP(source)
	case !internal && !external:
		return toCluster, source == fromNode
	case t.port.Local.Empty():
		return dropped, false
	}
	return toLocal, internal && t.masqueradesClusterIP(source)
}

// ipvsRow has one list of endpoints for all sources.
func (t table) ipvsRow(source pb.Path_Source) (_ pb.Path_Outcome, rewritten bool) {
	outcome, endpoints := toCluster, t.port.Cluster
	if t.keepsToLocal() {
		outcome, endpoints = toLocal, t.port.Local
	}
	switch {
	case t.frontend.Kind == state.ClusterIP:
		// The node dials a ClusterIP from that same address.
		rewritten = t.masqueradesClusterIP(source) || source == fromNode
	case source != fromNode && !t.held && slices.Contains(t.service.HostIPs, t.frontend.Addr):
		// IPVS never sees what passes through to another machine's address. It is
		// sent round by the ClusterIP, where that gives the right endpoints.
		if t.service.InternalLocal || (t.localPolicy() && (source != fromPod || !t.detectsPods())) {
			return untouched, false
		}
		outcome, endpoints, rewritten = toCluster, t.port.Cluster, !t.localPolicy()
	default:
		rewritten = !t.localPolicy() || (source == fromNode && outcome == toCluster)
	}
	if endpoints.Empty() {
		return rejected, false
	}
	return outcome, rewritten
}

// keepsToLocal reports whether the frontend's policy confines it to the node's own
// endpoints. With none of those, IPVS gives an external frontend the cluster's.
func (t table) keepsToLocal() bool {
	return t.localPolicy() && (!t.ipvs() || t.frontend.Kind == state.ClusterIP || !t.port.Local.Empty())
}

func (t table) localPolicy() bool {
	if t.frontend.Kind == state.ClusterIP {
		return t.service.InternalLocal
	}
	return t.service.ExternalLocal
}

func (t table) masqueradesClusterIP(source pb.Path_Source) bool {
	return t.node.GetMasqueradeAll() || (t.detectsPods() && source != fromPod)
}

func (t table) detectsPods() bool {
	return slices.Contains(t.node.GetDetectsPods(), state.FamilyOf(t.frontend.Addr).String())
}

func (t table) ipvs() bool { return t.node.GetMode() == "ipvs" }
