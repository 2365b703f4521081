// Package sorted has an immutable sorted set, which is how both programs hold a
// Service's endpoints. It knows nothing of what the items are.
//
// A set is stored in chunks, and an edited set shares with the original every chunk
// that the edit did not touch. So editing a large set, and finding how it differs from
// the set that it came from, both cost about what changed.
package sorted

import (
	"fmt"
	"iter"
	"slices"
)

// chunkSize is the usual number of items in a chunk of a large set.
const chunkSize = 256

// Item is what a Set can hold. Compare must give 0 only for equal items.
type Item[T any] interface {
	comparable
	Compare(T) int
}

// Set is safe to share without locks. The zero Set is empty.
type Set[T Item[T]] struct{ chunks []chunk[T] }

// chunk is never empty.
type chunk[T any] struct {
	items []T
	start int // how many items the earlier chunks have
}

// Of returns the set of some items. It reorders them, but keeps no reference to them.
func Of[T Item[T]](items ...T) (s Set[T]) {
	slices.SortFunc(items, T.Compare)
	for part := range slices.Chunk(slices.Compact(items), chunkSize) {
		s.append(slices.Clone(part))
	}
	return s
}

func (s *Set[T]) append(items []T) {
	if len(items) > 0 {
		s.chunks = append(s.chunks, chunk[T]{items, s.Len()})
	}
}

func (s Set[T]) Len() int {
	if len(s.chunks) == 0 {
		return 0
	}
	last := s.chunks[len(s.chunks)-1]
	return last.start + len(last.items)
}

func (s Set[T]) Empty() bool { return len(s.chunks) == 0 }

// All yields the items in order.
func (s Set[T]) All() iter.Seq[T] { return s.From(0) }

// From yields the items in order, beginning at an index.
func (s Set[T]) From(index int) iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, c := range s.chunks {
			for _, item := range c.items[min(max(index-c.start, 0), len(c.items)):] {
				if !yield(item) {
					return
				}
			}
		}
	}
}

// Slice returns a copy of the items, in order.
func (s Set[T]) Slice() []T { return slices.AppendSeq(slices.Grow([]T(nil), s.Len()), s.All()) }

// At returns the item at an index, which must be below Len.
func (s Set[T]) At(index int) T {
	i, _ := slices.BinarySearchFunc(s.chunks, index, func(c chunk[T], index int) int { return c.start + len(c.items) - 1 - index })
	return s.chunks[i].items[index-s.chunks[i].start]
}

// Index returns where an item is, or where it would be.
func (s Set[T]) Index(item T) (index int, found bool) {
	i, _ := slices.BinarySearchFunc(s.chunks, item, func(c chunk[T], item T) int { return c.last().Compare(item) })
	if i == len(s.chunks) {
		return s.Len(), false
	}
	index, found = slices.BinarySearchFunc(s.chunks[i].items, item, T.Compare)
	return s.chunks[i].start + index, found
}

func (c chunk[T]) last() T { return c.items[len(c.items)-1] }

func (s Set[T]) Has(item T) bool {
	_, found := s.Index(item)
	return found
}

// First returns the set of the n lowest items, or of all if there are no more.
func (s Set[T]) First(n int) (first Set[T]) {
	if s.Len() <= n {
		return s
	}
	for _, c := range s.chunks {
		first.append(c.items[:min(max(n-c.start, 0), len(c.items))])
	}
	return first
}

func (s Set[T]) String() string { return fmt.Sprint(s.Slice()) }
