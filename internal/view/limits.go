package view

import (
	"fmt"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Every node's kernel holds each endpoint for each frontend that leads to it,
// so that is how a Service's endpoints are counted.
const (
	MaxEndpoints             = 1_000_000
	MaxEndpointsWithAffinity = 100_000
)

// withinLimits returns a Service's slices, less the endpoints that are beyond the limits, and a problem if there are any.
func withinLimits(service *objects.Service, sorted []*objects.Slice) ([]*objects.Slice, []objects.Problem) {
	endpoints := map[poolKey]int{}
	for _, slice := range sorted {
		for _, port := range slice.Ports {
			endpoints[poolKey{port.Name, port.Protocol, slice.Family}] += len(slice.Endpoints)
		}
	}
	var frontends, total, largest int
	for _, addresses := range service.Spec.Families {
		for _, port := range service.Spec.Ports {
			count := endpoints[poolKey{port.Name, port.Protocol, state.FamilyOf(addresses.ClusterIP)}]
			for range addresses.Frontends(port) {
				frontends, total, largest = frontends+1, total+count, max(largest, count)
			}
		}
	}
	limit, portLimit := MaxEndpoints, MaxEndpoints
	note := fmt.Sprintf("It has more than %d endpoints, counted once for each frontend.", limit)
	if service.Spec.Affinity > 0 {
		limit, portLimit = MaxEndpointsWithAffinity, state.MaxAffinityEndpoints
		note = fmt.Sprintf("It has session affinity, and more than %d endpoints on one port or more than %d counted once for each frontend.", portLimit, limit)
	}
	var perPort int
	switch {
	case total > limit:
		perPort = min(max(limit/frontends, 1), portLimit)
	case largest > portLimit:
		perPort = portLimit
	default:
		return sorted, nil
	}
	return trim(sorted, perPort), []objects.Problem{{Reason: objects.LimitExceeded, Note: fmt.Sprintf("%s Each port uses only %d.", note, perPort)}}
}

// trim gives each pool at most limit endpoints, ready ones first. A slice that it keeps
// whole is not copied, so that an index can pass over it.
func trim(sorted []*objects.Slice, limit int) (trimmed []*objects.Slice) {
	used, parts := map[poolKey]int{}, make([]objects.Slice, len(sorted))
	for _, ready := range [...]bool{true, false} {
		for i, slice := range sorted {
			part := &parts[i]
			room := func(port objects.SlicePort) int { return limit - used[poolKey{port.Name, port.Protocol, slice.Family}] }
			if len(part.Endpoints) == 0 {
				// A port that is full must not keep the slice from its other ports.
				*part = *slice
				part.Ports, part.Endpoints = slices.DeleteFunc(slices.Clone(slice.Ports), func(p objects.SlicePort) bool { return room(p) <= 0 }), nil
			}
			if len(part.Ports) == 0 {
				continue
			}
			before := len(part.Endpoints)
			most := before + room(slices.MinFunc(part.Ports, func(a, b objects.SlicePort) int { return room(a) - room(b) }))
			for _, endpoint := range slice.Endpoints {
				if endpoint.Ready == ready && len(part.Endpoints) < most {
					part.Endpoints = append(part.Endpoints, endpoint)
				}
			}
			for _, port := range part.Ports {
				used[poolKey{port.Name, port.Protocol, slice.Family}] += len(part.Endpoints) - before
			}
		}
	}
	for i, part := range parts {
		if len(part.Endpoints) == len(sorted[i].Endpoints) && len(part.Ports) == len(sorted[i].Ports) {
			trimmed = append(trimmed, sorted[i])
		} else if len(part.Endpoints) > 0 {
			trimmed = append(trimmed, &part)
		}
	}
	return trimmed
}
