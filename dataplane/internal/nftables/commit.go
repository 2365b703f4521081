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

func (b *Backend) Commit(ctx context.Context) error {
	if !b.needsReadBack {
		err := b.write(ctx, false)
		if err == nil || !b.needsReadBack || ctx.Err() != nil {
			return err
		}
		// Most likely another program changed the table. If it was flushed, the caller
		// must get the error, because flows have begun untranslated in the meantime.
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
	if refusal := b.refuseRejected(err); refusal != nil {
		return refusal
	}
	return err
}

// write sends all that differs. After a failure the kernel may hold any part of it.
func (b *Backend) write(ctx context.Context, onePerMessage bool) error {
	pl := b.model.plan()
	if refusal := b.refuseOversized(pl); refusal != nil {
		b.syncFailures.Inc()
		return refusal
	}
	w := &b.writer
	w.ctx, w.err, w.onePerMessage = ctx, nil, onePerMessage
	w.apply(b.model, pl)
	if err := w.flush(); err != nil {
		b.needsReadBack = true
		b.syncFailures.Inc()
		return fmt.Errorf("writing nftables table %s: %w", tableName, err)
	}
	b.model.markWritten(pl)

	// No rule of ours leads to the unused objects, so failing to delete them harms no
	// Service. The next ReadBack finds any that remain.
	w.deleteUnused(pl)
	if err := w.flush(); err != nil {
		b.cleanupFailures.Inc()
		b.log.Warn("Could not delete unused nftables objects", zap.Error(err))
	}
	return nil
}

// apply orders the writes so that packets are served correctly between any two of them.
func (w *writer) apply(m *model, pl *plan) {
	w.repair(pl.repairs)
	w.addElements(pl.elements[hairpins])
	w.writeChains(m, pl.chains)
	for s := hairpins + 1; s < setCount; s++ {
		w.addElements(pl.elements[s])
	}
	for _, edits := range slices.Backward(pl.elements[:]) {
		w.deleteElements(edits)
	}
	for _, e := range pl.foreign {
		w.makeRoom(elementRoom)
		w.deleteForeign(e)
	}
}

func (w *writer) repair(r repairs) {
	if r.incompatible != "" {
		w.deleteTable()
	}
	if r.absent || r.dormant || r.incompatible != "" {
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
func (w *writer) writeChains(m *model, edits []chainEdit) {
	var added, addedBase, altered []chain
	for _, edit := range edits {
		switch c := m.chains[edit.Key]; {
		case !edit.Want.Exists:
		case edit.Held.Exists:
			altered = append(altered, c)
		case c.hook != hook{}:
			addedBase = append(addedBase, c)
		default:
			added = append(added, c)
		}
	}
	fill := func(c chain) {
		w.makeRoom(chainRoom(c.name, m.digests.Want(c.name).Value))
		if c.hook != (hook{}) {
			w.putChain(c)
		}
		w.emptyChain(c.name)
		w.addRules(c.name, m.render(c, m.affinityIDs[c.affinityPort.service]))
	}
	for _, c := range added {
		w.makeRoom(chainMessage(c.name))
		w.putChain(c)
	}
	for _, c := range added {
		fill(c)
	}
	if len(added) > 0 {
		_ = w.flush() // the error stays in w.err
	}
	// New base chains come last, when all that they lead to is complete.
	for _, c := range slices.Concat(altered, addedBase) {
		fill(c)
	}
}

func (w *writer) addElements(edits elementEdits) {
	for _, edit := range edits.members {
		if edit.Want.Exists {
			w.makeRoom(elementRoom)
			if edit.Held.Exists {
				w.deleteElement(edit.Key, 0)
			}
			w.addMember(edit.Key, edit.Want.Value)
		}
	}
	for _, l := range edits.lists {
		for _, f := range l.fills {
			w.makeRoom(elementRoom)
			if f.occupied {
				w.deleteElement(l.element, f.slot)
			}
			w.addEndpoint(l.element, f.slot, l.next.endpoints[f.endpoint])
		}
	}
}

func (w *writer) deleteElements(edits elementEdits) {
	for _, edit := range edits.members {
		if !edit.Want.Exists {
			w.makeRoom(elementRoom)
			w.deleteElement(edit.Key, 0)
		}
	}
	for _, l := range edits.lists {
		for _, slot := range l.vacated {
			w.makeRoom(elementRoom)
			w.deleteElement(l.element, slot)
		}
	}
}

// deleteUnused empties chains before it deletes anything, because unused chains
// and sets may refer to one another.
func (w *writer) deleteUnused(pl *plan) {
	unwanted := slices.DeleteFunc(pl.chains, func(edit chainEdit) bool { return edit.Want.Exists })
	for _, edit := range unwanted {
		w.makeRoom(chainMessage(edit.Key))
		w.emptyChain(edit.Key)
	}
	for _, name := range pl.orphanSets {
		w.makeRoom(chainMessage(name))
		w.deleteSet(name)
	}
	for _, edit := range unwanted {
		w.makeRoom(chainMessage(edit.Key))
		w.deleteChain(edit.Key)
	}
}

// refuseOversized refuses the Services that have a chain too long for one transaction.
func (b *Backend) refuseOversized(pl *plan) backend.Refusal {
	faults := map[object]error{}
	for _, edit := range pl.chains {
		if err := b.conn.Reserve(chainRoom(edit.Key, edit.Want.Value)); errors.Is(err, unix.EMSGSIZE) {
			faults[object{chain: edit.Key}] = err
		}
	}
	return b.model.refuse(faults)
}

// refuseRejected refuses the Services whose objects the kernel called invalid. The
// write must have had one element per message, so that each error names its object.
func (b *Backend) refuseRejected(err error) backend.Refusal {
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
	return b.model.refuse(faults)
}

// refuse returns the Services that use the faulty objects. It returns nil if some
// object is used by no Service, because isolating Services would then not help.
func (m *model) refuse(faults map[object]error) backend.Refusal {
	if len(faults) == 0 {
		return nil
	}
	refusal, owned := backend.Refusal{}, map[object]bool{}
	m.eachUser(func(service state.Name, o object) {
		if err := faults[o]; err != nil {
			refusal[service] = fmt.Errorf("nftables %s: %w", o, err)
			owned[o] = true
		}
	})
	if len(owned) < len(faults) {
		return nil
	}
	return refusal
}
