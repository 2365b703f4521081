package nftables

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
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
	// drifts is what an inspection has found.
	drifts drifts
}

func (b *Backend) Audit(ctx context.Context, lock backend.Lock) error {
	var chains []chain
	err := lock.Do(ctx, func() error {
		chains = slices.Collect(maps.Values(b.model.chains))
		found, err := b.reader.structure(b.model.chains)
		if err == nil && len(found.differences(b.reader.family))+len(found.orphanChains) > 0 {
			return backend.ErrDrift
		}
		return err
	})
	s := survey{Backend: b, lock: lock, unlocked: b.auditor}
	for _, c := range chains {
		if err == nil {
			err = s.checkChain(ctx, c, func(edit chainEdit) error {
				if edit.Held != b.model.digests.Held(c.name) {
					return backend.ErrDrift
				}
				return nil
			})
		}
	}
	for _, in := range sets {
		if err == nil {
			err = s.auditSet(ctx, in)
		}
	}
	if errors.Is(err, errUnknown) {
		return nil // the next write reads everything back
	}
	return err
}

// checkChain calls differs, with the lock held, if a chain is wanted and is not as it should be.
func (s survey) checkChain(ctx context.Context, c chain, differs func(chainEdit) error) error {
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
			return differs(chainEdit{Key: c.name, Held: held, Want: want})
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
	err = c.members.Audit(ctx, s.lock, seen.members, func(k key) (backend.Maybe[value], error) {
		held, err := s.reader.member(ctx, element{in, k})
		return held, cmp.Or(err, s.known())
	})
	if err != nil {
		return err
	}
	frontends := slices.Collect(maps.Keys(seen.lists))
	err = backend.Each(ctx, s.lock, maps.Keys(c.lists), func(frontend key) error {
		if seen.lists[frontend] == nil {
			frontends = append(frontends, frontend)
		}
		return nil
	})
	for _, frontend := range frontends {
		if err == nil {
			err = s.checkList(ctx, element{in, frontend}, seen, func([]filledSlot) error { return backend.ErrDrift })
		}
	}
	return err
}

// checkList calls drifted, with the lock held, if a list is not as it is believed to be.
// It passes the slots that it saw. It scans the list unless seen is a listing of its set.
func (s survey) checkList(ctx context.Context, list element, seen listing, drifted func([]filledSlot) error) error {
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
		return drifted(slots)
	})
}
