package nftables

import (
	"cmp"
	"math"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// How slots work. All frontends share a few maps from "frontend . number" to an
// endpoint, and the number is called a slot. A frontend's N endpoints fill slots 0
// to N-1, in any order. The rules do not know N: they draw a random slot, and draw
// again if it is empty (picker.go). So a new endpoint takes slot N, a replacement
// takes the old endpoint's slot, and a removal moves the last endpoint into the
// gap. The usual design, a chain for each N, must write a verdict whenever N
// changes, and for each new verdict the kernel validates the whole table again.

// placement says which slot holds each of one frontend's endpoints. It is never changed.
type placement struct {
	endpoints state.Endpoints
	slots     []uint32
	// strays are the slots in which something else was found.
	strays []uint32
}

// filledSlot is an element of a map of endpoints.
type filledSlot struct {
	slot     uint32
	endpoint netip.AddrPort
}

func bySlot(a, b filledSlot) int { return cmp.Compare(a.slot, b.slot) }

const noSlot = math.MaxUint32

// placementOf takes the slots that were found. Those that could not stay are strays.
func placementOf(found []filledSlot, want state.Endpoints) placement {
	p := placement{endpoints: want, slots: slices.Repeat([]uint32{noSlot}, want.Len())}
	var present []netip.AddrPort
	for _, f := range found {
		if i, wanted := want.Index(f.endpoint); wanted && p.slots[i] == noSlot && f.slot < uint32(want.Len()) {
			p.slots[i], present = f.slot, append(present, f.endpoint)
		} else {
			p.strays = append(p.strays, f.slot)
		}
	}
	if len(present) < want.Len() {
		p.endpoints, p.slots = sorted.Of(present...), slices.DeleteFunc(p.slots, func(slot uint32) bool { return slot == noSlot })
	}
	return p
}

// fits reports whether exactly these endpoints fill slots 0 to N-1.
func (held placement) fits(want state.Endpoints) bool {
	return len(held.strays) == 0 && held.endpoints.Equal(want) && (want.Empty() || slices.Max(held.slots) < uint32(want.Len()))
}

// disagreements returns the slots in which what was found is not what is held. found is sorted by slot.
func (held placement) disagreements(found []filledSlot) (slots []uint32) {
	for _, f := range found {
		if i, known := held.endpoints.Index(f.endpoint); (!known || held.slots[i] != f.slot) && !slices.Contains(held.strays, f.slot) {
			slots = append(slots, f.slot)
		}
	}
	if len(slots) == 0 && len(found) == len(held.slots)+len(held.strays) {
		return nil
	}
	for _, slot := range slices.Concat(held.slots, held.strays) {
		if _, filled := slices.BinarySearchFunc(found, filledSlot{slot: slot}, bySlot); !filled {
			slots = append(slots, slot)
		}
	}
	return slots
}

// only returns the placement of a few slots, which are sorted.
func (held placement) only(slots []uint32) (part placement) {
	among := func(slot uint32) bool { _, found := slices.BinarySearch(slots, slot); return found }
	var endpoints []netip.AddrPort
	for i, slot := range held.slots {
		if among(slot) {
			endpoints, part.slots = append(endpoints, held.endpoints.At(i)), append(part.slots, slot)
		}
	}
	part.endpoints = sorted.Of(endpoints...)
	part.strays = slices.DeleteFunc(slices.Clone(held.strays), func(slot uint32) bool { return !among(slot) })
	return part
}

// move is the fewest writes that put the wanted endpoints in slots 0 to N-1.
type move struct {
	next placement
	// fills go up and vacated goes down, so that writing them in order opens no gap.
	fills   []fill
	vacated []uint32
}

// fill puts an endpoint into a slot.
type fill struct {
	slot     uint32
	endpoint uint32 // an index in next.endpoints
	occupied bool
}

// moveTo leaves a wanted endpoint in its slot if that is below N, and gives the others the remaining slots.
func (held placement) moveTo(want state.Endpoints) move {
	if held.fits(want) {
		return move{next: placement{endpoints: want, slots: held.slots}}
	}
	const (
		empty = iota
		occupied
		kept
	)
	count := uint32(want.Len())
	m, use := move{next: placement{endpoints: want, slots: held.slotsFor(want)}}, make([]uint8, count)
	for _, slots := range [...][]uint32{held.slots, held.strays} {
		for _, slot := range slots {
			if slot < count {
				use[slot] = occupied
			} else {
				m.vacated = append(m.vacated, slot)
			}
		}
	}
	slices.SortFunc(m.vacated, func(a, b uint32) int { return cmp.Compare(b, a) })

	m.fills = make([]fill, 0, max(1, want.Len()-len(held.slots)))
	for i, slot := range m.next.slots {
		if slot < count {
			use[slot] = kept
		} else {
			m.fills = append(m.fills, fill{endpoint: uint32(i)})
		}
	}
	var slot uint32
	for i := range m.fills {
		for use[slot] == kept {
			slot++
		}
		m.fills[i].slot, m.fills[i].occupied = slot, use[slot] == occupied
		m.next.slots[m.fills[i].endpoint] = slot
		slot++
	}
	return m
}

// slotsFor returns the slot that each wanted endpoint has now, or noSlot.
func (held placement) slotsFor(want state.Endpoints) []uint32 {
	if held.endpoints.Empty() {
		return slices.Repeat([]uint32{noSlot}, want.Len())
	}
	removed, added := held.endpoints.Diff(want)
	slots, from := make([]uint32, 0, want.Len()), 0
	for _, endpoint := range removed {
		i, _ := held.endpoints.Index(endpoint)
		slots, from = append(slots, held.slots[from:i]...), i+1
	}
	slots = append(slots, held.slots[from:]...)
	// Going from the end moves each run of staying slots once, to its final place.
	staying := len(slots)
	slots = slots[:want.Len()]
	for before, endpoint := range slices.Backward(added) {
		i, _ := want.Index(endpoint)
		copy(slots[i+1:], slots[i-before:staying])
		slots[i], staying = noSlot, i-before
	}
	return slots
}

// drift returns the kind of difference that the move repairs.
func (m move) drift() backend.Drift {
	switch {
	case m.next.endpoints.Empty():
		return backend.Orphan
	case len(m.vacated) > 0 || slices.ContainsFunc(m.fills, func(f fill) bool { return f.occupied }):
		return backend.Altered
	}
	return backend.Missing
}
