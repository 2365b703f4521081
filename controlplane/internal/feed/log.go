package feed

import (
	"sync/atomic"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
)

// overhead is about what a revision, and each part of one, takes in memory besides its bytes.
const overhead = 256

// revision is one batch of changes. It is immutable once published.
type revision struct {
	number    uint64
	published time.Time
	versions  state.Versions
	parts     map[view.LayerID][]fragment // only for layers that had readers
	rezoned   map[string]string           // nodes that changed zone
	commit    fragment
	size      int // at least overhead
}

// log is the newest revisions. Reading takes no lock: on a busy processor, thousands
// of streams would pile up behind the writer, and the writer then behind them.
type log struct {
	ring         []atomic.Pointer[revision] // by number
	head         atomic.Pointer[revision]
	oldestNumber atomic.Uint64

	bytes, maxBytes int // guarded by the feed's lock
}

func newLog(maxBytes int) *log {
	l := &log{ring: make([]atomic.Pointer[revision], maxBytes/overhead+2), maxBytes: maxBytes}
	l.head.Store(&revision{})
	l.oldestNumber.Store(1)
	return l
}

func (l *log) slot(number uint64) *atomic.Pointer[revision] {
	return &l.ring[number%uint64(len(l.ring))]
}

// append adds the revision that follows the head, and drops those that no longer fit.
func (l *log) append(r *revision) {
	l.slot(r.number).Store(r)
	l.head.Store(r)
	for l.bytes += r.size; l.bytes > l.maxBytes && l.oldestNumber.Load() < r.number; {
		l.bytes -= l.slot(l.oldestNumber.Add(1) - 1).Swap(nil).size
	}
}

// after returns the revision that follows a number, or nil if there is none yet.
// If that one has been dropped, it returns the oldest that is left.
func (l *log) after(number uint64) *revision {
	for number < l.head.Load().number {
		wanted := max(number+1, l.oldestNumber.Load())
		if r := l.slot(wanted).Load(); r != nil && r.number == wanted {
			return r
		}
	}
	return nil
}
