package view

import (
	"fmt"
	"math"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Every node's kernel holds each endpoint once for each frontend that leads to it,
// so that is how a Service's endpoints are counted.
const (
	MaxEndpoints             = 1_000_000
	MaxEndpointsWithAffinity = 100_000

	unlimited = math.MaxInt
)

// endpointLimit returns the most endpoints that each of a Service's ports may use,
// and a problem if that leaves any out.
func endpointLimit(service *objects.Service, sorted []*objects.Slice) (perPort int, _ []objects.Problem) {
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
	switch {
	case total > limit:
		perPort = min(max(limit/frontends, 1), portLimit)
	case largest > portLimit:
		perPort = portLimit
	default:
		return unlimited, nil
	}
	return perPort, []objects.Problem{{Reason: objects.LimitExceeded, Note: fmt.Sprintf("%s Each port uses only %d.", note, perPort)}}
}
