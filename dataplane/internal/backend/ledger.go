package backend

import (
	"context"
	"iter"
	"maps"
)

// Ledger holds the kernel objects of one kind that should exist, and remembers
// what the kernel has for those that differ. The zero Ledger is empty.
type Ledger[K, V comparable] struct {
	want map[K]V
	// held has exactly the keys on which the kernel differs from want.
	held map[K]Maybe[V]
	// blank says that the kernel holds nothing, which spares held an entry for every object.
	blank bool
}

// Maybe is a value that may be absent.
type Maybe[V comparable] struct {
	Value  V
	Exists bool
}

// Edit is what it takes to put one object right.
type Edit[K, V comparable] struct {
	Key        K
	Held, Want Maybe[V]
}

// Drift says what is wrong with the object.
func (e Edit[K, V]) Drift() Drift {
	switch {
	case !e.Held.Exists:
		return Missing
	case !e.Want.Exists:
		return Orphan
	}
	return Altered
}

// Want returns what an object should be.
func (l *Ledger[K, V]) Want(key K) Maybe[V] {
	value, exists := l.want[key]
	return Maybe[V]{value, exists}
}

// Held returns what the kernel is believed to have.
func (l *Ledger[K, V]) Held(key K) Maybe[V] {
	if held, differs := l.held[key]; differs || l.blank {
		return held
	}
	return l.Want(key)
}

// All yields the objects that should exist.
func (l *Ledger[K, V]) All() iter.Seq2[K, V] { return maps.All(l.want) }

// Len returns the number of objects that should exist.
func (l *Ledger[K, V]) Len() int { return len(l.want) }

// Set says that an object should exist.
func (l *Ledger[K, V]) Set(key K, value V) {
	held := l.Held(key)
	if l.want == nil {
		l.want = map[K]V{}
	}
	l.want[key] = value
	l.Believe(key, held)
}

// Delete says that an object should not exist.
func (l *Ledger[K, V]) Delete(key K) {
	held := l.Held(key)
	delete(l.want, key)
	l.Believe(key, held)
}

// Believe records what the kernel has for one object.
func (l *Ledger[K, V]) Believe(key K, held Maybe[V]) {
	if l.blank && held.Exists {
		l.Compare(nil, Repair)
	}
	switch {
	case l.blank:
	case held == l.Want(key):
		delete(l.held, key)
		if len(l.held) == 0 {
			// A Go map never shrinks, so walking this one would cost as much as at its largest.
			l.held = nil
		}
	case l.held == nil:
		l.held = map[K]Maybe[V]{key: held}
	default:
		l.held[key] = held
	}
}

// Settle records that the kernel now holds an object as it is wanted.
func (l *Ledger[K, V]) Settle(key K) { l.Believe(key, l.Want(key)) }

// SettleAll records that the kernel now holds all that is wanted.
func (l *Ledger[K, V]) SettleAll() { l.held, l.blank = nil, false }

// Forget records that the kernel holds nothing.
func (l *Ledger[K, V]) Forget() { l.held, l.blank = nil, true }

// Pending returns the edits that would put everything right, in no order.
func (l *Ledger[K, V]) Pending() []Edit[K, V] {
	if l.blank {
		return l.Compare(nil, Compare)
	}
	edits := make([]Edit[K, V], 0, len(l.held))
	for key, held := range l.held {
		edits = append(edits, Edit[K, V]{key, held, l.Want(key)})
	}
	return edits
}

// Compare takes all that was found in the kernel, and returns the edits that
// it needs. With Repair, they become the pending ones.
func (l *Ledger[K, V]) Compare(found map[K]V, intent Intent) []Edit[K, V] {
	edits := make([]Edit[K, V], 0, max(len(l.want)-len(found), 0))
	for key, value := range found {
		if held, want := (Maybe[V]{value, true}), l.Want(key); held != want {
			edits = append(edits, Edit[K, V]{key, held, want})
		}
	}
	for key, value := range l.want {
		if _, exists := found[key]; !exists {
			edits = append(edits, Edit[K, V]{Key: key, Want: Maybe[V]{value, true}})
		}
	}
	if intent == Repair {
		l.SettleAll()
		for _, edit := range edits {
			l.Believe(edit.Key, edit.Held)
		}
	}
	return edits
}

// Audit takes a listing that was made while writes went on, so any of it may be out of
// date. Where it disagrees with what is believed, reread says what the kernel holds now.
// Audit returns ErrDrift if that disagrees too.
func (l *Ledger[K, V]) Audit(ctx context.Context, lock Lock, listed map[K]V, reread func(K) (Maybe[V], error)) error {
	keys := func(yield func(K) bool) {
		for key := range listed {
			if !yield(key) {
				return
			}
		}
		for key := range l.want {
			if _, seen := listed[key]; !seen && !yield(key) {
				return
			}
		}
	}
	return Each(ctx, lock, keys, func(key K) error {
		if value, exists := listed[key]; l.Held(key) == (Maybe[V]{value, exists}) {
			return nil
		}
		held, err := reread(key)
		if err == nil && held != l.Held(key) {
			return ErrDrift
		}
		return err
	})
}
