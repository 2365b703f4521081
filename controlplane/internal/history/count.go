package history

import (
	"cmp"
	"slices"
	"sort"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Replicas batch changes differently. So another's change is the nearest in time with the
// same digest within sameChangeWindow, or else the nearest of its Service within sameBatchWindow.
const (
	sameChangeWindow = time.Minute
	sameBatchWindow  = 2 * time.Second
)

// distance orders the candidates for a change. It is false for one that cannot be it.
func distance(sameDigest bool, apart time.Duration) (time.Duration, bool) {
	if apart = apart.Abs(); sameDigest {
		return apart, apart <= sameChangeWindow
	}
	return sameChangeWindow + apart, apart <= sameBatchWindow
}

// Count says how long some changes took to reach this replica's own nodes.
func (h *History) Count(request *pb.CountArrivalsRequest, fleet Fleet) *pb.CountArrivalsResponse {
	own, now, response := fleet.own(), time.Now(), &pb.CountArrivalsResponse{}
	h.mu.Lock()
	defer h.mu.Unlock()
	var followers []*Follower
	for node, f := range h.followers {
		if own[node] {
			followers = append(followers, f)
		}
	}
	slices.SortFunc(followers, func(a, b *Follower) int {
		return cmp.Or(cmp.Compare(a.through, b.through), cmp.Compare(a.node, b.node))
	})
	for _, key := range request.GetChanges() {
		count := &pb.ArrivalCount{}
		if e := h.find(key, now); e != nil && e.revision != nil {
			count = e.revision.count(followers, request.GetNode(), now)
		} else if e != nil {
			count.Age = durationpb.New(now.Sub(e.at))
		}
		response.Counts = append(response.Counts, count)
	}
	return response
}

// find returns a change, or nil. It needs the lock.
func (h *History) find(key *pb.ChangeKey, now time.Time) (found *entry) {
	var nearest time.Duration
	for _, element := range cmp.Or(h.subjects[key.GetService()], &subject{}).entries {
		e := element.Value.(*entry)
		d, possible := distance(e.digest == key.GetDigest(), now.Sub(e.at)-key.GetAge().AsDuration())
		if possible && e.digest != 0 && (nearest == 0 || d < nearest) {
			found, nearest = e, d+1
		}
	}
	return found
}

// count takes the followers sorted by how far they have come. It names one node first, if that is pending.
func (r *revision) count(followers []*Follower, first string, now time.Time) *pb.ArrivalCount {
	count := &pb.ArrivalCount{Age: durationpb.New(now.Sub(r.published))}
	for _, n := range r.buckets {
		count.Buckets = append(count.Buckets, uint32(n))
	}
	pending := followers[:sort.Search(len(followers), func(i int) bool { return followers[i].through >= r.number })]
	if !r.everyone {
		pending = slices.DeleteFunc(slices.Clone(pending), func(f *Follower) bool { return !f.concerns(r) })
	}
	count.Pending = uint32(len(pending))
	named := pending[:min(len(pending), namedNodes)]
	if first != "" && len(pending) > 0 {
		if f := pending[0].history.followers[first]; f.lacks(r) && !slices.Contains(named, f) {
			named = append([]*Follower{f}, named...)
		}
	}
	for _, f := range named {
		count.Slowest = append(count.Slowest, &pb.NodeArrival{Node: f.node})
	}
	for _, a := range r.slowest {
		if a.node != "" {
			count.Slowest = append(count.Slowest, &pb.NodeArrival{Node: a.node, Took: durationpb.New(a.took)})
		}
	}
	return count
}
