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
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// report gathers differences.
type report []backend.Difference

// add notes an object once for each Service that needs it.
func (r *report) add(object string, flaw backend.Drift, users ...state.Name) {
	if len(users) == 0 || flaw == backend.Orphan {
		users = []state.Name{""}
	}
	for _, name := range users {
		*r = append(*r, backend.Difference{Service: name, Object: object, Drift: flaw})
	}
}

// ReadBack implements backend.Backend. A draining destination is no difference.
func (b *Backend) ReadBack(ctx context.Context, intent backend.Intent) ([]backend.Difference, error) {
	r, err := b.readBack(ctx, intent)
	if intent == backend.Repair {
		b.doubt = err != nil
	}
	return r, err
}

func (b *Backend) readBack(ctx context.Context, intent backend.Intent) (report, error) {
	var r report
	here, err := b.readAddresses()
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
		b.founded = complete && b.kernel.link.ours
	}
	maps.DeleteFunc(here, func(addr netip.Addr, _ struct{}) bool {
		return !found[ownAddresses].has(addrEntry(addr)) && !b.plan.bound.Held(addr).Exists && !b.plan.bound.Want(addr).Exists
	})
	for _, edit := range b.plan.bound.Compare(here, intent) {
		r.add(fmt.Sprintf("address %s of %s", edit.Key, linkName), edit.Drift(), b.plan.usersOf(member{ownAddresses, addrEntry(edit.Key)})...)
	}
	if err := b.readServers(ctx, &r, found[ownServers], intent); err != nil {
		return nil, err
	}
	flawed, err := b.rules.ReadBack(ctx, intent)
	for _, f := range flawed {
		r.add(f.String(), f.Drift)
	}
	return r, err
}

// readAddresses tells the plan of the other links' addresses, and returns ours.
func (b *Backend) readAddresses() (set[netip.Addr], error) {
	b.watch.changed(b.kernel.link.index) // the listing answers all notices so far
	_, findErr := b.findLink()
	here, elsewhere, err := b.kernel.link.list(addressFamily(b.settings.Family))
	if err = errors.Join(findErr, err); err != nil {
		b.doubt = true
		return nil, err
	}
	b.plan.yield(elsewhere)
	return here, nil
}

func (b *Backend) readSets(r *report, intent backend.Intent) (found [roleCount]set[ipset.Entry], complete bool, err error) {
	complete = true
	for role := range roleCount {
		name := role.in(b.settings.Family).Name
		if found[role], err = b.kernel.sets.List(name); errors.Is(err, ipset.ErrNoSet) {
			r.add("ipset "+name, backend.Missing)
			complete = false
		} else if err != nil {
			return found, false, err
		}
		for _, edit := range b.plan.sets[role].Compare(found[role], intent) {
			r.add(fmt.Sprintf("entry %s of ipset %s", edit.Key, name), edit.Drift(), b.plan.usersOf(member{role, edit.Key})...)
		}
	}
	return found, complete, nil
}

// readServers asks for each server by its socket. A listing would skip entries
// whenever the other family changed the table under it.
func (b *Backend) readServers(ctx context.Context, r *report, recorded set[ipset.Entry], intent backend.Intent) error {
	mine, dirty, draining := maps.Clone(b.mine), set[state.Socket]{}, set[state.Socket]{}
	for entry := range recorded {
		mine.add(entry.Socket)
	}
	for socket := range mine {
		if b.plan.servers[socket] != nil {
			continue
		}
		if exists, err := b.kernel.table.has(socket); err != nil {
			return err
		} else if exists {
			r.add("virtual server "+socket.String(), backend.Orphan)
		}
		dirty.add(socket)
	}
	for socket, s := range b.plan.servers {
		before := len(*r)
		drains, err := b.readServer(r, socket, s)
		if err = errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		if len(*r) > before || !mine.has(socket) {
			dirty.add(socket)
		} else if drains {
			draining.add(socket)
		}
	}
	if intent == backend.Repair {
		b.mine, b.plan.dirty, b.draining = mine, dirty, draining
	}
	return nil
}

func (b *Backend) readServer(r *report, socket state.Socket, s *server) (drains bool, _ error) {
	tuned, exists, err := b.kernel.table.get(socket)
	if err != nil {
		return false, err
	}
	if !exists {
		r.add("virtual server "+socket.String(), backend.Missing, s.service.Name)
		return false, nil
	}
	if tuned != b.tuning(s) {
		r.add("virtual server "+socket.String(), backend.Altered, s.service.Name)
	}
	held, err := b.kernel.table.destinations(socket)
	if err != nil {
		return false, err
	}
	note := func(target netip.AddrPort, flaw backend.Drift) {
		// Even a stray one takes this Service's connections.
		*r = append(*r, backend.Difference{
			Service: s.service.Name, Object: fmt.Sprintf("destination %s of virtual server %s", target, socket), Drift: flaw,
		})
	}
	d := compare(socket.Protocol, held, s.targets())
	for _, target := range d.missing {
		note(target, backend.Missing)
	}
	for _, target := range d.altered {
		note(target, backend.Altered)
	}
	for _, stray := range d.stray {
		note(stray.target, backend.Orphan)
	}
	return len(d.draining) > 0, nil
}

// Intact implements backend.Backend. Besides the iptables hooks, it looks for
// the link and for a few of the servers, the addresses and each ipset's entries.
func (b *Backend) Intact(context.Context) (bool, error) {
	if b.committed {
		if intact, err := b.writesSurvive(); !intact {
			return false, err
		}
	} else if intact, err := b.kernel.recordSurvives(); !intact {
		return false, err
	}
	return b.rules.Intact()
}

// recordSurvives reports whether an earlier run's link and servers are there.
func (k *kernel) recordSurvives() (bool, error) {
	if err := k.link.find(); err != nil || !k.link.ours {
		return false, err
	}
	servers, _, err := k.ourRecord()
	if err != nil {
		return false, err
	}
	return survives(maps.All(servers), servers.has, k.table.has)
}

func (b *Backend) writesSurvive() (bool, error) {
	k, p := b.kernel, b.plan
	if same, err := b.findLink(); !same {
		return false, err
	}
	intact, err := survives(maps.All(p.servers), func(socket state.Socket) bool { return !p.dirty.has(socket) }, k.table.has)
	if intact {
		intact, err = survives(p.bound.All(),
			func(addr netip.Addr) bool { return p.bound.Held(addr).Exists },
			func(addr netip.Addr) (bool, error) { return k.link.local(addr), nil })
	}
	for r := role(0); intact && r < roleCount; r++ {
		intact, err = survives(p.sets[r].All(),
			func(entry ipset.Entry) bool { return p.sets[r].Held(entry).Exists },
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
	b.doubt = b.doubt || link.index != before
	return link.index == before && before != 0, nil
}

// survives tells a flush from the loss of one object, which is left to ReadBack,
// by taking the best of three among those that were written.
func survives[K, V any](objects iter.Seq2[K, V], written func(K) bool, exists func(K) (bool, error)) (bool, error) {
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
