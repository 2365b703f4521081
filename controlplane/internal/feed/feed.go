// Package feed turns changes of the view into bytes that are encoded once and
// shared by every stream. It knows nothing of connections, and never waits for a reader.
//
// One writer publishes revisions. A revision is immutable, and holds the encoded
// changes of each layer that has readers. The newest revisions are kept in a log of
// bounded size. Each stream has a Cursor, which reads the log without a lock and joins
// the bytes of its node's three layers into one update. A cursor that is new, has
// fallen off the log, or whose node has changed zone takes a Snapshot instead. A
// snapshot sends only the buckets of Services that differ from the agent's.
package feed

import (
	"sync"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// DefaultLogBytes bounds the revisions kept for slow readers. One that falls
// further behind is better served by a comparison of digests anyway.
const DefaultLogBytes = 16 << 20

// Feed holds every layer as of the newest revision, and the revisions before it.
type Feed struct {
	log *log

	mu      sync.RWMutex
	layers  map[view.LayerID]*layer // none is empty
	zones   map[string]string       // of each node that has one
	readers map[view.LayerID]map[*Cursor]struct{}
}

// New returns a feed that keeps about maxLogBytes of revisions.
func New(maxLogBytes int) *Feed {
	return &Feed{
		log:     newLog(maxLogBytes),
		layers:  map[view.LayerID]*layer{},
		zones:   map[string]string{},
		readers: map[view.LayerID]map[*Cursor]struct{}{},
	}
}

// Publish makes one revision of an outcome, and wakes the cursors that it
// concerns. It does nothing if nothing changed, unless it is the first.
// triggers has, by Service, the times of the events behind the changes.
func (f *Feed) Publish(outcome view.Outcome, versions state.Versions, triggers map[state.Name][]time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	changes, changed := f.apply(outcome.Edits, triggers)
	previous := f.log.head.Load().number
	if !changed && previous > 0 {
		return
	}
	r := &revision{number: previous + 1, published: time.Now(), versions: versions, rezoned: outcome.Zones}
	r.commit = encode(&pb.WatchResponse{Commit: &pb.Commit{Revision: r.number, Versions: versions.Proto()}})
	r.parts = make(map[view.LayerID][]fragment, len(changes))
	r.size = overhead * (1 + len(changes) + len(r.rezoned))
	for id, list := range changes {
		r.parts[id] = encodeChanges(id.Level, list, f.layers[id].digest())
		r.size += Message(r.parts[id]).Len()
	}
	for node, zone := range outcome.Zones {
		if f.zones[node] = zone; zone == "" {
			delete(f.zones, node)
		}
	}
	f.log.append(r)
	for id := range changes {
		for cursor := range f.readers[id] {
			cursor.woken.Raise()
		}
	}
}

// apply edits the layers, and returns the changes to those that have readers.
func (f *Feed) apply(edits []view.Edit, triggers map[state.Name][]time.Time) (_ map[view.LayerID][]*pb.Change, changed bool) {
	changes := map[view.LayerID][]*pb.Change{}
	for _, edit := range edits {
		l := f.layers[edit.Layer]
		if l == nil {
			l = &layer{level: edit.Layer.Level}
		}
		old := l.Get(edit.Name)
		if old.Digest() == edit.Entry.Digest() {
			continue
		}
		changed = true
		if l.put(edit.Name, edit.Entry); l.Len() == 0 {
			delete(f.layers, edit.Layer)
		} else {
			f.layers[edit.Layer] = l
		}
		if len(f.readers[edit.Layer]) == 0 {
			continue
		}
		change := state.Diff(edit.Name, old, edit.Entry)
		if edit.Layer == view.ClusterLayer {
			for _, at := range triggers[edit.Name] {
				change.TriggeredUnixMs = append(change.TriggeredUnixMs, at.UnixMilli())
			}
		}
		changes[edit.Layer] = append(changes[edit.Layer], change)
	}
	return changes, changed
}

// layersOf returns the layers of a node's view.
func (f *Feed) layersOf(node string) layerIDs {
	return layerIDs{view.ClusterLayer, {Level: state.Zone, Name: f.zones[node]}, {Level: state.Own, Name: node}}
}

type layerIDs [len(state.Levels)]view.LayerID

// Stats describe the feed as a whole.
type Stats struct {
	// Revision is 0 until the first has been published.
	Revision uint64
	Services int
	LogBytes int
}

// Stats returns the current figures.
func (f *Feed) Stats() Stats {
	f.mu.RLock()
	defer f.mu.RUnlock()
	stats := Stats{Revision: f.log.head.Load().number, LogBytes: f.log.bytes}
	if cluster := f.layers[view.ClusterLayer]; cluster != nil {
		if stats.Services = cluster.Len(); cluster.Get(state.Unnamed) != nil {
			stats.Services--
		}
	}
	return stats
}

// Stack returns one Service's entries in a node's view.
func (f *Feed) Stack(node string, name state.Name) (stack state.Stack) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for level, id := range f.layersOf(node) {
		if l := f.layers[id]; l != nil {
			stack[level] = l.Get(name)
		}
	}
	return stack
}

// Digests returns those of a node's view, and which revision it is.
func (f *Feed) Digests(node string) (digests state.Digests, revision uint64) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for level, id := range f.layersOf(node) {
		digests[level] = f.layers[id].digest()
	}
	return digests, f.log.head.Load().number
}

// View returns a copy of a node's view, and which revision it is.
func (f *Feed) View(node string) (*state.View, uint64, state.Versions) {
	f.mu.RLock()
	defer f.mu.RUnlock()
	var v state.View
	for level, id := range f.layersOf(node) {
		if l := f.layers[id]; l != nil {
			v[level] = l.Clone()
		}
	}
	head := f.log.head.Load()
	return &v, head.number, head.versions
}
