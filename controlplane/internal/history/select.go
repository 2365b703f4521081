package history

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// These limits keep an answer far below gRPC's.
const (
	defaultLimit   = 100
	maxLimit       = 1000
	maxAnswerBytes = 2 << 20
	shownEndpoints = 20
	shownNodes     = 5
)

// Select returns this replica's own entries, without their arrivals.
func (h *History) Select(filter *pb.HistoryRequest) *pb.HistoryResponse {
	now, node := time.Now(), filter.GetNode()
	response := &pb.HistoryResponse{Now: timestamppb.New(now)}
	candidates, late := h.candidates(filter, response)
	slices.SortStableFunc(candidates, func(a, b *entry) int { return a.at.Compare(b.at) })
	for _, e := range slices.Backward(candidates) {
		if len(response.Entries) > limit(filter) || (filter.GetSince() != nil && now.Sub(e.at) > filter.GetSince().AsDuration()) {
			break
		}
		// Most entries need not be decoded to see that they do not name the node.
		if !late[e] && !strings.Contains(string(e.encoded), node) {
			continue
		}
		if decoded := e.decode(); abridge(decoded, node) || late[e] || node == "" {
			response.Entries = append(response.Entries, decoded)
		}
	}
	slices.Reverse(response.Entries)
	truncate(response, filter)
	return response
}

func limit(filter *pb.HistoryRequest) int {
	return int(min(cmp.Or(filter.GetLimit(), defaultLimit), maxLimit))
}

// truncate keeps the newest entries that fit.
func truncate(response *pb.HistoryResponse, filter *pb.HistoryRequest) {
	size := 0
	for i, e := range slices.Backward(response.Entries) {
		if size += proto.Size(e); size > maxAnswerBytes || len(response.Entries)-i > limit(filter) {
			response.Entries, response.Truncated = response.Entries[i+1:], true
			return
		}
	}
}

// candidates also returns the changes that the filter's node was slow to get or lacks, and says how far back they all reach.
func (h *History) candidates(filter *pb.HistoryRequest, response *pb.HistoryResponse) (all []*entry, late map[*entry]bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	all, horizon := h.entriesOf(filter.GetService())
	response.ReachesBackTo, late = timestamppb.New(horizon), map[*entry]bool{}
	if filter.GetService() == "" {
		for name, s := range h.subjects {
			if s.horizon.After(horizon) {
				response.Busy = append(response.Busy, name)
			}
		}
		slices.Sort(response.Busy)
		response.Busy = response.Busy[:min(len(response.Busy), shownNodes)]
	}
	if node := filter.GetNode(); node != "" {
		for _, e := range all {
			if r := e.revision; r != nil && (h.followers[node].lacks(r) || slices.ContainsFunc(r.slowest[:], func(a nodeArrival) bool { return a.node == node })) {
				late[e] = true
			}
		}
	}
	return all, late
}

// entriesOf returns one subject's, or all for "". It needs the lock.
func (h *History) entriesOf(name string) (all []*entry, horizon time.Time) {
	if s := h.subjects[name]; s != nil {
		for _, element := range s.entries {
			all = append(all, element.Value.(*entry))
		}
		return all, later(h.horizon, s.horizon)
	}
	for element := h.entries.Front(); element != nil && name == ""; element = element.Next() {
		all = append(all, element.Value.(*entry))
	}
	return all, h.horizon
}

// abridge cuts an entry's lists down to what is shown, with a node's part first. It reports whether the node has any.
func abridge(e *pb.HistoryEntry, node string) (named bool) {
	if c := e.GetChange(); c != nil {
		c.Endpoints, named = firstFew(c.Endpoints, shownEndpoints, func(e *pb.EndpointChange) bool { return e.GetNode() == node })
	} else if c := e.GetStateChange(); c != nil {
		c.Nodes, named = firstFew(c.Nodes, shownNodes, func(name string) bool { return name == node })
	}
	return named || slices.Contains([]string{e.GetNodeEvent().GetNode(), e.GetHoldBegan().GetSubject(), e.GetHoldEnded().GetSubject()}, node)
}

func firstFew[T any](all []T, most int, wanted func(T) bool) (few []T, found bool) {
	rest := slices.DeleteFunc(slices.Clone(all), wanted)
	few = append(slices.DeleteFunc(all, func(item T) bool { return !wanted(item) }), rest...)
	return few[:min(len(few), most)], len(rest) < len(few)
}
