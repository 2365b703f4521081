package ipvs

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"net/netip"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// report gathers differences.
type report []backend.Difference

// add notes an object once for each Service that needs it.
func (r *report) add(object string, drift backend.Drift, users ...state.Name) {
	if len(users) == 0 || drift == backend.Orphan {
		users = []state.Name{""}
	}
	for _, name := range users {
		*r = append(*r, backend.Difference{Service: name, Object: object, Drift: drift})
	}
}

func (r *report) addRules(drifted []xtables.Drifted) {
	for _, d := range drifted {
		r.add(d.String(), d.Drift)
	}
}

func (b *Backend) reportAddress(r *report, addr netip.Addr, drift backend.Drift) {
	r.add(fmt.Sprintf("address %s of %s", addr, linkName), drift, b.model.usersOf(member{ownAddresses, addrEntry(addr)})...)
}

func (b *Backend) reportEntry(r *report, m member, drift backend.Drift) {
	r.add(fmt.Sprintf("entry %s of ipset %s", m.entry, m.role.in(b.settings.Family).Name), drift, b.model.usersOf(m)...)
}

// ReadBack implements backend.Backend. A draining destination is no difference.
func (b *Backend) ReadBack(ctx context.Context, intent backend.Intent) (_ []backend.Difference, err error) {
	if intent == backend.Repair {
		defer func() { b.needsReadBack = err != nil }()
	}
	var r report
	linkAddrs, err := b.readAddresses()
	if err != nil {
		return nil, err
	}
	if b.kernel.link.index == 0 {
		r.add("link "+linkName, backend.Missing)
	}
	found, complete, err := b.readSets(&r, intent)
	if err != nil {
		return nil, err
	}
	if intent == backend.Repair {
		b.initialised = complete && b.kernel.link.ours
	}
	maps.DeleteFunc(linkAddrs, func(addr netip.Addr, _ struct{}) bool {
		return !found[ownAddresses].has(addrEntry(addr)) && !b.model.bound.Held(addr).Exists && !b.model.bound.Want(addr).Exists
	})
	for _, edit := range b.model.bound.Compare(linkAddrs, intent) {
		b.reportAddress(&r, edit.Key, edit.Drift())
	}
	if err := b.readServers(ctx, &r, found[ownServers], intent); err != nil {
		return nil, err
	}
	drifted, err := b.rules.ReadBack(ctx, intent)
	r.addRules(drifted)
	return r, err
}

// readAddresses tells the model of the other links' addresses, and returns those on ours.
func (b *Backend) readAddresses() (set[netip.Addr], error) {
	b.addrsChanged = false
	_, findErr := b.findLink()
	linkAddrs, otherAddrs, err := b.kernel.link.list(addressFamily(b.settings.Family))
	if err := errors.Join(findErr, err); err != nil {
		b.needsReadBack = true
		return nil, err
	}
	b.model.setOtherAddrs(otherAddrs)
	return linkAddrs, nil
}

func (b *Backend) readSets(r *report, intent backend.Intent) (found [roleCount]set[ipset.Entry], complete bool, err error) {
	complete = true
	for role := range roleCount {
		name := role.in(b.settings.Family).Name
		found[role], err = b.kernel.sets.List(name)
		if errors.Is(err, ipset.ErrNoSet) {
			r.add("ipset "+name, backend.Missing)
			complete = false
		} else if err != nil {
			return found, false, err
		}
		for _, edit := range b.model.sets[role].Compare(found[role], intent) {
			b.reportEntry(r, member{role, edit.Key}, edit.Drift())
		}
	}
	return found, complete, nil
}

// readServers asks for each server by its socket. A listing would skip entries
// whenever the other family changed the table under it.
func (b *Backend) readServers(ctx context.Context, r *report, recorded set[ipset.Entry], intent backend.Intent) error {
	owned, dirty, draining := maps.Clone(b.owned), set[state.Socket]{}, set[state.Socket]{}
	for entry := range recorded {
		owned.add(entry.Socket)
	}
	for socket := range owned {
		if b.model.servers[socket] != nil {
			continue
		}
		if exists, err := b.kernel.table.has(socket); err != nil {
			return err
		} else if exists {
			r.add("virtual server "+socket.String(), backend.Orphan)
		}
		dirty.add(socket)
	}
	for socket, s := range b.model.servers {
		before := len(*r)
		drains, err := b.readServer(r, socket, s)
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		if len(*r) > before || !owned.has(socket) {
			dirty.add(socket)
		} else if drains {
			draining.add(socket)
		}
	}
	if intent == backend.Repair {
		b.owned, b.model.dirty, b.draining = owned, dirty, draining
	}
	return nil
}

func (b *Backend) readServer(r *report, socket state.Socket, s *server) (drains bool, _ error) {
	config, exists, err := b.kernel.table.get(socket)
	if err != nil {
		return false, err
	}
	if !exists {
		r.add("virtual server "+socket.String(), backend.Missing, s.service.Name)
		return false, nil
	}
	if config != b.configOf(s) {
		r.add("virtual server "+socket.String(), backend.Altered, s.service.Name)
	}
	held, err := b.kernel.table.destinations(socket)
	if err != nil {
		return false, err
	}
	note := func(target netip.AddrPort, drift backend.Drift) {
		// Even an orphan is reported for the Service, because it takes the Service's connections.
		*r = append(*r, backend.Difference{
			Service: s.service.Name, Object: fmt.Sprintf("destination %s of virtual server %s", target, socket), Drift: drift,
		})
	}
	d := diffDestinations(socket.Protocol, held, s.targets())
	for _, target := range d.missing {
		note(target, backend.Missing)
	}
	for _, target := range d.altered {
		note(target, backend.Altered)
	}
	for _, orphan := range d.orphans {
		note(orphan.target, backend.Orphan)
	}
	return len(d.draining) > 0, nil
}

// Intact implements backend.Backend. Besides the iptables hooks, it looks for
// the link and for a few of the servers, the addresses and each ipset's entries.
func (b *Backend) Intact(ctx context.Context) (bool, error) {
	if b.committed {
		if intact, err := b.writesIntact(); !intact {
			return false, err
		}
	} else if intact, err := b.kernel.earlierRunIntact(); !intact {
		return false, err
	}
	return b.rules.Intact(ctx)
}

// earlierRunIntact reports whether an earlier run's link and servers are there.
func (k *kernel) earlierRunIntact() (bool, error) {
	if err := k.link.find(); err != nil || !k.link.ours {
		return false, err
	}
	ours, err := k.ourInventory()
	if err != nil {
		return false, err
	}
	return mostExist(maps.All(ours.servers), ours.servers.has, k.table.has)
}

func (b *Backend) writesIntact() (bool, error) {
	k, m := b.kernel, b.model
	if same, err := b.findLink(); !same {
		return false, err
	}
	intact, err := mostExist(maps.All(m.servers), func(socket state.Socket) bool { return !m.dirty.has(socket) }, k.table.has)
	if intact {
		intact, err = mostExist(m.bound.All(),
			func(addr netip.Addr) bool { return m.bound.Held(addr).Exists },
			func(addr netip.Addr) (bool, error) { return k.link.local(addr), nil })
	}
	for r := role(0); intact && r < roleCount; r++ {
		intact, err = mostExist(m.sets[r].All(),
			func(entry ipset.Entry) bool { return m.sets[r].Held(entry).Exists },
			func(entry ipset.Entry) (bool, error) { return k.sets.Has(r.in(k.family), entry) })
	}
	return intact, err
}

// findLink reports whether the link is still the one that was last seen. If it
// is not, our addresses went with the old one.
func (b *Backend) findLink() (same bool, _ error) {
	link := b.kernel.link
	before := link.index
	if err := link.find(); err != nil {
		return false, err
	}
	b.needsReadBack = b.needsReadBack || link.index != before
	return link.index == before && before != 0, nil
}

// mostExist checks up to three written objects, and reports whether at least half exist.
// That tells a flush from the loss of one object, which is left to ReadBack.
func mostExist[K, V any](objects iter.Seq2[K, V], written func(K) bool, exists func(K) (bool, error)) (bool, error) {
	const majority = 2
	var found, gone int
	for key := range objects {
		if !written(key) {
			continue
		}
		if ok, err := exists(key); err != nil {
			return false, err
		} else if ok {
			found++
		} else {
			gone++
		}
		if max(found, gone) == majority {
			break
		}
	}
	return found >= gone, nil
}
