package sorted

import (
	"cmp"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

type number int

func (n number) Compare(other number) int { return cmp.Compare(n, other) }

// The twin is a map. The sets grow to many chunks and shrink to nothing, by edits of every size.
func TestEditedSetsAgreeWithAMap(t *testing.T) {
	const span = 12 * chunkSize
	random := rand.New(rand.NewPCG(1, 1))
	var s Set[number]
	twin := map[number]bool{}
	for step := range 400 {
		var removed, added []number
		width := 1 << random.IntN(13)
		from, share := random.IntN(span), []float64{0, 0.1, 0.9, 1}[random.IntN(4)]
		for i := range min(width, span) {
			n := number((from + i) % span)
			switch wanted := random.Float64() < share; {
			case wanted && !twin[n]:
				added, twin[n] = append(added, n), true
			case !wanted && twin[n]:
				removed = append(removed, n)
				delete(twin, n)
			}
		}
		before, beforeItems := s, s.Slice()
		var err error
		if s, err = s.Edit(removed, added); err != nil {
			t.Fatalf("step %d: %v", step, err)
		}
		want := slices.Sorted(maps.Keys(twin))
		if !slices.Equal(s.Slice(), want) || s.Len() != len(want) || !slices.Equal(before.Slice(), beforeItems) {
			t.Fatalf("step %d: got %v, want %v, and the original unchanged", step, s, want)
		}
		for _, next := range []Set[number]{s, Of(s.Slice()...)} {
			gotRemoved, gotAdded := before.Diff(next)
			if !slices.Equal(gotRemoved, removed) || !slices.Equal(gotAdded, added) || before.Equal(next) != (len(removed)+len(added) == 0) {
				t.Fatalf("step %d: the difference is -%v +%v, want -%v +%v", step, gotRemoved, gotAdded, removed, added)
			}
		}
		n := number(random.IntN(span))
		i, found := slices.BinarySearch(want, n)
		if got, has := s.Index(n); got != i || has != found || found && s.At(i) != n ||
			!slices.Equal(slices.Collect(s.From(i)), want[i:]) || !slices.Equal(s.First(i).Slice(), want[:i]) {
			t.Fatalf("step %d: %d is at %d (%t), want %d (%t), with the others around it", step, n, got, has, i, found)
		}
	}
}

func TestAnEditSharesTheChunksThatItDoesNotTouch(t *testing.T) {
	items := make([]number, 100*chunkSize)
	for i := range items {
		items[i] = number(i)
	}
	before := Of(items...)
	after, err := before.Edit([]number{5000}, nil)
	copied := 0
	for i, c := range after.chunks {
		if &c.items[0] != &before.chunks[i].items[0] {
			copied++
		}
	}
	if copied != 1 || err != nil {
		t.Errorf("%d chunks were copied: %v", copied, err)
	}
}

func TestAnEditForAnotherSetFails(t *testing.T) {
	for _, c := range []struct {
		removed, added []number
		want           error
	}{
		{removed: []number{2}, want: ErrAbsent}, {removed: []number{1, 1}, want: ErrAbsent},
		{added: []number{3}, want: ErrPresent}, {added: []number{4, 4}, want: ErrPresent},
		{removed: []number{3}, added: []number{3}},
	} {
		if _, err := Of[number](1, 3).Edit(c.removed, c.added); !errors.Is(err, c.want) {
			t.Errorf("-%v +%v gives %v, want %v", c.removed, c.added, err, c.want)
		}
	}
}
