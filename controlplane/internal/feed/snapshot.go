package feed

import (
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Snapshot is one node's view at one revision. It is immutable.
type Snapshot struct {
	Digests state.Digests
	head    *revision
	shared  [state.Own]*buckets
	own     *bucket
}

// Holdings is what is known of the view that an agent has.
type Holdings struct {
	// Digests is nil if they are not known.
	Digests *state.Digests
	// Sums has the bucket sums of the layers that ToCompare named.
	Sums [len(state.Levels)][]uint64
}

// ToCompare returns the layers of which the agent may have a useful part. Their
// bucket sums cost a round trip, and save sending the buckets that match.
func (s *Snapshot) ToCompare(held *state.Digests) (levels []state.Level) {
	for level := range state.Own {
		want := s.Digests[level]
		if want != (state.Digest{}) && (held == nil || (held[level] != want && held[level] != state.Digest{})) {
			levels = append(levels, level)
		}
	}
	return levels
}

// Update returns what turns the agent's view into the snapshot's.
func (s *Snapshot) Update(held Holdings) Update {
	var fragments []fragment
	for _, level := range state.Levels {
		if held.Digests == nil || held.Digests[level] != s.Digests[level] {
			fragments = append(fragments, s.replace(level, held.Sums[level])...)
		}
		fragments = append(fragments, encodePatch(&pb.Patch{Layer: level.Proto(), Digest: s.Digests[level].Bytes()}))
	}
	return Update{pack(append(fragments, s.head.commit)), s.head.number, s.head.versions}
}

// replace returns the buckets whose sums differ; without sums it returns the whole layer.
func (s *Snapshot) replace(level state.Level, sums []uint64) []fragment {
	drop := &pb.Patch{Layer: level.Proto(), Clear: level == state.Own || len(sums) != state.BucketCount}
	if level == state.Own {
		return append([]fragment{encodePatch(drop)}, s.own.fragments()...)
	}
	fragments := make([]fragment, 1, 1+state.BucketCount)
	for i, b := range s.shared[level] {
		if !drop.Clear {
			if sums[i] == b.shortDigest() {
				continue
			}
			drop.ClearBuckets = append(drop.ClearBuckets, uint32(i))
		}
		fragments = append(fragments, b.fragments()...)
	}
	fragments[0] = encodePatch(drop)
	return fragments
}
