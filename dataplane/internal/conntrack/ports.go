package conntrack

import (
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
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

func endpointLists(port *state.Port) (lists [3][]netip.AddrPort) {
	if port == nil {
		return lists
	}
	return [...][]netip.AddrPort{port.Cluster, port.Local, port.StillServing}
}

// serves reports whether a flow may stay with an endpoint. Policies play no
// part, so a UDP flow survives whatever a TCP connection would.
func serves(port *state.Port, endpoint netip.AddrPort) bool {
	lists := endpointLists(port)
	return slices.ContainsFunc(lists[:], func(list []netip.AddrPort) bool { return state.Contains(list, endpoint) })
}

// removedEndpoints returns the endpoints that a port no longer serves, sorted.
func removedEndpoints(before, after *state.Port) (removed []netip.AddrPort) {
	kept := endpointLists(after)
	for i, list := range endpointLists(before) {
		// Walking both lists in step spares a large Service a search for each endpoint.
		rest := kept[i]
		for _, endpoint := range list {
			for len(rest) > 0 && rest[0] != endpoint && rest[0].Compare(endpoint) < 0 {
				rest = rest[1:]
			}
			if len(rest) > 0 && rest[0] == endpoint {
				rest = rest[1:]
			} else if !serves(after, endpoint) {
				removed = append(removed, endpoint)
			}
		}
	}
	slices.SortFunc(removed, netip.AddrPort.Compare)
	return slices.Compact(removed)
}

// opens reports whether a change makes a frontend, or gives it a first endpoint.
// Flows that began before that were not translated, and never will be.
func opens(before, after *state.Port) bool {
	return after != nil && (before == nil ||
		(len(before.Cluster) == 0 && len(after.Cluster) > 0) || (len(before.Local) == 0 && len(after.Local) > 0))
}
