// Package explain says why a node forwards a Service as it does. It is pure,
// and reads the decisions off the node's view rather than making them again.
package explain

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/guard"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// These limits keep an explanation far below gRPC's limit.
const (
	maxFrontends = 200
	maxEndpoints = 10000
)

// Case is one Service on one node, or on the fleet.
type Case struct {
	Service  *objects.Service
	Problems []objects.Problem
	// Holds has its slices.
	Holds guard.Holds
	// Node is nil if there is no such Node.
	Node *objects.Node
	View *state.View // of that node
	// Answer is the agent's. If the agent could not be asked, its Kernel holds the error.
	Answer *pb.Answer
	// LastConfirmed is set if the node is not keeping up.
	LastConfirmed *pb.LastConfirmed
	// Fleet is set in place of Node and Answer. View is then the cluster's.
	Fleet *Fleet
	// Only and OnlyEndpoints, if set, pick the frontends and the endpoints to explain.
	Only          func(state.Frontend) bool
	OnlyEndpoints func(netip.AddrPort, *objects.Endpoint) bool
	// All has every Service, among which to find the winner of a conflict.
	All []*objects.Service
}

// Explain returns the explanation.
func (c Case) Explain() (*pb.Explanation, error) {
	out := &pb.Explanation{Service: string(c.Service.Name), Kernel: c.Answer.GetKernel(), Isolated: c.Answer.GetIsolated(), LastConfirmed: c.LastConfirmed}
	if c.Fleet != nil {
		out.Nodes, out.Differing = uint32(len(c.Fleet.Nodes)), c.Fleet.differing(c.Service)
	}
	for _, problem := range c.Problems {
		out.Problems = append(out.Problems, problem.Note)
	}
	room, restricted, admitted := maxEndpoints, false, []string(nil)
	for _, family := range state.Families {
		service, err := c.View.Stack(c.Service.Name).Resolve(family)
		if err != nil {
			return nil, err
		} else if service == nil {
			continue
		}
		if restricted = restricted || service.Restricted; service.Restricted {
			admitted = append(admitted, service.Describe().GetSourceRanges()...)
		} else {
			admitted = append(admitted, netip.PrefixFrom(family.Unspecified(), 0).String())
		}
		for _, spec := range c.Service.Spec.Ports {
			i := slices.IndexFunc(service.Ports, func(p state.Port) bool { return p.Name == spec.Name })
			for frontend := range service.Frontends(spec) {
				switch {
				case i < 0 || (c.Only != nil && !c.Only(frontend)):
				case len(out.Frontends) == maxFrontends:
					out.FrontendsOmitted++
				default:
					out.Frontends = append(out.Frontends, c.frontend(service, &service.Ports[i], frontend, &room))
				}
			}
		}
	}
	// The other ports and the other family say nothing of that endpoint.
	if lacksIt := func(f *pb.FrontendExplanation) bool { return len(f.GetEndpoints()) == 0 }; c.OnlyEndpoints != nil {
		out.Frontends = slices.DeleteFunc(out.Frontends, lacksIt)
	}
	if restricted && len(admitted) == 0 {
		out.SourceRanges = []string{"nobody"}
	} else if restricted {
		out.SourceRanges = admitted
	}
	return out, nil
}

func (c Case) frontend(service *state.Service, port *state.Port, f state.Frontend, room *int) *pb.FrontendExplanation {
	family := state.FamilyOf(f.Addr)
	out := &pb.FrontendExplanation{
		Kind: f.Kind.String(), Address: f.Address(), Protocol: f.Protocol.Proto(), Family: family.String(), PortName: port.Name,
	}
	t := table{service: service, port: port, frontend: f, node: c.Answer.GetKernel(), held: c.Node != nil && slices.Contains(c.Node.AllAddrs, f.Addr)}
	if f.Kind == state.ExternalIP && t.node.GetIgnoresExternalIps() {
		out.Withheld = "the node's agent has the feature gate AllowServiceExternalIPs=false"
		return out
	}
	if !slices.Contains(port.Frontends, f) {
		out.Withheld = c.whyInConflict(f)
	} else if t.node.GetMode() != "" && t.node.GetError() == "" && c.LastConfirmed == nil {
		// A reading that was cut short may lack settings that the paths depend on.
		out.Paths = t.paths()
	}
	endpoints, deleted := view.Endpoints(c.Service, c.Holds.Slices, port.Name, family), view.Endpoints(c.Service, c.Holds.Deleted, port.Name, family)
	maps.Copy(endpoints, deleted)
	if c.OnlyEndpoints != nil {
		maps.DeleteFunc(endpoints, func(target netip.AddrPort, e *objects.Endpoint) bool { return !c.OnlyEndpoints(target, e) })
	}
	for _, target := range slices.SortedFunc(maps.Keys(endpoints), netip.AddrPort.Compare) {
		if *room--; *room < 0 {
			out.EndpointsOmitted++
			continue
		}
		e := endpoints[target]
		row := &pb.EndpointExplanation{
			Address: target.String(), Node: e.Node, Pod: e.Pod, Hold: c.Holds.ByAddr[target.Addr()], Verdict: pb.EndpointExplanation_VERDICT_LOST_CONFLICT,
		}
		if deleted[target] != nil {
			row.Verdict = pb.EndpointExplanation_VERDICT_SLICE_DELETED
		} else if out.Withheld == "" {
			c.judge(row, t, out.Paths, target, e)
		}
		out.Endpoints = append(out.Endpoints, row)
	}
	return out
}

func (c Case) judge(row *pb.EndpointExplanation, t table, paths []*pb.Path, target netip.AddrPort, e *objects.Endpoint) {
	used := t.port.Cluster.Has(target)
	if t.keepsToLocal() {
		used = t.port.Local.Has(target)
	}
	if c.Fleet != nil {
		if used, row.Scope = c.Fleet.judge(t, target, e); !used {
			row.Scope = ""
		}
	}
	row.Verdict = verdictFor(t.port, t.keepsToLocal(), used, e)
	if row.Unconfirmed = c.Fleet == nil && !c.vouchedFor(); row.GetUnconfirmed() {
		return
	}
	for _, path := range paths {
		if (path.GetOutcome() == toCluster && t.port.Cluster.Has(target)) || (path.GetOutcome() == toLocal && t.port.Local.Has(target)) {
			row.OnlyFrom = append(row.OnlyFrom, path.GetSource())
		}
	}
	if len(row.GetOnlyFrom()) == len(paths) {
		row.OnlyFrom = nil
	}
}

// vouchedFor reports whether the node has just found this very view in its kernel.
func (c Case) vouchedFor() bool {
	kernel := c.Answer.GetKernel()
	return c.LastConfirmed == nil && c.Answer.GetIsolated() == "" && kernel.GetError() == "" && len(kernel.GetDifferences()) == 0
}

func verdictFor(port *state.Port, local, used bool, e *objects.Endpoint) pb.EndpointExplanation_Verdict {
	switch {
	case used && e.Ready:
		return pb.EndpointExplanation_VERDICT_USED
	case used:
		return pb.EndpointExplanation_VERDICT_USED_WHILE_TERMINATING
	case !e.Ready && e.Terminating:
		return pb.EndpointExplanation_VERDICT_TERMINATING
	case !e.Ready:
		return pb.EndpointExplanation_VERDICT_NOT_READY
	case local:
		return pb.EndpointExplanation_VERDICT_LOCAL_POLICY
	case port.SelectedBy == state.Own:
		return pb.EndpointExplanation_VERDICT_OTHER_NODE
	}
	return pb.EndpointExplanation_VERDICT_OTHER_ZONE
}

func (c Case) whyInConflict(f state.Frontend) string {
	for _, rival := range Claimants(c.All, c.View, func(other state.Frontend) bool { return other.Socket == f.Socket }) {
		if rival.Owns {
			return fmt.Sprintf("it belongs to Service %s", rival.Name)
		}
	}
	return "an API server or a Switchyard replica listens there"
}

// Claimant is a Service that wants a frontend.
type Claimant struct {
	Name state.Name
	// Owns says that the Service has won such a frontend.
	Owns bool
}

// Claimants returns the Services that want a frontend that matches, owners first.
func Claimants(all []*objects.Service, v *state.View, matches func(state.Frontend) bool) (claimants []Claimant) {
	for _, service := range all {
		if !slices.ContainsFunc(slices.Collect(view.Frontends(service)), matches) {
			continue
		}
		claimant := Claimant{Name: service.Name}
		for _, family := range state.Families {
			if resolved, _ := v.Stack(service.Name).Resolve(family); resolved != nil {
				claimant.Owns = claimant.Owns || slices.ContainsFunc(resolved.Ports, func(p state.Port) bool { return slices.ContainsFunc(p.Frontends, matches) })
			}
		}
		claimants = append(claimants, claimant)
	}
	order := map[bool]int{true: 0, false: 1}
	slices.SortFunc(claimants, func(a, b Claimant) int { return cmp.Or(order[a.Owns]-order[b.Owns], cmp.Compare(a.Name, b.Name)) })
	return claimants
}
