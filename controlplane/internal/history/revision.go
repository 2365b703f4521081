package history

import (
	"cmp"
	"math"
	"slices"
	"sort"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// The buckets reach from half a millisecond to 17 minutes, as pb.ArrivalCount says.
const (
	bucketCount      = 64
	firstBucket      = 500 * time.Microsecond
	bucketsPerOctave = 3
	namedNodes       = 3
)

var bucketEdges = func() (edges [bucketCount]time.Duration) {
	for i := range edges {
		edges[i] = time.Duration(float64(firstBucket) * math.Exp2(float64(i)/bucketsPerOctave))
	}
	return edges
}()

func bucketOf(took time.Duration) int {
	i, _ := slices.BinarySearch(bucketEdges[:bucketCount-1], took)
	return i
}

// revision is how long one of the feed's revisions took to reach this replica's nodes.
type revision struct {
	number    uint64
	published time.Time
	versions  state.Versions
	// everyone says that it changes the cluster layer.
	everyone bool

	// The History's lock guards these. users counts the entries that point to it.
	users   int
	buckets [bucketCount]uint16
	slowest [namedNodes]nodeArrival
}

type nodeArrival struct {
	node string
	took time.Duration
}

func (r *revision) arrive(node string, at time.Time) {
	took := max(at.Sub(r.published), 1)
	if count := &r.buckets[bucketOf(took)]; *count < math.MaxUint16 {
		*count++
	}
	for i, a := 0, (nodeArrival{node, took}); i < namedNodes && took > r.slowest[namedNodes-1].took; i++ {
		if a.took > r.slowest[i].took {
			r.slowest[i], a = a, r.slowest[i]
		}
	}
}

// revisions has those that entries point to, by number.
type revisions struct {
	all    []*revision
	unused int
}

// release takes nil too.
func (rs *revisions) release(r *revision) {
	if r == nil {
		return
	}
	if r.users--; r.users == 0 {
		rs.unused++
	}
	if rs.unused > len(rs.all)/8 {
		rs.all, rs.unused = slices.DeleteFunc(rs.all, func(r *revision) bool { return r.users == 0 }), 0
	}
}

func (rs *revisions) after(number uint64) []*revision {
	i, _ := slices.BinarySearchFunc(rs.all, number+1, func(r *revision, n uint64) int { return cmp.Compare(r.number, n) })
	return rs.all[i:]
}

// lastWithin returns the number before that of the first revision which an agent with some versions lacks.
func (rs *revisions) lastWithin(held state.Versions, head uint64) uint64 {
	has := func(r *revision) bool {
		return r.versions.Slices <= held.Slices && r.versions.Services <= held.Services
	}
	// The two watches keep no order between them, so this is the place where the agent's knowledge ends, or one close to it.
	if i := sort.Search(len(rs.all), func(i int) bool { return !has(rs.all[i]) }); i < len(rs.all) {
		return min(rs.all[i].number-1, head)
	}
	return head
}

// lastBefore returns the number before that of the first revision which was published after some time.
func (rs *revisions) lastBefore(at time.Time, head uint64) uint64 {
	if i := sort.Search(len(rs.all), func(i int) bool { return rs.all[i].published.After(at) }); i < len(rs.all) {
		return min(rs.all[i].number-1, head)
	}
	return head
}
