package ipvs

import (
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

func (b *Backend) Audit(ctx context.Context, lock backend.Lock) error {
	err := lock.Do(ctx, func() error {
		same, err := b.findLink()
		if err == nil && (!same || !b.kernel.link.ours) {
			return backend.ErrDrift
		}
		return err
	})
	for role := range roleCount {
		if err == nil {
			err = b.auditSet(ctx, lock, role)
		}
	}
	for _, audit := range []func(context.Context, backend.Lock) error{b.auditAddresses, b.auditServers, b.rules.Audit} {
		if err == nil {
			err = audit(ctx, lock)
		}
	}
	return err
}

func (b *Backend) auditSet(ctx context.Context, lock backend.Lock, role role) error {
	in := role.in(b.settings.Family)
	listed, err := b.auditor.sets.List(in.Name)
	if errors.Is(err, ipset.ErrNoSet) {
		return backend.ErrDrift
	} else if err != nil {
		return err
	}
	return b.model.sets[role].Audit(ctx, lock, listed, func(entry ipset.Entry) (backend.Maybe[struct{}], error) {
		exists, err := b.kernel.sets.Has(in, entry)
		return backend.Maybe[struct{}]{Exists: exists}, err
	})
}

// auditAddresses and auditServers look for no strays. Any of ours would have shown in its ipset.
func (b *Backend) auditAddresses(ctx context.Context, lock backend.Lock) error {
	if err := b.auditor.link.find(); err != nil {
		return err
	}
	listed, _, err := b.auditor.link.list(addressFamily(b.settings.Family))
	if err != nil {
		return err
	}
	return b.model.bound.Audit(ctx, lock, listed, func(addr netip.Addr) (backend.Maybe[struct{}], error) {
		return backend.Maybe[struct{}]{Exists: b.model.bound.Held(addr).Exists && b.isBound(addr)}, nil
	})
}

// isBound asks for a route, because the kernel cannot look up one IPv4 address of a link.
func (b *Backend) isBound(addr netip.Addr) bool {
	return !b.model.otherAddrs.has(addr) && b.kernel.link.local(addr)
}

func (b *Backend) auditServers(ctx context.Context, lock backend.Lock) error {
	return backend.Each(ctx, lock, maps.Keys(b.model.servers), func(socket state.Socket) error {
		if b.model.dirty.has(socket) {
			return nil
		}
		var r report
		drains, err := b.readServer(&r, socket, b.model.servers[socket])
		if len(r) > 0 {
			return backend.ErrDrift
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
		chains = slices.Collect(maps.Keys(render(b.settings, b.model.node, nil)))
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
