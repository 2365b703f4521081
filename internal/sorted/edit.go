package sorted

import (
	"errors"
	"iter"
	"slices"
)

// The errors of an edit that was made for another set.
var (
	ErrAbsent  = errors.New("it removes an item that is absent")
	ErrPresent = errors.New("it adds an item that is already present")
)

// Edit returns the set without some items, and then with some others. It reorders both lists.
func (s Set[T]) Edit(removed, added []T) (Set[T], error) {
	if len(removed)+len(added) == 0 {
		return s, nil
	}
	slices.SortFunc(removed, T.Compare)
	slices.SortFunc(added, T.Compare)
	next := Set[T]{make([]chunk[T], 0, max(len(s.chunks), 1))}
	for i := range max(len(s.chunks), 1) {
		var items []T
		if !s.Empty() {
			items = s.chunks[i].items
		}
		// The last chunk also takes all that lies beyond it.
		removals, additions := len(removed), len(added)
		if i < len(s.chunks)-1 {
			removals, additions = countUpTo(removed, s.chunks[i].last()), countUpTo(added, s.chunks[i].last())
		}
		if removals+additions == 0 {
			next.append(items)
			continue
		}
		items, err := edit(items, removed[:removals], added[:additions])
		if err != nil {
			return Set[T]{}, err
		}
		next.appendEdited(items)
		removed, added = removed[removals:], added[additions:]
	}
	if next.Empty() {
		return Set[T]{}, nil
	}
	return next, nil
}

func countUpTo[T Item[T]](items []T, limit T) (n int) {
	for n < len(items) && items[n].Compare(limit) <= 0 {
		n++
	}
	return n
}

// edit merges three sorted lists into a new one.
func edit[T Item[T]](items, removed, added []T) ([]T, error) {
	edited := make([]T, 0, max(len(items)-len(removed), 0)+len(added))
	for _, item := range removed {
		i, found := slices.BinarySearchFunc(items, item, T.Compare)
		if !found {
			return nil, ErrAbsent
		}
		edited, items = append(edited, items[:i]...), items[i+1:]
	}
	edited = append(edited, items...)
	// Going from the top down moves each item only once.
	kept := len(edited)
	edited = edited[:kept+len(added)]
	for n, item := range slices.Backward(added) {
		i, found := slices.BinarySearchFunc(edited[:kept], item, T.Compare)
		if found || n > 0 && added[n-1] == item {
			return nil, ErrPresent
		}
		copy(edited[i+n+1:], edited[i:kept])
		edited[i+n], kept = item, i
	}
	return edited, nil
}

// appendEdited joins a chunk that has become small to the one before, and splits one that has become large.
func (s *Set[T]) appendEdited(items []T) {
	if last := len(s.chunks) - 1; last >= 0 && len(items) > 0 && len(items) < chunkSize/4 {
		items, s.chunks = slices.Concat(s.chunks[last].items, items), s.chunks[:last]
	}
	for ; len(items) >= 2*chunkSize; items = items[chunkSize:] {
		s.append(items[:chunkSize])
	}
	s.append(items)
}

// Diff returns, in order, the items that only s has, and those that only next has.
func (s Set[T]) Diff(next Set[T]) (removed, added []T) {
	for item, isNew := range s.differences(next) {
		if isNew {
			added = append(added, item)
		} else {
			removed = append(removed, item)
		}
	}
	return removed, added
}

// Without yields, in order, the items that other lacks.
func (s Set[T]) Without(other Set[T]) iter.Seq[T] {
	return func(yield func(T) bool) {
		for item, inOther := range s.differences(other) {
			if !inOther && !yield(item) {
				return
			}
		}
	}
}

// Equal reports whether both sets have the same items.
func (s Set[T]) Equal(other Set[T]) bool {
	for range s.differences(other) {
		return false
	}
	return true
}

// differences yields each item that only one of the sets has, and whether that is next.
func (s Set[T]) differences(next Set[T]) iter.Seq2[T, bool] {
	return func(yield func(T, bool) bool) {
		var before, after []T // what is left of the current chunk of each
		for going := true; going; {
			if len(before) == 0 && !s.Empty() {
				before, s.chunks = s.chunks[0].items, s.chunks[1:]
			}
			if len(after) == 0 && !next.Empty() {
				after, next.chunks = next.chunks[0].items, next.chunks[1:]
			}
			switch both := min(len(before), len(after)); {
			case len(before)+len(after) == 0:
				return
			case both > 0 && &before[0] == &after[0]:
				before, after = before[both:], after[both:]
			case both > 0 && before[0] == after[0]:
				before, after = before[1:], after[1:]
			case len(after) == 0 || both > 0 && before[0].Compare(after[0]) < 0:
				going, before = yield(before[0], false), before[1:]
			default:
				going, after = yield(after[0], true), after[1:]
			}
		}
	}
}
