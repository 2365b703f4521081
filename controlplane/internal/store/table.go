package store

import (
	"reflect"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Table holds one kind of object. Its exported methods take the store's lock,
// and the others need it.
type Table[K ~string, V any] struct {
	store   *Store
	rows    map[K]Row[V]
	pending map[K]*V
	listed  bool
	// These are the resource versions of the last listing, of the last event or
	// bookmark, and of the last event that changed an object.
	listedAt, seen, lastChange uint64
	// verified has the Services whose rows a consistent read has shown to be right
	// at a version that the watch has yet to reach. Their events up to that version
	// are ignored, or an object that came and went would be served for a moment.
	verified map[state.Name]uint64
	owner    func(*V) state.Name // nil for kinds that belong to no Service
	owned    map[state.Name][]K  // the keys of each Service's rows; kept only for slices
	// stamp, if set, completes a new object from the one that it replaces, which may be nil.
	stamp func(current *V, next Row[V])
	// follow, if set, is told of each change, and whether a listing has brought it.
	follow func(key K, before *V, next Row[V], listed bool)
}

func (t *Table[K, V]) init(store *Store, owner func(*V) state.Name) {
	t.store, t.owner = store, owner
	t.rows, t.pending, t.verified = map[K]Row[V]{}, map[K]*V{}, map[state.Name]uint64{}
}

// Row is an object and its resource version. The object is nil if it has been
// deleted or is not proxied.
type Row[V any] struct {
	Object  *V
	Version uint64
}

// Put takes in one watch event. The trigger is when the change behind the event
// happened, or the zero time. Only slices have one.
func (t *Table[K, V]) Put(key K, next Row[V], trigger time.Time) {
	s := t.store
	s.edit(func() {
		// A watch that ran on during a listing brings events that the listing has covered.
		if next.Version != 0 && next.Version <= t.listedAt {
			return
		}
		t.seen = max(t.seen, next.Version)
		outdated := next.Object != nil && len(t.verified) > 0 && next.Version <= t.verified[t.owner(next.Object)]
		if outdated || !t.set(key, next, false) {
			return
		}
		t.lastChange = max(t.lastChange, next.Version)
		if next.Object != nil && trigger.After(s.started) {
			s.triggers[t.owner(next.Object)] = append(s.triggers[t.owner(next.Object)], trigger)
		}
	})
}

// Advance takes in a bookmark: nothing else has happened up to the version.
func (t *Table[K, V]) Advance(version uint64) {
	t.store.edit(func() { t.seen = max(t.seen, version) })
}

// MarkListed says that all objects up to a version have been put.
func (t *Table[K, V]) MarkListed(version uint64) {
	t.store.edit(func() { t.listed, t.store.dirty, t.lastChange = true, true, max(t.lastChange, version) })
}

// Replace takes in a listing, whose version may be lower after a restore of etcd.
func (t *Table[K, V]) Replace(rows map[K]Row[V], version uint64) {
	t.store.edit(func() { t.replace(rows, version) })
}

// Refresh takes in a listing that was made beside a running watch. If the watch has
// passed the listing in the meantime, the table is the newer of the two, and stays.
func (t *Table[K, V]) Refresh(rows map[K]Row[V], version uint64) {
	t.store.edit(func() {
		if version < t.seen {
			return
		}
		// Events wait for the lock, and comparing an object with itself takes no time.
		for key, next := range rows {
			if current := t.rows[key]; next.Version != 0 && next.Version == current.Version {
				rows[key] = current
			}
		}
		t.replace(rows, version)
	})
}

// Seen returns the version of the last listing, event or bookmark.
func (t *Table[K, V]) Seen() uint64 {
	t.store.mu.Lock()
	defer t.store.mu.Unlock()
	return t.seen
}

// objects takes the lock too.
func (t *Table[K, V]) objects() []*V {
	t.store.mu.Lock()
	defer t.store.mu.Unlock()
	all := make([]*V, 0, len(t.rows))
	for _, row := range t.rows {
		all = append(all, row.Object)
	}
	return all
}

func (t *Table[K, V]) replace(rows map[K]Row[V], version uint64) {
	changed := !t.listed || version < t.lastChange
	// A source without versions has only listings, and makes one for each change.
	listed := version != 0
	for key := range t.rows {
		if _, kept := rows[key]; !kept {
			changed = t.set(key, Row[V]{}, listed) || changed
		}
	}
	for key, next := range rows {
		changed = t.set(key, next, listed) || changed
	}
	if changed {
		t.lastChange, t.store.dirty = version, true
	}
	t.listed, t.listedAt, t.seen = true, version, version
	clear(t.verified)
}

func (t *Table[K, V]) set(key K, next Row[V], listed bool) (changed bool) {
	current := t.rows[key].Object
	if t.stamp != nil && next.Object != nil && next.Object != current {
		t.stamp(current, next)
	}
	// DeepEqual cannot forget a field that is added later.
	if reflect.DeepEqual(current, next.Object) {
		next.Object = current
	} else {
		t.pending[key], t.store.dirty, changed = next.Object, true, true
		t.reindex(key, current, next.Object)
		if t.follow != nil {
			t.follow(key, current, next, listed)
		}
	}
	if next.Object == nil {
		delete(t.rows, key)
	} else {
		t.rows[key] = next
	}
	return changed
}

func (t *Table[K, V]) reindex(key K, before, after *V) {
	if t.owned == nil || (before != nil && after != nil && t.owner(before) == t.owner(after)) {
		return
	}
	if before != nil {
		owner := t.owner(before)
		if t.owned[owner] = slices.DeleteFunc(t.owned[owner], func(k K) bool { return k == key }); len(t.owned[owner]) == 0 {
			delete(t.owned, owner)
		}
	}
	if after != nil {
		t.owned[t.owner(after)] = append(t.owned[t.owner(after)], key)
	}
}

func (t *Table[K, V]) take() map[K]*V {
	pending := t.pending
	t.pending = map[K]*V{}
	return pending
}

func unversioned[K ~string, V any](all map[K]*V) map[K]Row[V] {
	rows := make(map[K]Row[V], len(all))
	for key, object := range all {
		rows[key] = Row[V]{Object: object}
	}
	return rows
}
