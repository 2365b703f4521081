package backend

import (
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// The twin of a Ledger is two whole maps, compared afresh each time.
func TestLedgerKnowsExactlyWhatDiffers(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	var ledger Ledger[int, int]
	want, kernel := map[int]int{}, map[int]int{}
	for step := range 5000 {
		switch key, value := r.IntN(8), r.IntN(3); r.IntN(7) {
		case 0, 1:
			ledger.Set(key, value)
			want[key] = value
		case 2:
			ledger.Delete(key)
			delete(want, key)
		case 3:
			kernel[key] = want[key]
			if !ledger.Want(key).Exists {
				delete(kernel, key)
			}
			ledger.Settle(key)
		case 4:
			ledger.Compare(map[int]int{key: 9}, Compare)
			kernel[key] = value
			ledger.Compare(kernel, Repair)
		case 5:
			clear(kernel)
			ledger.Forget()
		case 6:
			kernel = maps.Clone(want)
			ledger.SettleAll()
		}
		got := maps.Clone(kernel)
		for _, edit := range ledger.Pending() {
			if held, exists := kernel[edit.Key]; edit.Held != (Maybe[int]{held, exists}) || edit.Held == edit.Want {
				t.Fatalf("step %d: %+v is pending, and the kernel has %v", step, edit, kernel)
			}
			got[edit.Key] = edit.Want.Value
			if !edit.Want.Exists {
				delete(got, edit.Key)
			}
		}
		if !maps.Equal(got, want) {
			t.Fatalf("step %d: the pending edits give %v, want %v", step, got, want)
		}
	}
}

func TestBisect(t *testing.T) {
	suspects, failure := []state.Name{"a", "b", "c", "d", "e"}, errors.New("refused")
	refusal := Bisect(suspects, func(names []state.Name) error {
		if slices.Contains(names, "b") || slices.Contains(names, "e") {
			return failure
		}
		return nil
	})
	if got := slices.Sorted(maps.Keys(refusal)); !slices.Equal(got, []state.Name{"b", "e"}) {
		t.Errorf("blamed %v, want b and e", got)
	}
	for name, worksFor := range map[string]int{"writes always fail": 0, "writes begin to fail": 1, "writes work again": 1000} {
		if refusal := Bisect(suspects, func([]state.Name) error {
			worksFor--
			if worksFor < 0 {
				return failure
			}
			return nil
		}); refusal != nil {
			t.Errorf("%s: blamed %v", name, refusal)
		}
	}
}
