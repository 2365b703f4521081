package nftables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

func (b *Backend) Commit(ctx context.Context) error {
	if len(b.model.oversized) > 0 {
		b.syncFailures.Inc()
		return maps.Clone(b.model.oversized)
	}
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
	w := &b.writer
	w.ctx, w.err, w.onePerMessage = ctx, nil, onePerMessage
	b.apply(pl)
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
// Chains that are in use change once the elements that they look up are there. So a table
// in an earlier layout keeps working until this one can take over.
func (b *Backend) apply(pl *plan) {
	w := &b.writer
	var unused, inUse []chain
	for _, edit := range pl.chains {
		switch c := b.model.chains[edit.Key]; {
		case !edit.Want.Exists:
		case edit.Held.Exists:
			inUse = slices.Insert(inUse, 0, c)
		case c.hook != hook{}:
			inUse = append(inUse, c) // a new base chain comes last, when all that it leads to is complete
		default:
			unused = append(unused, c)
		}
	}
	w.repair(pl.repairs)
	w.addChains(unused, &b.model.scratch)
	w.addElements(pl.inner)
	if slices.Contains(pl.orphanSets, formerClients) {
		if err := w.copyFormerClients(); err != nil {
			b.log.Warn("Could not keep the session affinity of earlier clients", zap.Error(err))
		}
	}
	for _, c := range inUse {
		w.fillChain(c, &b.model.scratch)
	}
	w.addElements(pl.frontends)
	for _, edits := range slices.Backward(pl.elements()) {
		w.deleteElements(edits)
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

// addChains commits new chains before anything in use leads to them. A packet
// sees the rules as they were when it arrived but the elements as they are now,
// so it could otherwise follow a verdict to a chain that seems empty.
func (w *writer) addChains(chains []chain, scratch *rules) {
	for _, c := range chains {
		w.makeRoom(chainMessage(c.name))
		w.putChain(c)
	}
	for _, c := range chains {
		w.fillChain(c, scratch)
	}
	if len(chains) > 0 {
		_ = w.flush() // the error stays in w.err
	}
}

// fillChain replaces a chain's rules. That takes one transaction for any chain
// but affinity's longest, which packets can do without for a moment.
func (w *writer) fillChain(c chain, scratch *rules) {
	rendered := scratch.of(c)
	w.makeRoom((scratch.count+4)*chainMessage(c.name) + len(rendered))
	if c.hook != (hook{}) {
		w.putChain(c)
	}
	w.emptyChain(c.name)
	for rule := range rendered.Values() {
		w.makeRoom(chainMessage(c.name) + len(rule))
		w.addRule(c.name, rule)
	}
}

func (w *writer) addElements(all []setEdits) {
	for _, edits := range all {
		for _, edit := range edits.members {
			if edit.Want.Exists {
				w.putElement(element{edits.set, edit.Key}, "", edit.Want.Value, edit.Held.Exists)
			}
		}
		for _, l := range edits.lists {
			for _, f := range l.fills {
				w.putElement(element{edits.set, l.frontend}, numberKey(f.slot), endpointValue(l.next.endpoints.At(int(f.endpoint))), f.occupied)
			}
		}
	}
}

func (w *writer) deleteElements(edits setEdits) {
	unwanted := func(edit memberEdit) bool { return !edit.Want.Exists }
	if edits.set.lingers && slices.ContainsFunc(edits.members, unwanted) {
		_ = w.flush() // the error stays in w.err
	}
	for _, edit := range edits.members {
		if unwanted(edit) {
			w.makeRoom(elementRoom)
			w.deleteElement(element{edits.set, edit.Key}, "")
		}
	}
	for _, l := range edits.lists {
		for _, slot := range l.vacated {
			w.makeRoom(elementRoom)
			w.deleteElement(element{edits.set, l.frontend}, numberKey(slot))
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
	if len(pl.orphanSets) > 0 {
		// On older kernels a deleted map keeps hold of its chains until the commit.
		_ = w.flush() // the error stays in w.err
	}
	for _, edit := range unwanted {
		w.makeRoom(chainMessage(edit.Key))
		w.deleteChain(edit.Key)
	}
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
	for name := range m.services {
		for o := range m.version(name).objects().all {
			if err := faults[o]; err != nil {
				refusal[name] = fmt.Errorf("nftables %s: %w", o.describe(m.layout.family), err)
				owned[o] = true
			}
		}
	}
	if len(owned) < len(faults) {
		return nil
	}
	return refusal
}
