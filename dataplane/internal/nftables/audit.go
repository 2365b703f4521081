package nftables

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// An audit reads the table on a socket of its own, while writes go on. What it reads may
// therefore be out of date. Wherever that disagrees with the model, it takes the lock and
// looks again at that one object. Only what it finds then is drift.

// errUnknown ends an audit after a failed write, when the model cannot say what the kernel holds.
var errUnknown = errors.New("the table must be read back")

// maxSuspects bounds the slots of one list that are looked at again.
const maxSuspects = 64

// survey is one audit, or one inspection.
type survey struct {
	*Backend
	lock backend.Lock
	// unlocked is the survey's own socket.
	unlocked reader
	drifts   drifts
}

// Audit implements [backend.Backend]. If sets or chains have come or gone, as they do
// only when someone edits the table, it holds the lock for a whole ReadBack.
func (b *Backend) Audit(ctx context.Context, lock backend.Lock) (differences []backend.Difference, err error) {
	var chains []chain
	err = lock.Do(ctx, func() error {
		found, err := b.reader.structure(b.model.chains)
		if err == nil && len(found.differences(b.reader.family))+len(found.orphanChains) > 0 {
			differences, err = b.ReadBack(ctx, backend.Repair)
		} else {
			chains = slices.Collect(maps.Values(b.model.chains))
		}
		return err
	})
	if err != nil || chains == nil {
		return differences, err
	}
	s := survey{b, lock, b.auditor, drifts{}}
	if err = s.audit(ctx, chains); errors.Is(err, errUnknown) {
		err = nil
	}
	if len(s.drifts) == 0 {
		return nil, err
	}
	blame := newBlame(b.reader.family, s.drifts)
	err = cmp.Or(err, backend.Each(ctx, lock, maps.Keys(b.model.services), func(name state.Name) error {
		blame.consider(b.model.version(name))
		return nil
	}))
	return blame.differences(), err
}

func (s survey) audit(ctx context.Context, chains []chain) error {
	for _, c := range chains {
		err := s.checkChain(ctx, c, func(edit chainEdit) {
			if edit.Held != s.model.digests.Held(c.name) {
				s.model.digests.Believe(c.name, edit.Held)
				s.drifts[object{chain: c.name}] = edit.Drift()
			}
		})
		if err != nil {
			return err
		}
	}
	for _, in := range sets {
		if err := s.auditSet(ctx, in); err != nil {
			return err
		}
	}
	return nil
}

// checkChain calls differs, with the lock held, if a chain is wanted and is not as it should be.
func (s survey) checkChain(ctx context.Context, c chain, differs func(chainEdit)) error {
	seen, err := s.unlocked.chain(c)
	if err != nil {
		return err
	}
	return s.lock.Do(ctx, func() error {
		want := s.model.digests.Want(c.name)
		if !want.Exists || seen == want {
			return nil
		}
		held, err := s.reader.chain(s.model.chains[c.name])
		// The reader cannot recognise an earlier version of ours that is about to be replaced.
		if believed := s.model.digests.Held(c.name); held.Exists && held.Value == 0 && believed.Exists && believed != want {
			held = believed
		}
		if err = cmp.Or(err, s.known()); err == nil && held != want {
			differs(chainEdit{Key: c.name, Held: held, Want: want})
		}
		return err
	})
}

func (s survey) known() error {
	if s.needsReadBack {
		return errUnknown
	}
	return nil
}

func (s survey) auditSet(ctx context.Context, in *set) (err error) {
	c := s.model.contents[in]
	var seen listing
	if in.index == nil {
		if seen, err = s.unlocked.list(in); err != nil {
			return err
		}
	}
	edits, err := c.members.Audit(ctx, s.lock, seen.members, func(k key) (backend.Maybe[value], error) {
		held, err := s.reader.member(ctx, element{in, k})
		return held, cmp.Or(err, s.known())
	})
	for _, edit := range edits {
		s.drifts[object{element: element{in, edit.Key}}] = edit.Drift()
	}
	frontends := slices.Collect(maps.Keys(seen.lists))
	err = cmp.Or(err, backend.Each(ctx, s.lock, maps.Keys(c.lists), func(frontend key) error {
		if seen.lists[frontend] == nil {
			frontends = append(frontends, frontend)
		}
		return nil
	}))
	for _, frontend := range frontends {
		if err != nil {
			break
		}
		list := element{in, frontend}
		err = s.checkList(ctx, list, seen, func(l slotList) {
			c.markDirty(frontend).held = l.held
			s.drifts[object{element: list}] = l.held.moveTo(l.want).drift()
		})
	}
	return err
}

// checkList calls drifted, with the lock held, if a list is not as it is believed to be.
// It passes the list as it really is. It scans the list unless seen is a listing of its set.
func (s survey) checkList(ctx context.Context, list element, seen listing, drifted func(slotList)) error {
	c := s.model.contents[list.set]
	var before slotList
	err := s.lock.Do(ctx, func() error {
		before = c.list(list.key)
		return nil
	})
	slots := seen.lists[list.key]
	if err == nil && seen.lists == nil {
		slots, err = s.unlocked.scan(ctx, list, len(before.held.slots))
	}
	suspects := before.held.disagreements(slots)
	if err != nil || len(suspects) == 0 {
		return err
	}
	suspects = slices.Sorted(slices.Values(suspects[:min(len(suspects), maxSuspects)]))
	return s.lock.Do(ctx, func() error {
		l := c.list(list.key)
		now, err := s.reader.slots(ctx, list, len(suspects), func(i int) uint32 { return suspects[i] })
		if err = cmp.Or(err, s.known()); err != nil || len(l.held.only(suspects).disagreements(now)) == 0 {
			return err
		}
		rest, err := s.reader.scan(ctx, list, max(len(l.held.slots), l.want.Len()))
		if err == nil {
			drifted(slotList{l.want, placementOf(distinctSlots(append(rest, now...)), l.want)})
		}
		return err
	})
}
