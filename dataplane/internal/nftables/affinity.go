package nftables

import (
	"fmt"
	"math/bits"
	"slices"
	"time"
)

// How session affinity works, with no rule or verdict for any one Service. Each endpoint has
// a numeric ID, and the set clients remembers which IDs each client has been sent to. Rules
// have no variables, so they pass numbers along in the packet's priority field:
//
//  1. affinity-kinds gives the frontend's kind: its timeout, and its number of
//     endpoints rounded up. affinity-chains leads to the chain for that kind.
//  2. affinity-slots has the frontend's IDs, in slots as in slots.go. The rules look for
//     the client under each ID, and draw one at random if they do not find it.
//  3. They record the client under that ID, and affinity-endpoints gives the endpoint.

// affinityKind is what frontends that share chains have in common.
type affinityKind struct {
	picker   *picker
	slotBits int
	timeout  time.Duration
}

func kindOf(p *picker, endpoints int, timeout time.Duration) affinityKind {
	return affinityKind{p, bits.Len(uint(max(endpoints, smallDraw) - 1)), timeout.Truncate(time.Second)}
}

// key has five bits for slotBits, and the seconds above them.
func (k affinityKind) key() key {
	return numberKey(uint32(k.timeout/time.Second)<<5 | uint32(k.slotBits))
}

// chains returns the kind's own chain first, and then the two that it leads to.
func (k affinityKind) chains() []chain {
	slots := uint32(1) << k.slotBits
	choose := chain{name: fmt.Sprint(k.picker.chain, "-affinity-", slots), render: func(r *rules) { k.picker.chooseID(r, slots) }}
	remember := chain{name: fmt.Sprintf("remember-%ds", k.timeout/time.Second), render: func(r *rules) {
		r.rule().remember(k.timeout).draw(affinityEndpoints, 0)
		// The set of clients is full, so the packet goes back to be served without affinity.
		r.rule().clearPriority()
	}}
	return []chain{{name: fmt.Sprintf("%s-%ds", choose.name, k.timeout/time.Second), render: func(r *rules) {
		r.rule().jump(choose.name)
		r.rule().goTo(remember.name)
	}}, choose, remember}
}

// affinityDraws is smallDraws for frontends that fill more than half of these slots.
// A packet that misses every time keeps the last ID that was looked up.
func affinityDraws(slots uint32) []uint32 {
	if slots == smallDraw {
		return smallDraws
	}
	return slices.Repeat([]uint32{slots}, 10)
}

// chooseID goes down the slots, because a commit only ever moves an ID to a lower one.
func (p *picker) chooseID(r *rules, slots uint32) {
	for slot := slots; slot > 0; slot-- {
		r.rule().setPriority(p.affinitySlots, 1, slot-1).in(clients).goBack()
	}
	for _, among := range affinityDraws(slots) {
		r.rule().setPriority(p.affinitySlots, among, 0).goBack()
	}
}

// addAffinity adds the objects for v's session affinity, less the IDs and slots that other has too.
func (objs *objects) addAffinity(v, other version) {
	if v.affinity == nil {
		return
	}
	otherSlots := map[element][]affinityID{}
	if other.affinity != nil {
		for r := range routes(other.service) {
			otherSlots[element{r.picker.affinitySlots, r.frontend}] = other.affinity.slots[r.pool()]
		}
	}
	entryChains := map[affinityKind]string{}
	for r := range routes(v.service) {
		ids, others := v.affinity.slots[r.pool()], otherSlots[element{r.picker.affinitySlots, r.frontend}]
		kind := kindOf(r.picker, len(ids), v.service.Affinity)
		if entryChains[kind] == "" {
			chains := kind.chains()
			entryChains[kind], objs.chains = chains[0].name, append(objs.chains, chains...)
			objs.add(r.picker.affinityChains, kind.key(), value(chains[0].name))
		}
		objs.add(r.picker.affinityKinds, r.frontend, value(kind.key()))
		for slot, id := range ids {
			if slot >= len(others) || others[slot] != id {
				objs.add(r.picker.affinitySlots, r.frontend+numberKey(uint32(slot)), value(numberKey(id)))
			}
		}
	}
	for target, id := range v.affinity.ids {
		if other.affinity == nil || other.affinity.ids[target] != id {
			objs.add(affinityEndpoints, id.key(target.protocol), endpointValue(target.endpoint))
		}
	}
}
