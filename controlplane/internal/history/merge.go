package history

import (
	"cmp"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// lateReplica is how much later than the first a replica must publish for that to count. Less may be the time that asking it took.
const lateReplica = time.Second

// Rebase puts another replica's answer, which has just come, on this one's clock.
func Rebase(response *pb.HistoryResponse, now time.Time) {
	shift := now.Sub(response.GetNow().AsTime())
	move := func(t *timestamppb.Timestamp) *timestamppb.Timestamp { return timestamppb.New(t.AsTime().Add(shift)) }
	response.Now, response.ReachesBackTo = move(response.GetNow()), move(response.GetReachesBackTo())
	for _, e := range response.GetEntries() {
		e.Time = move(e.GetTime())
	}
}

// Merge joins the replicas' selections, the most trusted first. All replicas see the same changes, states and
// holds, so a later one adds only what is older than the earlier ones reach, and what it alone has heard from its agents.
func Merge(filter *pb.HistoryRequest, parts []*pb.HistoryResponse) *pb.HistoryResponse {
	merged := parts[0]
	for _, part := range parts[1:] {
		horizon, known := merged.GetReachesBackTo().AsTime(), merged.GetEntries()
		for _, e := range part.GetEntries() {
			event := e.GetNodeEvent()
			switch {
			case e.GetChange() != nil && slices.ContainsFunc(known, func(other *pb.HistoryEntry) bool { return sameChange(e, other) }):
			case e.GetTime().AsTime().Before(horizon),
				event != nil && event.GetKind() != pb.NodeEvent_KIND_ZONE_CHANGED,
				e.GetChange() != nil && filter.GetNode() != "":
				merged.Entries = append(merged.Entries, e)
			}
		}
		if part.GetReachesBackTo().AsTime().Before(horizon) {
			merged.ReachesBackTo = part.GetReachesBackTo()
		}
		merged.Truncated = merged.GetTruncated() || part.GetTruncated()
	}
	slices.SortStableFunc(merged.Entries, func(a, b *pb.HistoryEntry) int { return a.GetTime().AsTime().Compare(b.GetTime().AsTime()) })
	truncate(merged, filter)
	return merged
}

func sameChange(a, b *pb.HistoryEntry) bool {
	return a.GetChange().GetDigest() == b.GetChange().GetDigest() && a.GetTime().AsTime().Sub(b.GetTime().AsTime()).Abs() <= sameBatchWindow
}

func changesOf(response *pb.HistoryResponse) []*pb.HistoryEntry {
	return slices.DeleteFunc(slices.Clone(response.GetEntries()), func(e *pb.HistoryEntry) bool { return e.GetChange() == nil })
}

// Keys returns the request for the arrivals of a response's changes.
func Keys(response *pb.HistoryResponse, node string) *pb.CountArrivalsRequest {
	request, now := &pb.CountArrivalsRequest{Node: node}, time.Now()
	for _, e := range changesOf(response) {
		request.Changes = append(request.Changes, &pb.ChangeKey{
			Service: e.GetChange().GetService(), Digest: e.GetChange().GetDigest(), Age: durationpb.New(now.Sub(e.GetTime().AsTime())),
		})
	}
	return request
}

// AddArrivals takes each replica's answer to Keys. The response must name those that gave none.
func AddArrivals(response *pb.HistoryResponse, node string, answers []*pb.CountArrivalsResponse) {
	for i, e := range changesOf(response) {
		var counts []*pb.ArrivalCount
		for _, answer := range answers {
			if i < len(answer.GetCounts()) && answer.GetCounts()[i].GetAge() != nil {
				counts = append(counts, answer.GetCounts()[i])
			}
		}
		a := arrival(counts, node)
		if len(counts) < len(answers) || len(response.GetUnaskedReplicas()) > 0 {
			a = cmp.Or(a, &pb.Arrival{})
			a.Partial = true
		}
		e.GetChange().Arrival = a
	}
}

// arrival returns nil if the change concerned no node.
func arrival(counts []*pb.ArrivalCount, node string) *pb.Arrival {
	var (
		a        pb.Arrival
		buckets  [bucketCount]uint32
		earliest time.Duration
		slowest  time.Duration
	)
	for _, count := range counts {
		earliest = max(earliest, count.GetAge().AsDuration())
	}
	for _, count := range counts {
		delay := earliest - count.GetAge().AsDuration()
		if delay < lateReplica {
			delay = 0
		}
		for i, n := range count.GetBuckets()[:min(len(count.GetBuckets()), bucketCount)] {
			buckets[bucketOf(bucketEdges[i]+delay)] += n
			a.Nodes += n
		}
		for _, named := range count.GetSlowest() {
			if named.GetTook() != nil {
				named.Took = durationpb.New(named.GetTook().AsDuration() + delay)
				slowest = max(slowest, named.GetTook().AsDuration())
			}
		}
		a.Nodes, a.Pending, a.Slowest = a.GetNodes()+count.GetPending(), a.GetPending()+count.GetPending(), append(a.Slowest, count.GetSlowest()...)
	}
	if a.GetNodes() == 0 {
		return nil
	}
	if a.GetPending() == 0 {
		a.All = durationpb.New(slowest)
	}
	for i, reached := 0, uint32(0); i < bucketCount && a.GetHalf() == nil; i++ {
		if reached += buckets[i]; 2*reached >= a.GetNodes() {
			a.Half = durationpb.New(min(bucketEdges[i], slowest))
		}
	}
	took := func(n *pb.NodeArrival) time.Duration { return cmp.Or(n.GetTook().AsDuration(), math.MaxInt64) }
	slices.SortStableFunc(a.Slowest, func(x, y *pb.NodeArrival) int { return cmp.Compare(took(y), took(x)) })
	// The node that was asked about takes the last place, if it would be cut off.
	if i := slices.IndexFunc(a.Slowest, func(n *pb.NodeArrival) bool { return n.GetNode() == node }); i >= namedNodes {
		a.Slowest[namedNodes-1] = a.Slowest[i]
	}
	a.Slowest = a.Slowest[:min(len(a.Slowest), namedNodes)]
	return &a
}
