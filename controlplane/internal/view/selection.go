package view

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// MaxEndpoints bounds a Service's endpoints, counted once for each of its ports.
const MaxEndpoints = 1_000_000

// candidate is one copy of an endpoint of one Service port.
type candidate struct {
	*objects.Endpoint
	port  uint16
	order int32 // breaks ties between copies, by slice name
}

func (c candidate) target() netip.AddrPort { return netip.AddrPortFrom(c.Addr, c.port) }

// pool is the endpoints of one Service port in one family.
type pool struct {
	port       state.PortSpec
	family     state.Family
	candidates []candidate
}

// selection is a Service's endpoint records, by layer.
type selection map[LayerID][]state.Record

func selectEndpoints(service *objects.Service, sorted []*objects.Slice) (selection, []objects.Problem) {
	pools, problems := gather(service, sorted)
	selected := selection{}
	for _, p := range pools {
		selected.addCluster(p)
		selected.addLocal(p)
		selected.addHinted(p, state.Zone, zoneHints)
		selected.addHinted(p, state.Own, nodeHints)
	}
	return selected, problems
}

// gather sorts the endpoints of slices into pools, with one copy of each.
func gather(service *objects.Service, sorted []*objects.Slice) (pools []*pool, problems []objects.Problem) {
	type key struct {
		name     string
		protocol state.Protocol
		family   state.Family
	}
	index := map[key]*pool{}
	for _, addresses := range service.Spec.Families {
		for _, port := range service.Spec.Ports {
			p := &pool{port: port, family: state.FamilyOf(addresses.ClusterIP)}
			pools, index[key{port.Name, port.Protocol, p.family}] = append(pools, p), p
		}
	}
	total := 0
	for _, slice := range sorted {
		for _, port := range slice.Ports {
			p := index[key{port.Name, port.Protocol, slice.Family}]
			if p == nil {
				continue
			}
			if total += len(slice.Endpoints); total > MaxEndpoints {
				continue
			}
			p.candidates = slices.Grow(p.candidates, len(slice.Endpoints))
			for i := range slice.Endpoints {
				p.candidates = append(p.candidates, candidate{&slice.Endpoints[i], port.Port, int32(len(p.candidates))})
			}
		}
	}
	if total > MaxEndpoints {
		problems = append(problems, objects.Problem{Reason: objects.LimitExceeded, Note: fmt.Sprintf(
			"It has more than %d endpoints, counted once for each port. Those in the slices whose names come last are not used.", MaxEndpoints)})
	}
	for _, p := range pools {
		slices.SortFunc(p.candidates, compareCandidates)
		p.candidates = slices.CompactFunc(p.candidates, func(a, b candidate) bool { return a.target() == b.target() })
	}
	return pools, problems
}

// compareCandidates puts the best copy of an endpoint first, so that a dead
// pod cannot hide a live one that has its address.
func compareCandidates(a, b candidate) int {
	if order := a.target().Compare(b.target()); order != 0 {
		return order
	}
	return cmp.Or(trueFirst(!a.Terminating, !b.Terminating), trueFirst(a.Ready, b.Ready), cmp.Compare(a.order, b.order))
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func zoneHints(c candidate) []string { return c.ForZones }
func nodeHints(c candidate) []string { return c.ForNodes }

func (s selection) add(layer LayerID, p *pool, c candidate, role state.Role) {
	s[layer] = append(s[layer], state.Endpoint{
		PortName: p.port.Name, Role: role, Target: c.target(), Draining: !c.Ready && role != state.RoleStillServing, Unplaced: c.Node == "",
	}.Encode())
}

// addCluster selects the ready endpoints, or failing that the draining ones.
func (s selection) addCluster(p *pool) {
	anyReady := slices.ContainsFunc(p.candidates, func(c candidate) bool { return c.Ready })
	for _, c := range p.candidates {
		switch {
		case c.Ready || (!anyReady && c.Draining()):
			s.add(ClusterLayer, p, c, state.RoleCluster)
		case c.Serving && p.port.Protocol == state.UDP:
			s.add(ClusterLayer, p, c, state.RoleStillServing)
		}
	}
}

// addLocal does the same for each node, among its own endpoints.
func (s selection) addLocal(p *pool) {
	var draining []candidate
	for _, c := range p.candidates {
		switch {
		case c.Node == "":
		case c.Ready:
			s.add(LayerID{state.Own, c.Node}, p, c, state.RoleLocal)
		case c.Draining():
			draining = append(draining, c)
		}
	}
	if len(draining) == 0 {
		return
	}
	hasReady := map[string]bool{}
	for _, c := range p.candidates {
		hasReady[c.Node] = hasReady[c.Node] || c.Ready
	}
	for _, c := range draining {
		if !hasReady[c.Node] {
			s.add(LayerID{state.Own, c.Node}, p, c, state.RoleLocal)
		}
	}
}

// addHinted gives each zone or node that hints name the ready endpoints that
// name it. A zone or node that no hint names gets nothing here, and so uses a wider layer.
func (s selection) addHinted(p *pool, level state.Level, hints func(candidate) []string) {
	// A kind of hint counts only if every ready endpoint has it.
	if slices.ContainsFunc(p.candidates, func(c candidate) bool { return c.Ready && len(hints(c)) == 0 }) {
		return
	}
	for _, c := range p.candidates {
		for _, name := range hints(c) {
			if c.Ready && name != "" {
				s.add(LayerID{level, name}, p, c, state.RoleCluster)
			}
		}
	}
}

// Endpoints returns the copy that counts of each endpoint of one port in one
// family, whether or not it is selected.
func Endpoints(service *objects.Service, sorted []*objects.Slice, portName string, family state.Family) map[netip.AddrPort]*objects.Endpoint {
	endpoints := map[netip.AddrPort]*objects.Endpoint{}
	pools, _ := gather(service, sorted)
	for _, p := range pools {
		for _, c := range p.candidates {
			if p.port.Name == portName && p.family == family {
				endpoints[c.target()] = c.Endpoint
			}
		}
	}
	return endpoints
}
