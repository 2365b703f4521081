package ipvs

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// errIncomplete ends an audit that finds the link or an ipset gone.
var errIncomplete = errors.New("the link or an ipset is missing")

// Audit implements backend.Backend. If the link or an ipset is gone, little else
// works, so it holds the lock for a whole ReadBack.
func (b *Backend) Audit(ctx context.Context, lock backend.Lock) ([]backend.Difference, error) {
	var r report
	err := b.audit(ctx, lock, &r)
	if errors.Is(err, errIncomplete) {
		err = lock.Do(ctx, func() (err error) {
			r, err = b.ReadBack(ctx, backend.Repair)
			return err
		})
	}
	return r, err
}

func (b *Backend) audit(ctx context.Context, lock backend.Lock, r *report) error {
	err := lock.Do(ctx, func() error {
		same, err := b.findLink()
		if err == nil && (!same || !b.kernel.link.ours) {
			return errIncomplete
		}
		return err
	})
	if err != nil {
		return err
	}
	var recorded [roleCount]set[ipset.Entry]
	for role := range roleCount {
		if recorded[role], err = b.auditSet(ctx, lock, r, role); err != nil {
			return err
		}
	}
	if err := b.auditAddresses(ctx, lock, r, recorded[ownAddresses]); err != nil {
		return err
	}
	if err := b.auditServers(ctx, lock, r, recorded[ownServers]); err != nil {
		return err
	}
	drifted, err := b.rules.Audit(ctx, lock)
	r.addRules(drifted)
	return err
}

// auditSet returns the entries that it found.
func (b *Backend) auditSet(ctx context.Context, lock backend.Lock, r *report, role role) (set[ipset.Entry], error) {
	in := role.in(b.settings.Family)
	listed, err := b.auditor.sets.List(in.Name)
	if errors.Is(err, ipset.ErrNoSet) {
		return nil, errIncomplete
	} else if err != nil {
		return nil, err
	}
	drift, err := b.model.sets[role].Audit(ctx, lock, listed, func(entry ipset.Entry) (backend.Maybe[struct{}], error) {
		exists, err := b.kernel.sets.Has(in, entry)
		return backend.Maybe[struct{}]{Exists: exists}, err
	})
	return listed, cmp.Or(err, backend.Each(ctx, lock, slices.Values(drift), func(edit backend.Edit[ipset.Entry, struct{}]) error {
		b.reportEntry(r, member{role, edit.Key}, edit.Drift())
		return nil
	}))
}

func (b *Backend) auditAddresses(ctx context.Context, lock backend.Lock, r *report, recorded set[ipset.Entry]) error {
	if err := b.auditor.link.find(); err != nil {
		return err
	}
	listed, _, err := b.auditor.link.list(addressFamily(b.settings.Family))
	if err != nil {
		return err
	}
	drift, err := b.model.bound.Audit(ctx, lock, listed, func(addr netip.Addr) (backend.Maybe[struct{}], error) {
		if held := b.model.bound.Held(addr); !held.Exists && !recorded.has(addrEntry(addr)) {
			return held, nil // it is another program's
		}
		return backend.Maybe[struct{}]{Exists: b.isBound(addr)}, nil
	})
	return cmp.Or(err, backend.Each(ctx, lock, slices.Values(drift), func(edit backend.Edit[netip.Addr, struct{}]) error {
		b.reportAddress(r, edit.Key, edit.Drift())
		return nil
	}))
}

// isBound asks for a route, because the kernel cannot look up one IPv4 address of a link.
func (b *Backend) isBound(addr netip.Addr) bool {
	return !b.model.otherAddrs.has(addr) && b.kernel.link.local(addr)
}

func (b *Backend) auditServers(ctx context.Context, lock backend.Lock, r *report, recorded set[ipset.Entry]) error {
	err := backend.Each(ctx, lock, maps.Keys(recorded), func(entry ipset.Entry) error {
		if b.model.servers[entry.Socket] != nil || b.model.dirty.has(entry.Socket) || !b.model.sets[ownServers].Held(entry).Exists {
			return nil
		}
		b.owned.add(entry.Socket)
		b.model.dirty.add(entry.Socket)
		return b.readOrphan(r, entry.Socket)
	})
	if err != nil {
		return err
	}
	sockets := func(yield func(state.Socket) bool) { maps.Keys(b.model.servers)(yield) }
	return backend.Each(ctx, lock, sockets, func(socket state.Socket) error {
		if b.model.dirty.has(socket) {
			return nil
		}
		before := len(*r)
		drains, err := b.readServer(r, socket, b.model.servers[socket])
		if len(*r) > before {
			b.model.dirty.add(socket)
		} else if drains {
			b.draining.add(socket)
		}
		return err
	})
}

func (b *Backend) Inspect(ctx context.Context, lock backend.Lock, service *state.Service) ([]backend.Difference, error) {
	var r report
	var sockets []state.Socket
	var members []member
	var chains []xtables.Chain
	err := lock.Do(ctx, func() error {
		for frontend := range serversOf(b.model.node, service) {
			sockets = appendSockets(sockets, b.model.node, frontend)
		}
		members = membersOf(b.model.node, service)
		chains = slices.Collect(maps.Keys(render(b.settings, b.model.node.Pods, nil)))
		return nil
	})
	if err == nil {
		err = backend.Each(ctx, lock, slices.Values(sockets), func(socket state.Socket) (err error) {
			if s := b.model.servers[socket]; s != nil && s.service.Name == service.Name {
				members = append(members, s.members(socket)...)
				_, err = b.readServer(&r, socket, s)
			}
			return err
		})
	}
	if err == nil {
		seen := set[member]{}
		err = backend.Each(ctx, lock, slices.Values(members), func(m member) error {
			if seen.has(m) {
				return nil
			}
			seen.add(m)
			return b.inspectMember(&r, m)
		})
	}
	if err != nil {
		return nil, err
	}
	drifted, err := b.rules.Inspect(ctx, lock, chains)
	r.addRules(drifted)
	return slices.DeleteFunc(r, func(d backend.Difference) bool { return d.Service != "" && d.Service != service.Name }), err
}

func (b *Backend) inspectMember(r *report, m member) error {
	if !b.model.sets[m.role].Want(m.entry).Exists {
		return nil
	}
	if m.role == ownAddresses && !b.isBound(m.entry.Addr) {
		b.reportAddress(r, m.entry.Addr, backend.Missing)
	}
	exists, err := b.kernel.sets.Has(m.role.in(b.settings.Family), m.entry)
	if err == nil && !exists {
		b.reportEntry(r, m, backend.Missing)
	}
	return err
}
