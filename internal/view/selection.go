package view

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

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

// census counts a pool's ready endpoints. It is all that the choice of one endpoint
// needs to know of the others, apart from those on the same node.
type census struct{ ready, withoutZoneHints, withoutNodeHints int }

func (p *pool) census() (c census) {
	for _, e := range p.candidates {
		if !e.Ready {
			continue
		}
		c.ready++
		if len(e.ForZones) == 0 {
			c.withoutZoneHints++
		}
		if len(e.ForNodes) == 0 {
			c.withoutNodeHints++
		}
	}
	return c
}

// policy is what a census decides. A kind of hint counts only if every ready endpoint has it.
type policy struct{ anyReady, zoneHints, nodeHints bool }

func (c census) policy() policy {
	return policy{c.ready > 0, c.withoutZoneHints == 0, c.withoutNodeHints == 0}
}

// selection is a Service's endpoint records, by layer.
type selection map[LayerID][]state.Record

// selectEndpoints takes a census for each pool. A pool may be only a part of what was counted.
func selectEndpoints(pools []*pool, censuses []census) selection {
	selected := selection{}
	for i, p := range pools {
		policy := censuses[i].policy()
		selected.addCluster(p, policy.anyReady)
		selected.addLocal(p)
		if policy.zoneHints {
			selected.addHinted(p, state.Zone, zoneHints)
		}
		if policy.nodeHints {
			selected.addHinted(p, state.Own, nodeHints)
		}
	}
	return selected
}

// poolKey is what joins a slice's port to a Service's.
type poolKey struct {
	name     string
	protocol state.Protocol
	family   state.Family
}

// gather sorts the endpoints of slices into pools, with one copy of each.
func gather(service *objects.Service, sorted []*objects.Slice) (pools []*pool) {
	byKey := map[poolKey]*pool{}
	for _, addresses := range service.Spec.Families {
		for _, port := range service.Spec.Ports {
			p := &pool{port: port, family: state.FamilyOf(addresses.ClusterIP)}
			pools, byKey[poolKey{port.Name, port.Protocol, p.family}] = append(pools, p), p
		}
	}
	for _, slice := range sorted {
		for _, port := range slice.Ports {
			p := byKey[poolKey{port.Name, port.Protocol, slice.Family}]
			for i := 0; p != nil && i < len(slice.Endpoints); i++ {
				p.candidates = append(p.candidates, candidate{&slice.Endpoints[i], port.Port, int32(len(p.candidates))})
			}
		}
	}
	for _, p := range pools {
		slices.SortFunc(p.candidates, compareCandidates)
		p.candidates = slices.CompactFunc(p.candidates, func(a, b candidate) bool { return a.target() == b.target() })
	}
	return pools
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
	s[layer] = append(s[layer], c.record(p.port.Name, role))
}

func (c candidate) record(portName string, role state.Role) state.Record {
	takesTraffic := role == state.RoleCluster || role == state.RoleLocal
	return state.Endpoint{PortName: portName, Role: role, Target: c.target(), Draining: !c.Ready && takesTraffic, Unplaced: c.Node == ""}.Encode()
}

// addCluster selects the ready endpoints, or failing that the draining ones.
func (s selection) addCluster(p *pool, anyReady bool) {
	for _, c := range p.candidates {
		switch {
		case c.Ready || (!anyReady && c.Draining()):
			s.add(ClusterLayer, p, c, state.RoleCluster)
		case c.Serving && p.port.Protocol == state.UDP:
			s.add(ClusterLayer, p, c, state.RoleStillServing)
		}
	}
}

// addLocal does the same for each node, among its own endpoints. It names the rest as idle.
func (s selection) addLocal(p *pool) {
	var draining []candidate
	for _, c := range p.candidates {
		switch {
		case c.Node == "":
		case c.Ready:
			s.add(LayerID{state.Own, c.Node}, p, c, state.RoleLocal)
		case c.Draining():
			draining = append(draining, c)
		default:
			s.add(LayerID{state.Own, c.Node}, p, c, state.RoleIdle)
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
		role := state.RoleLocal
		if hasReady[c.Node] {
			role = state.RoleIdle
		}
		s.add(LayerID{state.Own, c.Node}, p, c, role)
	}
}

// addHinted gives each zone or node that hints name the ready endpoints that
// name it. A zone or node that no hint names gets nothing here, and so uses a wider layer.
func (s selection) addHinted(p *pool, level state.Level, hints func(candidate) []string) {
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
	sorted, _ = withinLimits(service, sorted)
	onePort := *service
	onePort.Spec.Ports = slices.DeleteFunc(slices.Clone(service.Spec.Ports), func(p state.PortSpec) bool { return p.Name != portName })
	for _, p := range gather(&onePort, sorted) {
		for _, c := range p.candidates {
			if p.family == family {
				endpoints[c.target()] = c.Endpoint
			}
		}
	}
	return endpoints
}
