package nftables

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Inspect implements [backend.Backend]. It works like an audit, but asks for each object by name.
func (b *Backend) Inspect(ctx context.Context, lock backend.Lock, service *state.Service) ([]backend.Difference, error) {
	family := b.inspector.family
	table, err := b.inspector.table()
	if found := (repairs{absent: errors.Is(err, unix.ENOENT), dormant: table.dormant}); found.absent || found.dormant {
		return found.differences(family), nil
	} else if err != nil {
		return nil, err
	}
	if err := lock.Acquire(ctx); err != nil {
		return nil, err
	}
	v, l := b.model.version(service.Name), b.model.layout
	lock.Release()

	s, objs := survey{b, lock, b.inspector, drifts{}}, v.objects()
	own := slices.Concat(objs.members, absentMembers(v.service, objs.members))
	shared := l.nodeObjects()
	for _, c := range slices.Concat(shared.chains, l.fixedObjects().chains, objs.chains) {
		if err == nil && objs.passThrough(c) {
			err = s.checkChain(ctx, c, func(edit chainEdit) error {
				s.drifts[object{chain: c.name}] = edit.Drift()
				return nil
			})
		}
	}
	if err == nil {
		err = s.inspectMembers(ctx, append(own, shared.members...))
	}
	for _, list := range objs.lists {
		if err == nil {
			err = s.inspectList(ctx, list.element)
		}
	}
	if errors.Is(err, errUnknown) {
		return nil, errors.New("the last write to nftables failed")
	} else if err != nil || len(s.drifts) == 0 {
		return nil, err
	}
	blame := newBlame(family, s.drifts)
	blame.consider(v)
	return blame.differences(), nil
}

// passThrough reports whether packets for these objects can reach a chain.
func (objs objects) passThrough(c chain) bool {
	if c.drawsFrom == nil {
		return true
	}
	for o := range objs.all {
		if o.set == c.drawsFrom {
			return true
		}
	}
	return false
}

// absentMembers returns the elements that would change what a Service's frontends do, and that it should not have.
func absentMembers(service *state.Service, wanted []member) (absent []member) {
	if service == nil {
		return nil
	}
	present := make(map[element]bool, len(wanted))
	for _, m := range wanted {
		present[m.element] = true
	}
	for _, port := range service.Ports {
		for _, frontend := range port.Frontends {
			for _, s := range sets {
				if e := (element{s, frontendKey(frontend)}); slices.Equal(s.key, classOf(frontend).frontends.key) && !present[e] {
					absent = append(absent, member{element: e})
				}
			}
		}
	}
	return absent
}

func (s survey) inspectMembers(ctx context.Context, members []member) error {
	seen := make(map[element]backend.Maybe[value], len(members))
	err := s.unlocked.lookUp(ctx, len(members), func(i int) element { return members[i].element }, func(i int, v value) {
		seen[members[i].element] = backend.Maybe[value]{Value: v, Exists: true}
	})
	if err != nil {
		return err
	}
	return backend.Each(ctx, s.lock, slices.Values(members), func(m member) (err error) {
		edit := memberEdit{Held: seen[m.element], Want: s.model.contents[m.set].members.Want(m.key)}
		if edit.Held != edit.Want {
			edit.Held, err = s.reader.member(ctx, m.element)
		}
		if err == nil && edit.Held != edit.Want {
			s.drifts[object{element: m.element}] = edit.Drift()
		}
		return err
	})
}

func (s survey) inspectList(ctx context.Context, list element) error {
	var seen []filledSlot
	var drifted bool
	var l slotList
	err := s.checkList(ctx, list, listing{}, func(slots []filledSlot) error {
		seen, drifted = slots, true
		return nil
	})
	err = cmp.Or(err, s.lock.Do(ctx, func() error {
		l = s.model.contents[list.set].list(list.key)
		return nil
	}))
	if drifted {
		l.held = placementOf(seen, l.want)
	}
	if err == nil && !l.held.fits(l.want) {
		s.drifts[object{element: list}] = l.held.moveTo(l.want).drift()
	}
	return err
}
