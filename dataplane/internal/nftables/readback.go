package nftables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

// resizeAttempts bounds the rereading of a set that the kernel is resizing.
const resizeAttempts = 10

// ReadBack implements [backend.Backend]. A missing table is one difference, not
// one for each object in it.
func (b *Backend) ReadBack(ctx context.Context, intent backend.Intent) ([]backend.Difference, error) {
	r := readBack{reader: b.reader, model: b.model, intent: intent, drifts: drifts{}, indexed: map[*set][]key{}}
	err := r.read(ctx)
	if err == nil && intent == backend.Repair && !b.adopted {
		err = r.adoptAffinity()
		b.adopted = err == nil
	}
	if intent == backend.Repair {
		b.needsReadBack, b.model.repairs = err != nil, r.found.repairs
	}
	if err != nil {
		return nil, fmt.Errorf("reading nftables table %s: %w", tableName, err)
	}
	differences := r.found.differences(b.reader.family)
	if r.found.void() || len(r.drifts) == 0 {
		return differences, nil
	}
	blame := newBlame(b.reader.family, r.drifts)
	for name := range b.model.services {
		blame.consider(b.model.version(name))
	}
	return append(differences, blame.differences()...), nil
}

// readBack compares the whole table with the model, one set at a time. Nothing may write meanwhile.
type readBack struct {
	reader reader
	model  *model
	intent backend.Intent

	found  structure
	drifts drifts
	// indexed has the frontends that were found in each set that is an index.
	indexed map[*set][]key
}

func (r *readBack) read(ctx context.Context) (err error) {
	if r.found, err = r.reader.structure(r.model.chains); err != nil {
		return err
	}
	if err := r.readChains(); err != nil {
		return err
	}
	for _, s := range sets {
		if r.found.void() {
			if r.intent == backend.Repair {
				r.model.contents[s].forget()
			}
			continue
		}
		var found listing
		if !slices.Contains(r.found.missingSets, s) {
			if found, err = r.list(ctx, s); err != nil {
				return err
			}
		}
		r.compare(s, found)
	}
	return nil
}

func (r *readBack) readChains() error {
	found := map[string]chainDigest{}
	for _, name := range r.found.orphanChains {
		found[name] = 0
	}
	for name, c := range r.model.chains {
		if r.found.void() {
			break
		}
		if held, err := r.reader.chain(c); err != nil {
			return err
		} else if held.Exists {
			found[name] = held.Value
		}
	}
	for _, edit := range r.model.digests.Compare(found, r.intent) {
		r.drifts[object{chain: edit.Key}] = edit.Drift()
	}
	return nil
}

func (r *readBack) list(ctx context.Context, s *set) (listing, error) {
	if s.index != nil {
		return r.scan(ctx, s)
	}
	for range resizeAttempts {
		found, err := r.reader.list(s)
		if err := errors.Join(err, ctx.Err()); err != nil || !found.repeats {
			return found, err
		}
	}
	return listing{}, fmt.Errorf("the kernel kept resizing %s while it was being read", s)
}

// scan reads the lists that the model knows of, and those that the set's index names.
func (r *readBack) scan(ctx context.Context, s *set) (found listing, err error) {
	c := r.model.contents[s]
	found.lists = map[key][]filledSlot{}
	for _, frontend := range slices.AppendSeq(slices.Clip(r.indexed[s.index]), maps.Keys(c.lists)) {
		if _, done := found.lists[frontend]; !done && err == nil {
			found.lists[frontend], err = r.reader.scan(ctx, element{s, frontend}, c.list(frontend).want.Len())
		}
	}
	return found, err
}

func (r *readBack) compare(s *set, found listing) {
	c := r.model.contents[s]
	for _, edit := range c.members.Compare(found.members, r.intent) {
		r.drifts[object{element: element{s, edit.Key}}] = edit.Drift()
		if edit.Drift() == backend.Orphan && edit.Key != "" && s.key[len(s.key)-1] == number {
			frontend, _ := edit.Key.cutNumber()
			r.indexed[s] = append(r.indexed[s], frontend)
		}
	}
	compareList := func(frontend key, l slotList) {
		var held placement
		if slots := found.lists[frontend]; len(slots) > 0 {
			held = placementOf(slots, l.want)
		}
		fits := held.fits(l.want)
		if !fits {
			r.drifts[object{element: element{s, frontend}}] = held.moveTo(l.want).drift()
		}
		switch {
		case r.intent != backend.Repair:
		case fits && !l.want.Empty():
			c.lists[frontend].held = held
		default:
			c.markDirty(frontend).held = held
		}
	}
	if r.intent == backend.Repair {
		c.dirty = nil
	}
	for frontend, l := range c.lists {
		compareList(frontend, *l)
	}
	for frontend := range found.lists {
		if c.lists[frontend] == nil {
			compareList(frontend, slotList{})
		}
	}
}

// adoptAffinity has the model take the kernel's IDs, which are then no drift.
func (r *readBack) adoptAffinity() error {
	if r.found.void() {
		return nil
	}
	inChains, err := r.reader.affinityInChains(r.found.orphanChains, r.model.services)
	if err != nil {
		return err
	}
	r.model.adoptAffinity(inChains)
	hasIDs := func(s *set) bool { return s == affinityEndpoints || s != nil && s.holds == aPriority }
	maps.DeleteFunc(r.drifts, func(o object, _ backend.Drift) bool { return hasIDs(o.set) })
	for s, c := range r.model.contents {
		if hasIDs(s) {
			for _, edit := range c.members.Pending() {
				r.drifts[object{element: element{s, edit.Key}}] = edit.Drift()
			}
		}
	}
	return nil
}
