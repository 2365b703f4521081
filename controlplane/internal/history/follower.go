package history

import (
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// deliveryTime is how long before an agent got a change it is taken to have been published.
const deliveryTime = 250 * time.Millisecond

// Cursor is a stream's place in the feed.
type Cursor interface {
	// Through returns the newest revision that has nothing for the node beyond the one given.
	Through(revision uint64) uint64
}

// Follower records what one stream's agent reports. A nil one records nothing.
type Follower struct {
	history *History
	node    string

	// The History's lock guards these. The cursor is nil once the agent has left.
	cursor  Cursor
	through uint64
}

// Follow begins at the revision head. current says that the agent has that very view. It returns nil for a shadow.
func (h *History) Follow(hello *pb.Hello, cursor Cursor, head uint64, current bool) *Follower {
	if hello.GetShadow() {
		return nil
	}
	f := &Follower{history: h, node: hello.GetNode(), cursor: cursor, through: head}
	h.mu.Lock()
	defer h.mu.Unlock()
	// An agent that has been away gets late what it has missed. A new one has missed nothing.
	switch held, earlier := state.VersionsFromProto(hello.GetVersions()), h.followers[f.node]; {
	case current:
	case held != state.Versions{}:
		f.through = h.revisions.lastWithin(held, head)
	case earlier != nil:
		f.through = earlier.through
	}
	h.followers[f.node] = f
	return f
}

// Started says that the agent has been served for the first time.
func (f *Follower) Started(hello *pb.Hello) {
	f.history.recordNodeEvent(f.node, pb.NodeEvent_KIND_AGENT_STARTED, hello.GetVersion()+" in "+hello.GetMode()+" mode")
}

// Report takes in one that has just come.
func (f *Follower) Report(report *pb.Report) {
	if f == nil {
		return
	}
	h, now := f.history, time.Now()
	for _, repair := range report.GetRepairs() {
		h.recordNodeEvent(f.node, pb.NodeEvent_KIND_REPAIRED, repair)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.followers[f.node] != f {
		return
	}
	// A hello describes the view that the agent has, which a failing one has yet to write.
	if report.GetError() != "" && report.GetAppliedRevision() == 0 && report.GetUnappliedAge() != nil {
		f.through = h.revisions.lastBefore(now.Add(-report.GetUnappliedAge().AsDuration()-deliveryTime), f.through)
	}
	for _, write := range report.GetWrites() {
		f.reach(write.GetRevision(), now.Add(-time.Duration(write.GetAgeMicros())*time.Microsecond))
	}
	// An agent of the first release lists no writes.
	f.reach(report.GetAppliedRevision(), now.Add(-report.GetLastSyncAge().AsDuration()))
}

func (f *Follower) reach(number uint64, at time.Time) {
	if number <= f.through {
		return
	}
	for _, r := range f.history.revisions.after(f.through) {
		if r.number > number {
			break
		} else if f.concerns(r) {
			r.arrive(f.node, at)
		}
	}
	f.through = number
}

func (f *Follower) concerns(r *revision) bool {
	return r.everyone || (f.cursor != nil && f.cursor.Through(r.number-1) < r.number)
}

func (f *Follower) lacks(r *revision) bool { return f != nil && f.through < r.number && f.concerns(r) }

// Leave says that the stream has ended. The node lacks every later change, until it is back or elsewhere.
func (f *Follower) Leave() {
	if f != nil {
		f.history.mu.Lock()
		defer f.history.mu.Unlock()
		f.cursor = nil
	}
}
