package nftables

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

// How slots work. All frontends share a few maps from "frontend . number" to an
// endpoint, and the number is called a slot. A frontend's N endpoints fill slots 0
// to N-1, in any order. The rules do not know N: they draw a random slot, and draw
// again if it is empty (picker.go). So a new endpoint takes slot N, a replacement
// takes the old endpoint's slot, and a removal moves the last endpoint into the
// gap. The usual design, a chain for each N, must write a verdict whenever N
// changes, and for each new verdict the kernel validates the whole table again.

// placement says which slot holds each of one frontend's endpoints.
type placement struct {
	// endpoints is sorted. It is usually the Service's own list, and is never changed.
	endpoints []netip.AddrPort
	slots     []uint32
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

// moveTo leaves a wanted endpoint in its slot if that is below N, and gives the
// others the remaining slots. After drift, held may have gaps and duplicates.
func (held placement) moveTo(want []netip.AddrPort) move {
	const (
		empty = iota
		occupied
		kept
	)
	m := move{next: placement{want, make([]uint32, len(want))}}
	slots := make([]uint8, len(want))
	for _, slot := range held.slots {
		if slot < uint32(len(want)) {
			slots[slot] = occupied
		} else {
			m.vacated = append(m.vacated, slot)
		}
	}
	slices.SortFunc(m.vacated, func(a, b uint32) int { return cmp.Compare(b, a) })

	m.fills = make([]fill, 0, max(1, len(want)-len(held.slots)))
	j := 0
	for i, endpoint := range want {
		for j < len(held.endpoints) && held.endpoints[j] != endpoint && held.endpoints[j].Compare(endpoint) < 0 {
			j++
		}
		if j < len(held.endpoints) && held.endpoints[j] == endpoint && held.slots[j] < uint32(len(want)) {
			m.next.slots[i] = held.slots[j]
			slots[held.slots[j]] = kept
			j++
		} else {
			m.fills = append(m.fills, fill{endpoint: uint32(i)})
		}
	}
	var slot uint32
	for i := range m.fills {
		for slots[slot] == kept {
			slot++
		}
		m.fills[i].slot, m.fills[i].occupied = slot, slots[slot] == occupied
		m.next.slots[m.fills[i].endpoint] = slot
		slot++
	}
	return m
}

// fits reports whether exactly these endpoints fill slots 0 to N-1.
func (held placement) fits(want []netip.AddrPort) bool {
	return slices.Equal(held.endpoints, want) && (len(want) == 0 || slices.Max(held.slots) < uint32(len(want)))
}

// drift returns the kind of difference that the move repairs.
func (m move) drift() backend.Drift {
	switch {
	case len(m.next.endpoints) == 0:
		return backend.Orphan
	case len(m.vacated) > 0 || slices.ContainsFunc(m.fills, func(f fill) bool { return f.occupied }):
		return backend.Altered
	}
	return backend.Missing
}

// slotCollector gathers one frontend's elements from a dump, where they come in any
// order. To save memory it stores only the slot of an endpoint that is wanted.
type slotCollector struct {
	want []netip.AddrPort
	// slots has one more than the slot of each wanted endpoint; 0 until it is seen.
	slots  []uint32
	seen   int
	others []filledSlot
}

type filledSlot struct {
	endpoint netip.AddrPort
	slot     uint32
}

func (s *slotCollector) add(endpoint netip.AddrPort, slot uint32) {
	i, wanted := slices.BinarySearchFunc(s.want, endpoint, netip.AddrPort.Compare)
	if wanted && s.slots[i] == 0 && slot < uint32(len(s.want)) {
		s.slots[i] = slot + 1
		s.seen++
	} else {
		s.others = append(s.others, filledSlot{endpoint, slot})
	}
}

// placement ends the collection, and reports whether an element came twice.
func (s *slotCollector) placement() (p placement, repeats bool) {
	if s.seen == len(s.want) && len(s.others) == 0 {
		for i := range s.slots {
			s.slots[i]--
		}
		return placement{s.want, s.slots}, false
	}
	all := s.others
	for i, slot := range s.slots {
		if slot != 0 {
			all = append(all, filledSlot{s.want[i], slot - 1})
		}
	}
	slices.SortFunc(all, func(a, b filledSlot) int { return cmp.Or(a.endpoint.Compare(b.endpoint), cmp.Compare(a.slot, b.slot)) })
	for i, e := range all {
		repeats = repeats || i > 0 && e == all[i-1]
		p.endpoints, p.slots = append(p.endpoints, e.endpoint), append(p.slots, e.slot)
	}
	return p, repeats
}
