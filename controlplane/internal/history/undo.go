package history

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Undo says how a Service stood at some time, given its slices as the view has them now.
func (h *History) Undo(name state.Name, now []*objects.Slice, at time.Time) *pb.LastConfirmed {
	h.mu.Lock()
	all, horizon := h.entriesOf(string(name))
	h.mu.Unlock()
	unknown := &pb.LastConfirmed{Time: timestamppb.New(at)}
	if horizon.After(at) {
		return unknown
	}
	then, endpoints := &pb.LastConfirmed{Time: unknown.GetTime(), Known: true}, map[string]*pb.EndpointChange{}
	for _, e := range endpointsOf(now) {
		endpoints[e.Addr.String()] = describeEndpoint(&e, &e)
	}
	for _, e := range slices.Backward(all) {
		if e.digest == 0 || e.at.Before(at) {
			continue
		}
		change := e.decode().GetChange()
		if int(change.GetEndpointCount()) > len(change.GetEndpoints()) || change.GetKind() == pb.ServiceChange_KIND_DELETED {
			return unknown
		}
		then.Changes, then.Fields = then.GetChanges()+1, append(change.GetFields(), then.GetFields()...)
		for _, undone := range change.GetEndpoints() {
			endpoints[undone.GetAddress()] = cmp.Or(endpoints[undone.GetAddress()], undone)
			endpoints[undone.GetAddress()].Before = undone.GetBefore()
		}
		if change.GetKind() == pb.ServiceChange_KIND_CREATED {
			for _, e := range endpoints {
				e.Before = pb.EndpointCondition_ENDPOINT_CONDITION_ABSENT
			}
		}
	}
	maps.DeleteFunc(endpoints, func(_ string, e *pb.EndpointChange) bool {
		return e.GetBefore() == e.GetAfter() && e.GetAfter() == pb.EndpointCondition_ENDPOINT_CONDITION_ABSENT
	})
	sorted := slices.SortedFunc(maps.Values(endpoints), func(a, b *pb.EndpointChange) int {
		return cmp.Or(cmp.Compare(a.GetBefore(), b.GetBefore()), cmp.Compare(a.GetAddress(), b.GetAddress()))
	})
	then.Endpoints, _ = firstFew(sorted, maxKeptEndpoints, func(e *pb.EndpointChange) bool { return e.GetBefore() != e.GetAfter() })
	then.EndpointsOmitted, then.Fields = uint32(len(endpoints)-len(then.GetEndpoints())), then.Fields[:min(len(then.Fields), shownEndpoints)]
	return then
}
