package nftables

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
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
		seen := slotCollector{want: want, slots: make([]uint32, len(want))}
		for slot, e := range kernel {
			seen.add(e, slot)
			if int(slot) < len(want) && slices.Contains(want, e) {
				staying[e] = true
			}
		}
		held, repeats := seen.placement()
		m := held.moveTo(want)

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
		if repeats || len(kernel) != len(want) || len(m.fills) != len(want)-len(staying) || held.fits(want) != maps.Equal(before, kernel) {
			t.Fatalf("from %v to %v: %+v ended with %v", before, want, m, kernel)
		}
	}
}

func TestAnElementThatComesTwiceIsNoticed(t *testing.T) {
	want := []netip.AddrPort{backendtest.SpareEndpoint(state.IPv4, 0), backendtest.SpareEndpoint(state.IPv4, 1)}
	seen := slotCollector{want: want, slots: make([]uint32, len(want))}
	seen.add(want[1], 0)
	seen.add(want[1], 0)
	if _, repeats := seen.placement(); !repeats {
		t.Error("the dump was taken for a true one")
	}
}
