package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Commit implements [backend.Backend].
func (b *Backend) Commit(ctx context.Context) error {
	if b.informed {
		err := b.write(ctx, false)
		if err == nil || b.informed || ctx.Err() != nil {
			return err
		}
		// Most likely somebody else changed the table. The caller must hear of a
		// flush, which has let flows begin untranslated.
		if intact, _ := b.Intact(ctx); !intact {
			return err
		}
		b.log.Warn("A write to nftables failed; reading the table and trying again", zap.Error(err))
	}
	if _, err := b.ReadBack(ctx, backend.Repair); err != nil {
		b.syncFailures.Inc()
		return err
	}
	err := b.write(ctx, true)
	if refusal := b.blame(err); refusal != nil {
		return refusal
	}
	return err
}

// write carries out the plan. If it fails part-way, the Backend is no longer informed.
func (b *Backend) write(ctx context.Context, singly bool) error {
	pl := b.picture.plan()
	if refusal := b.oversized(pl); refusal != nil {
		b.syncFailures.Inc()
		return refusal
	}
	w := &b.writer
	w.restart(ctx, singly)
	w.apply(b.picture, pl)
	if err := w.flush(); err != nil {
		b.informed = false
		b.syncFailures.Inc()
		return fmt.Errorf("writing nftables table %s: %w", tableName, err)
	}
	b.picture.settle(pl)

	// Nothing of ours leads to what is left, so Services are served whether or not
	// it goes. The next ReadBack finds it if it does not.
	w.sweep(pl)
	if err := w.flush(); err != nil {
		b.cleanupFailures.Inc()
		b.log.Warn("Could not delete unused nftables objects", zap.Error(err))
	}
	return nil
}

// apply orders the writes so that packets are served rightly between any two of them.
func (w *writer) apply(p *picture, pl *plan) {
	w.repair(pl.repairs)
	w.addElements(pl.in(hairpins))
	w.writeChains(p, pl.chains)
	for s := hairpins + 1; s < setCount; s++ {
		w.addElements(pl.in(s))
	}
	for s := range setCount {
		w.deleteElements(pl.in(setCount - 1 - s))
	}
	for _, a := range pl.aliens {
		w.step(elementRoom)
		w.deleteAlien(a)
	}
}

func (w *writer) repair(r repairs) {
	if r.misshapen != "" {
		w.deleteTable()
	}
	if r.absent || r.dormant || r.misshapen != "" {
		w.putTable()
	}
	if r.dormant {
		_ = w.flush() // the kernel adds no base chain in the transaction that wakes a table
	}
	for _, s := range r.missingSets {
		w.addSet(s)
	}
}

// writeChains commits new chains before anything in use leads to them. A packet
// sees the rules as they were when it arrived but the elements as they are now,
// so it could otherwise find a new firewall empty.
func (w *writer) writeChains(p *picture, edits []chainEdit) {
	var added, altered []chain
	for _, edit := range edits {
		if edit.Want.Exists && edit.Held.Exists {
			altered = append(altered, p.chains[edit.Key])
		} else if edit.Want.Exists {
			added = append(added, p.chains[edit.Key])
		}
	}
	fill := func(c chain) {
		w.step(chainRoom(c.name, p.contents.Want(c.name).Value))
		if c.hook != (hook{}) {
			w.putChain(c)
		}
		w.emptyChain(c.name)
		w.addRules(c.name, p.render(c, p.tickets[c.remembers.service]))
	}
	// Base chains come last, when all that they lead to is complete.
	isBase := func(c chain) bool { return c.hook != hook{} }
	inner := slices.DeleteFunc(slices.Clone(added), isBase)
	for _, c := range inner {
		w.step(chainMessage(c.name))
		w.putChain(c)
	}
	for _, c := range inner {
		fill(c)
	}
	if len(inner) > 0 {
		_ = w.flush() // the error stays in w.err
	}
	for _, c := range added {
		if isBase(c) {
			altered = append(altered, c)
		}
	}
	for _, c := range altered {
		fill(c)
	}
}

func (w *writer) addElements(members []memberEdit, lists []listMove) {
	for _, edit := range members {
		if edit.Want.Exists {
			if w.step(elementRoom); edit.Held.Exists {
				w.deleteElement(edit.Key, 0)
			}
			w.addMember(edit.Key, edit.Want.Value)
		}
	}
	for _, l := range lists {
		for _, f := range l.fills {
			if w.step(elementRoom); f.occupied {
				w.deleteElement(l.element, f.slot)
			}
			w.addEndpoint(l.element, f.slot, l.next.endpoints[f.endpoint])
		}
	}
}

func (w *writer) deleteElements(members []memberEdit, lists []listMove) {
	for _, edit := range members {
		if !edit.Want.Exists {
			w.step(elementRoom)
			w.deleteElement(edit.Key, 0)
		}
	}
	for _, l := range lists {
		for _, slot := range l.vacated {
			w.step(elementRoom)
			w.deleteElement(l.element, slot)
		}
	}
}

// sweep deletes unwanted chains and sets, which may refer to one another.
func (w *writer) sweep(pl *plan) {
	unwanted := slices.DeleteFunc(pl.chains, func(edit chainEdit) bool { return edit.Want.Exists })
	for _, edit := range unwanted {
		w.step(chainMessage(edit.Key))
		w.emptyChain(edit.Key)
	}
	for _, name := range pl.straySets {
		w.step(chainMessage(name))
		w.deleteSet(name)
	}
	for _, edit := range unwanted {
		w.step(chainMessage(edit.Key))
		w.deleteChain(edit.Key)
	}
}

// oversized refuses the Services that have a chain too long for one transaction.
func (b *Backend) oversized(pl *plan) backend.Refusal {
	faults := map[object]error{}
	for _, edit := range pl.chains {
		if err := b.conn.Reserve(chainRoom(edit.Key, edit.Want.Value)); errors.Is(err, unix.EMSGSIZE) {
			faults[object{chain: edit.Key}] = err
		}
	}
	return b.picture.refuse(faults)
}

// blame returns the Services at fault for a write that was sent singly, if the
// kernel objected to what they asked for rather than to its own state.
func (b *Backend) blame(err error) backend.Refusal {
	r, ok := errors.AsType[rejected](err)
	if !ok {
		return nil
	}
	faults := map[object]error{}
	for _, fault := range r.Rejection {
		switch fault.Errno {
		case unix.EINVAL, unix.ERANGE, unix.E2BIG, unix.ENAMETOOLONG, unix.EOVERFLOW, unix.EOPNOTSUPP:
			faults[r.subject(fault)] = fault.Errno
		}
	}
	return b.picture.refuse(faults)
}

// refuse returns nil unless every faulty object is some Service's.
func (p *picture) refuse(faults map[object]error) backend.Refusal {
	if len(faults) == 0 {
		return nil
	}
	refusal, owned := backend.Refusal{}, map[object]bool{}
	p.eachUser(func(service state.Name, o object) {
		if err := faults[o]; err != nil {
			refusal[service], owned[o] = fmt.Errorf("nftables %s: %w", o, err), true
		}
	})
	if len(owned) < len(faults) {
		return nil
	}
	return refusal
}
