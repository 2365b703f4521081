package nftables

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// compare returns how a survey differs from what is staged. With Repair, the
// survey becomes what the kernel is believed to hold.
func (p *picture) compare(found survey, intent backend.Intent) []backend.Difference {
	if intent == backend.Repair {
		p.adoptTickets(found.tickets)
		p.adoptLists(found.lists)
		p.repairs = found.repairs
	}
	chains := make(map[string]contents, len(found.chains))
	for name, sound := range found.chains {
		if chains[name] = (contents{}); sound {
			chains[name] = p.contents.Want(name).Value
		}
	}
	chainEdits, memberEdits := p.contents.Compare(chains, intent), p.members.Compare(found.members, intent)

	table := "table " + [...]string{state.IPv4: "ip ", state.IPv6: "ip6 "}[p.layout.family] + tableName
	switch {
	case found.absent:
		return []backend.Difference{{Object: table, Drift: backend.Missing}}
	case found.misshapen != "":
		return []backend.Difference{{Object: found.misshapen, Drift: backend.Altered}}
	}

	flaws := map[object]backend.Drift{}
	for _, edit := range chainEdits {
		flaws[object{chain: edit.Key}] = edit.Drift()
	}
	for _, edit := range memberEdits {
		flaws[object{element: edit.Key}] = edit.Drift()
	}
	for e, l := range p.lists {
		if _, exists := found.lists[e]; !exists && len(l.want) > 0 {
			flaws[object{element: e}] = backend.Missing
		}
	}
	for e, held := range found.lists {
		if want := p.wanted(e); !held.fits(want) {
			flaws[object{element: e}] = held.moveTo(want).flaw()
		}
	}
	return append(found.differences(table), p.attribute(flaws)...)
}

func (r repairs) differences(table string) []backend.Difference {
	var all []backend.Difference
	add := func(object string, flaw backend.Drift) {
		all = append(all, backend.Difference{Object: object, Drift: flaw})
	}
	if r.dormant {
		add(table, backend.Altered)
	}
	for _, s := range r.missingSets {
		add(s.String(), backend.Missing)
	}
	for _, name := range r.straySets {
		add("set "+name, backend.Orphan)
	}
	for _, a := range r.aliens {
		add("an element of "+a.set.String(), backend.Orphan)
	}
	return all
}

// attribute reports each flaw for every Service that needs the object, or else for none.
func (p *picture) attribute(flaws map[object]backend.Drift) []backend.Difference {
	if len(flaws) == 0 {
		return nil
	}
	var all []backend.Difference
	lastUser := map[object]state.Name{}
	p.eachUser(func(service state.Name, o object) {
		if flaw, flawed := flaws[o]; flawed && lastUser[o] != service {
			all, lastUser[o] = append(all, backend.Difference{Service: service, Object: o.String(), Drift: flaw}), service
		}
	})
	for o, flaw := range flaws {
		if lastUser[o] == "" {
			all = append(all, backend.Difference{Object: o.String(), Drift: flaw})
		}
	}
	slices.SortFunc(all, func(a, b backend.Difference) int {
		return cmp.Or(cmp.Compare(a.Service, b.Service), cmp.Compare(a.Object, b.Object))
	})
	return all
}

func (p *picture) wanted(e element) []netip.AddrPort {
	if l := p.lists[e]; l != nil {
		return l.want
	}
	return nil
}

func (p *picture) adoptLists(found map[element]placement) {
	for e := range found {
		if p.lists[e] == nil {
			p.lists[e] = &list{}
		}
	}
	p.unsettled = nil
	for e, l := range p.lists {
		if l.held = found[e]; len(l.want) == 0 || !l.held.fits(l.want) {
			p.unsettle(e)
		}
	}
}

func (p *picture) adoptTickets(found map[state.Name]tickets) {
	changed := map[state.Name]bool{}
	for service, theirs := range found {
		ours := p.tickets[service]
		for key, ticket := range theirs {
			if issued, wanted := ours[key]; wanted && issued != ticket {
				ours[key], changed[service] = ticket, true
			}
		}
	}
	for _, c := range p.chains {
		if changed[c.remembers.service] {
			p.measure(c)
		}
	}
}
