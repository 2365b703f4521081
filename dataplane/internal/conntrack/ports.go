package conntrack

import (
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// In this file a nil port is one that does not exist.

func eachFrontend(service *state.Service, f func(state.Socket, *state.Port)) {
	if service == nil {
		return
	}
	for i := range service.Ports {
		port := &service.Ports[i]
		for _, frontend := range port.Frontends {
			f(frontend.Socket, port)
		}
	}
}

// mayAdmitMore reports whether a Service that had source ranges has other ones now, or none.
func mayAdmitMore(change backend.Change) bool {
	old, next := change.Old, change.New
	return old != nil && old.Restricted && (!next.Restricted || !slices.Equal(old.SourceRanges, next.SourceRanges))
}

func endpointSets(port *state.Port) (sets [3]state.Endpoints) {
	if port == nil {
		return sets
	}
	return [...]state.Endpoints{port.Cluster, port.Local, port.Serving}
}

// serves reports whether a flow may stay with an endpoint. Policies play no
// part, so a UDP flow survives whatever a TCP connection would.
func serves(port *state.Port, endpoint netip.AddrPort) bool {
	sets := endpointSets(port)
	return slices.ContainsFunc(sets[:], func(set state.Endpoints) bool { return set.Has(endpoint) })
}

// removedEndpoints returns the endpoints that a port no longer serves.
func removedEndpoints(before, after *state.Port) state.Endpoints {
	if before == nil {
		return state.Endpoints{}
	}
	var removed []netip.AddrPort
	kept := endpointSets(after)
	for i, set := range endpointSets(before) {
		for endpoint := range set.Without(kept[i]) {
			if !serves(after, endpoint) {
				removed = append(removed, endpoint)
			}
		}
	}
	return sorted.Of(removed...)
}

// opens reports whether a change makes a frontend, or gives it a first endpoint.
// Flows that began before that were not translated, and never will be.
func opens(before, after *state.Port) bool {
	return after != nil && (before == nil ||
		(before.Cluster.Empty() && !after.Cluster.Empty()) || (before.Local.Empty() && !after.Local.Empty()))
}
