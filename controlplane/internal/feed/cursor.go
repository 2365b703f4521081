package feed

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/wake"
)

// maxUpdateBytes bounds what a slow reader holds on to while it sends.
const maxUpdateBytes = 1 << 20

// Update is the messages that take an agent to a revision.
type Update struct {
	Messages []Message
	Revision uint64
	Versions state.Versions
}

// Cursor is one stream's place in the feed. One goroutine reads it, starting
// with Snapshot; OldestAfter and Through may be called from any.
type Cursor struct {
	feed   *Feed
	node   string
	opened time.Time
	// openedAt is the revision that was newest then.
	openedAt uint64
	woken    wake.Signal

	layers   atomic.Pointer[layerIDs]
	position atomic.Uint64 // the last revision looked at
	handed   atomic.Uint64 // the last revision that had something for the node
}

// Open returns a cursor over a node's view. It must be closed.
func (f *Feed) Open(node string) *Cursor {
	c := &Cursor{feed: f, node: node, opened: time.Now(), openedAt: f.log.head.Load().number, woken: wake.New()}
	c.layers.Store(&layerIDs{})
	return c
}

// Woken signals that Next may have something.
func (c *Cursor) Woken() <-chan struct{} { return c.woken }

// Snapshot returns the node's view at the newest revision, and moves the cursor there.
func (c *Cursor) Snapshot() *Snapshot {
	f := c.feed
	f.mu.Lock()
	defer f.mu.Unlock()
	c.unsubscribe()
	layers := f.layersOf(c.node)
	c.layers.Store(&layers)
	s := &Snapshot{head: f.log.head.Load()}
	for _, level := range state.Levels {
		id := layers[level]
		if f.readers[id] == nil {
			f.readers[id] = map[*Cursor]struct{}{}
		}
		f.readers[id][c] = struct{}{}
		if s.Digests[level] = f.layers[id].digest(); level == state.Own {
			s.own = f.layers[id].whole()
		} else {
			s.shared[level] = f.layers[id].freeze()
		}
	}
	c.handed.Store(s.head.number)
	c.position.Store(s.head.number)
	return s
}

// Next returns the revisions since the last call as one update, which has no
// messages if none concerns the node. It returns false if only a Snapshot can
// continue: the log has moved on, or the node is in another zone.
func (c *Cursor) Next() (_ Update, ok bool) {
	var (
		// Gathering them on the stack leaves one allocation, of the right size.
		fragments = make([]fragment, 0, 64)
		last      *revision
		size      int
		position  = c.position.Load()
	)
	for r := c.feed.log.after(position); r != nil; r = c.feed.log.after(position) {
		if _, moved := r.rezoned[c.node]; moved || r.number != position+1 {
			return Update{}, false
		}
		if size >= maxUpdateBytes {
			c.woken.Raise()
			break
		}
		for _, id := range c.layers.Load() {
			if part := r.parts[id]; part != nil {
				fragments, last, size = append(fragments, part...), r, size+Message(part).Len()
			}
		}
		position = r.number
	}
	var update Update
	if last != nil {
		c.handed.Store(last.number)
		update = Update{pack(slices.Concat(fragments, []fragment{last.commit})), last.number, last.versions}
	}
	c.position.Store(position)
	return update, true
}

// Position returns the last revision that Next or Snapshot has covered.
func (c *Cursor) Position() uint64 { return c.position.Load() }

// OldestAfter returns when the first revision was published that concerns the
// node and is newer than the one given, or false if there is none. Revision 0
// stands for nothing of this stream.
func (c *Cursor) OldestAfter(revision uint64) (_ time.Time, exists bool) {
	if revision == 0 {
		return c.opened, true
	}
	if _, next := c.skip(revision); next != nil {
		return next.published, true
	}
	return time.Time{}, false
}

// Through returns the newest revision that has nothing for the node beyond the one given.
// For revision 0 it returns the one before the stream's first.
func (c *Cursor) Through(revision uint64) uint64 {
	if revision == 0 {
		return max(c.openedAt, 1) - 1
	}
	through, _ := c.skip(revision)
	return through
}

// skip passes over the revisions that do not concern the node. It returns the last of those, and the next or nil.
func (c *Cursor) skip(number uint64) (uint64, *revision) {
	// The reader stores handed before position. Loading them in the other order
	// means that a race can make a node look behind, but never in sync.
	if position := c.position.Load(); number >= c.handed.Load() {
		number = position
	}
	for r := c.feed.log.after(number); r != nil; r = c.feed.log.after(number) {
		for _, id := range c.layers.Load() {
			if r.number != number+1 || r.parts[id] != nil {
				return number, r
			}
		}
		number = r.number
	}
	return number, nil
}

// Close stops the feed from encoding anything for this cursor.
func (c *Cursor) Close() {
	c.feed.mu.Lock()
	defer c.feed.mu.Unlock()
	c.unsubscribe()
}

func (c *Cursor) unsubscribe() {
	for _, id := range c.layers.Load() {
		if delete(c.feed.readers[id], c); len(c.feed.readers[id]) == 0 {
			delete(c.feed.readers, id)
		}
	}
}
