package nftables

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// The twin is a plain map of slots, which starts with gaps, repeats and orphans.
func TestMovesFillTheFirstSlotsWithTheFewestWrites(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	endpoint := func(n int) netip.AddrPort { return backendtest.SpareEndpoint(state.IPv4, n) }
	for range 5000 {
		var want []netip.AddrPort
		kernel := map[uint32]netip.AddrPort{}
		for n := range 8 {
			if random.IntN(2) == 0 {
				want = append(want, endpoint(n))
			}
			if random.IntN(4) > 0 {
				kernel[uint32(n)] = endpoint(random.IntN(8))
			}
		}
		before, staying := maps.Clone(kernel), map[netip.AddrPort]bool{}
		var found []filledSlot
		for slot, e := range kernel {
			found = append(found, filledSlot{slot, e})
			if int(slot) < len(want) && slices.Contains(want, e) {
				staying[e] = true
			}
		}
		// What is wanted may have changed since the kernel was read.
		wanted, wantedThen := sorted.Of(want...), sorted.Of(endpoint(random.IntN(8)), endpoint(random.IntN(8)), endpoint(random.IntN(8)))
		unchanged := random.IntN(2) == 0
		if unchanged {
			wantedThen = wanted
		}
		held := placementOf(distinctSlots(found), wantedThen)
		m := held.moveTo(wanted)

		for _, f := range m.fills {
			if _, occupied := kernel[f.slot]; occupied != f.occupied {
				t.Fatalf("from %v to %v: wrong about slot %d", before, want, f.slot)
			}
			kernel[f.slot] = want[f.endpoint]
		}
		for _, slot := range m.vacated {
			delete(kernel, slot)
		}
		for i, slot := range m.next.slots {
			if kernel[slot] != want[i] || int(slot) >= len(want) {
				t.Fatalf("from %v to %v: ended with %v, believing %v", before, want, kernel, m.next)
			}
		}
		fewest := len(m.fills) == len(want)-len(staying) && held.fits(wanted) == maps.Equal(before, kernel)
		if len(held.disagreements(found)) > 0 || len(kernel) != len(want) || unchanged && !fewest {
			t.Fatalf("from %v to %v: %+v ended with %v", before, want, m, kernel)
		}
	}
}

func TestEachSlotThatDiffersIsADisagreement(t *testing.T) {
	at := func(slot uint32, n int) filledSlot { return filledSlot{slot, backendtest.SpareEndpoint(state.IPv4, n)} }
	held := placementOf([]filledSlot{at(0, 2), at(1, 0), at(2, 1)}, sorted.Of(at(0, 0).endpoint, at(0, 1).endpoint, at(0, 2).endpoint))
	found := []filledSlot{at(0, 2), at(1, 1), at(5, 0)}
	if got := slices.Sorted(slices.Values(held.disagreements(found))); !slices.Equal(got, []uint32{1, 2, 5}) {
		t.Errorf("the slots %v disagree", got)
	}
	if got := held.only([]uint32{0, 7}).disagreements(found[:1]); len(got) > 0 {
		t.Errorf("of two slots that are as believed, %v disagree", got)
	}
}
