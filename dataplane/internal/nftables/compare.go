package nftables

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// compare returns how a listing differs from what is staged. With Repair, the
// listing becomes what the kernel is believed to hold.
func (m *model) compare(found listing, intent backend.Intent) []backend.Difference {
	if intent == backend.Repair {
		m.adoptAffinityIDs(found.affinityIDs)
		m.adoptLists(found.lists)
		m.repairs = found.repairs
	}
	chains := make(map[string]chainDigest, len(found.chains))
	for name, matches := range found.chains {
		chains[name] = chainDigest{}
		if matches {
			chains[name] = m.digests.Want(name).Value
		}
	}
	chainEdits, memberEdits := m.digests.Compare(chains, intent), m.members.Compare(found.members, intent)

	table := "table " + [...]string{state.IPv4: "ip ", state.IPv6: "ip6 "}[m.layout.family] + tableName
	switch {
	case found.absent:
		return []backend.Difference{{Object: table, Drift: backend.Missing}}
	case found.incompatible != "":
		return []backend.Difference{{Object: found.incompatible, Drift: backend.Altered}}
	}

	drifts := map[object]backend.Drift{}
	for _, edit := range chainEdits {
		drifts[object{chain: edit.Key}] = edit.Drift()
	}
	for _, edit := range memberEdits {
		drifts[object{element: edit.Key}] = edit.Drift()
	}
	for e, l := range m.lists {
		if _, exists := found.lists[e]; !exists && len(l.want) > 0 {
			drifts[object{element: e}] = backend.Missing
		}
	}
	for e, held := range found.lists {
		if want := m.wanted(e); !held.fits(want) {
			drifts[object{element: e}] = held.moveTo(want).drift()
		}
	}
	return append(found.differences(table), m.attribute(drifts)...)
}

func (r repairs) differences(table string) []backend.Difference {
	var all []backend.Difference
	add := func(object string, drift backend.Drift) {
		all = append(all, backend.Difference{Object: object, Drift: drift})
	}
	if r.dormant {
		add(table, backend.Altered)
	}
	for _, s := range r.missingSets {
		add(s.String(), backend.Missing)
	}
	for _, name := range r.orphanSets {
		add("set "+name, backend.Orphan)
	}
	for _, a := range r.foreign {
		add("an element of "+a.set.String(), backend.Orphan)
	}
	return all
}

// attribute reports each drifted object once for every Service that uses it, or
// once with no Service if none does.
func (m *model) attribute(drifts map[object]backend.Drift) []backend.Difference {
	if len(drifts) == 0 {
		return nil
	}
	var all []backend.Difference
	lastUser := map[object]state.Name{}
	m.eachUser(func(service state.Name, o object) {
		if drift, drifted := drifts[o]; drifted && lastUser[o] != service {
			all = append(all, backend.Difference{Service: service, Object: o.String(), Drift: drift})
			lastUser[o] = service
		}
	})
	for o, drift := range drifts {
		if lastUser[o] == "" {
			all = append(all, backend.Difference{Object: o.String(), Drift: drift})
		}
	}
	slices.SortFunc(all, func(a, b backend.Difference) int {
		return cmp.Or(cmp.Compare(a.Service, b.Service), cmp.Compare(a.Object, b.Object))
	})
	return all
}

func (m *model) wanted(e element) []netip.AddrPort {
	if l := m.lists[e]; l != nil {
		return l.want
	}
	return nil
}

func (m *model) adoptLists(found map[element]placement) {
	for e := range found {
		if m.lists[e] == nil {
			m.lists[e] = &slotList{}
		}
	}
	m.dirty = nil
	for e, l := range m.lists {
		l.held = found[e]
		if len(l.want) == 0 || !l.held.fits(l.want) {
			m.markDirty(e)
		}
	}
}

// adoptAffinityIDs keeps the kernel's IDs, so that clients keep their endpoints over a restart.
func (m *model) adoptAffinityIDs(found map[state.Name]affinityIDs) {
	changed := map[state.Name]bool{}
	for service, theirs := range found {
		ours := m.affinityIDs[service]
		for key, id := range theirs {
			if assigned, wanted := ours[key]; wanted && assigned != id {
				ours[key] = id
				changed[service] = true
			}
		}
	}
	for _, c := range m.chains {
		if changed[c.affinityPort.service] {
			m.updateDigest(c)
		}
	}
}
