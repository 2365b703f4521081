// Package history remembers what has changed, and how long each change took to reach
// the nodes. It has no connection: a replica records what it publishes and what its own
// agents report, and merges that with the other replicas' records when someone asks.
//
// Entries are kept encoded, in one list of bounded size. The times of arrival are a
// histogram of fixed size for each revision, so the fleet's size costs no memory.
package history

import (
	"container/list"
	"math/rand/v2"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// DefaultBytes bounds the history.
	DefaultBytes = 32 << 20
	// subjectShare keeps one Service or node to this part of it.
	subjectShare = 32
	// overhead is about what an entry takes besides its bytes, with a revision and a subject to itself.
	overhead = 640
)

// History is safe for concurrent use.
type History struct {
	maxBytes int

	mu       sync.Mutex
	entries  list.List // of *entry, the oldest first
	bytes    int
	subjects map[string]*subject
	// horizon is when the record began, or the time of the last entry that made room for all.
	horizon   time.Time
	revisions revisions
	followers map[string]*Follower // the newest of each node

	// states has each node's state. Only the caller of Look uses it.
	states map[string]*nodeState
}

// subject is a Service, a node, or the fleet.
type subject struct {
	name    string
	entries []*list.Element // the oldest first
	bytes   int
	// horizon is the time of its last entry that was dropped for its share, or zero.
	horizon time.Time
}

// fleetSubject is no Service's name, and no node's.
const fleetSubject = "the fleet"

// entry does not change once it has been added.
type entry struct {
	id      uint64
	at      time.Time
	subject *subject
	encoded state.Record // a pb.HistoryEntry without its ID and time
	// These are zero unless it is a change. The revision is nil if no node's view changed.
	digest   uint64
	revision *revision
}

func (e *entry) size() int { return len(e.encoded) + overhead }

func (e *entry) decode() *pb.HistoryEntry {
	decoded := &pb.HistoryEntry{}
	_ = proto.Unmarshal([]byte(e.encoded), decoded) // add has encoded it
	decoded.Id, decoded.Time = e.id, timestamppb.New(e.at)
	if change := decoded.GetChange(); change != nil {
		change.Digest = e.digest
	}
	return decoded
}

// New returns an empty history of about maxBytes at most.
func New(maxBytes int) *History {
	return &History{
		maxBytes: maxBytes, horizon: time.Now(), subjects: map[string]*subject{}, followers: map[string]*Follower{}, states: map[string]*nodeState{},
	}
}

func newEntry(at time.Time, content *pb.HistoryEntry) *entry {
	return &entry{id: rand.Uint64(), at: at, encoded: state.Record(state.Marshal(content))}
}

// record adds an entry that is no change.
func (h *History) record(about string, at time.Time, content *pb.HistoryEntry) {
	e := newEntry(at, content)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.add(about, e)
}

// add needs the lock.
func (h *History) add(about string, e *entry) {
	s := h.subjects[about]
	if s == nil {
		s = &subject{name: about}
		h.subjects[about] = s
	}
	e.subject, s.entries = s, append(s.entries, h.entries.PushBack(e))
	s.bytes, h.bytes = s.bytes+e.size(), h.bytes+e.size()
	for s.bytes > h.maxBytes/subjectShare && len(s.entries) > 1 {
		s.horizon = h.dropOldest(s)
	}
	for h.bytes > h.maxBytes {
		h.horizon = later(h.horizon, h.dropOldest(h.entries.Front().Value.(*entry).subject))
	}
}

// dropOldest returns the time of the entry that it has dropped.
func (h *History) dropOldest(s *subject) time.Time {
	e := h.entries.Remove(s.entries[0]).(*entry)
	s.entries[0] = nil
	if s.entries = s.entries[1:]; len(s.entries) == 0 {
		delete(h.subjects, s.name)
	}
	s.bytes, h.bytes = s.bytes-e.size(), h.bytes-e.size()
	h.revisions.release(e.revision)
	return e.at
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// RecordHold notes that a hold has begun or ended.
func (h *History) RecordHold(hold *pb.Hold, ended bool) {
	content := &pb.HistoryEntry{Kind: &pb.HistoryEntry_HoldBegan{HoldBegan: hold}}
	if ended {
		content.Kind = &pb.HistoryEntry_HoldEnded{HoldEnded: hold}
	}
	h.record(hold.GetSubject(), time.Now(), content)
}

// RecordOutage notes that one has begun.
func (h *History) RecordOutage(outage *pb.Outage) {
	h.record(fleetSubject, time.Now(), &pb.HistoryEntry{Kind: &pb.HistoryEntry_Outage{Outage: outage}})
}

func (h *History) recordNodeEvent(node string, kind pb.NodeEvent_Kind, detail string) {
	h.record(node, time.Now(), &pb.HistoryEntry{Kind: &pb.HistoryEntry_NodeEvent{NodeEvent: &pb.NodeEvent{Node: node, Kind: kind, Detail: detail}}})
}
