package ipvs

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// ErrKubeProxyRunning is the error of a Commit while kube-proxy runs.
var ErrKubeProxyRunning = errors.New("kube-proxy is running on this node and would undo any change to IPVS: " +
	"Switchyard takes over once it has stopped")

// A sweep deletes the destinations that have drained. It waits for a Commit with
// no server to write, unless a stream of changes has put it off for too long.
const (
	shortestSweepGap = 2 * time.Second
	longestSweepGap  = time.Minute
)

// Commit implements backend.Backend.
func (b *Backend) Commit(ctx context.Context) error {
	if b.kubeProxyRuns() {
		b.doubt = true
		return ErrKubeProxyRunning
	}
	refusal := backend.Refusal{}
	if err := b.commit(ctx, refusal); err != nil {
		b.doubt = true
		return err
	}
	if len(refusal) > 0 {
		return refusal
	}
	b.committed = true
	return nil
}

// commit builds from the inside out and takes down from the outside in. So no
// packet reaches a server before its rules and destinations are there, and a
// crash at any point leaves nothing that the ipsets do not record.
func (b *Backend) commit(ctx context.Context, refusal backend.Refusal) error {
	if err := b.catchUp(ctx); err != nil {
		return err
	}
	if err := b.adopt(refusal); err != nil || len(refusal) > 0 {
		return err
	}
	if err := b.found(); err != nil {
		return err
	}
	for r := range serving {
		if err := b.editSet(r, backend.Missing, b.kernel.sets.Add); err != nil {
			return err
		}
	}
	if err := b.rules.Commit(ctx); err != nil {
		return err
	}
	gone, err := b.writeServers(ctx, refusal)
	if err != nil {
		return err
	}
	if err := b.writeAddresses(ctx, refusal); err != nil {
		return err
	}
	if err := b.editSet(serving, backend.Missing, b.kernel.sets.Add); err != nil {
		return err
	}
	for _, socket := range gone {
		if err := b.kernel.table.delete(socket); err != nil {
			return err
		}
		delete(b.mine, socket)
		delete(b.draining, socket)
	}
	for r := roleCount; r > 0; r-- {
		if err := b.editSet(r-1, backend.Orphan, b.kernel.sets.Delete); err != nil {
			return err
		}
	}
	return nil
}

// catchUp learns what has happened to the kernel behind our back.
func (b *Backend) catchUp(ctx context.Context) (err error) {
	if !b.doubt && b.watch.changed(b.kernel.link.index) {
		_, err = b.readAddresses()
	}
	if err == nil && b.doubt {
		_, err = b.ReadBack(ctx, backend.Repair)
	}
	return err
}

// found makes the ipsets and the link.
func (b *Backend) found() error {
	if b.founded {
		return nil
	}
	for r := range roleCount {
		if err := b.kernel.sets.Create(r.in(b.settings.Family)); err != nil {
			return err
		}
	}
	err := b.kernel.link.claim()
	b.founded = err == nil
	return err
}

// editSet writes the entries of one ipset that have a flaw.
func (b *Backend) editSet(r role, flaw backend.Drift, write func(ipset.Set, []ipset.Entry) error) error {
	var entries []ipset.Entry
	for _, edit := range b.plan.sets[r].Pending() {
		if edit.Drift() == flaw {
			entries = append(entries, edit.Key)
		}
	}
	if len(entries) == 0 {
		return nil
	}
	if err := write(r.in(b.settings.Family), entries); err != nil {
		return err
	}
	for _, entry := range entries {
		b.plan.sets[r].Settle(entry)
	}
	return nil
}

// writeServers puts the wanted virtual servers right, and returns ours that are
// no longer wanted.
func (b *Backend) writeServers(ctx context.Context, refusal backend.Refusal) (gone []state.Socket, _ error) {
	dirty := b.plan.dirty
	if gap := time.Since(b.swept); gap > longestSweepGap || gap > shortestSweepGap && len(dirty) == 0 {
		maps.Copy(dirty, b.draining)
		b.swept = time.Now()
	}
	refused := set[state.Socket]{}
	for socket := range dirty {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		s := b.plan.servers[socket]
		if s == nil {
			if b.mine.has(socket) {
				gone = append(gone, socket)
			}
		} else if err := b.writeServer(socket, s); invalid(err) {
			refusal[s.service.Name] = err
			refused.add(socket)
		} else if err != nil {
			return nil, err
		}
	}
	b.plan.dirty = refused
	return gone, nil
}

// invalid reports whether the kernel objects to the very thing that it was
// asked for, such as a multicast endpoint, rather than failing.
func invalid(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{unix.EINVAL, unix.ERANGE, unix.EADDRNOTAVAIL, unix.EAFNOSUPPORT}, errno)
}

func (b *Backend) tuning(s *server) tuning {
	return tune(b.settings.Family, b.options.scheduler(), s.service.Affinity)
}

// writeServer reads one virtual server and writes what differs. Draining has to
// read it anyway, so no copy of the kernel's destinations is kept.
func (b *Backend) writeServer(socket state.Socket, s *server) error {
	table := b.kernel.table
	var held []destination
	tuned, exists, err := table.get(socket)
	switch want := b.tuning(s); {
	case err != nil:
	case !exists:
		err = table.create(socket, want)
	case tuned != want:
		err = table.retune(socket, want)
	}
	if err == nil && exists {
		held, err = table.destinations(socket)
	}
	if err != nil {
		return err
	}
	d := compare(socket.Protocol, held, s.targets())
	for _, target := range d.missing {
		if err := table.add(socket, target); err != nil {
			return err
		}
	}
	for _, target := range d.altered {
		if err := table.weigh(socket, target, 1); err != nil {
			return err
		}
	}
	return b.retire(socket, s, d)
}

// retire stops new connections to unwanted destinations, and deletes those that
// have none left to finish.
func (b *Backend) retire(socket state.Socket, s *server, d difference) error {
	table := b.kernel.table
	for _, stray := range d.stray {
		var err error
		if socket.Protocol == state.TCP {
			err = table.weigh(socket, stray.target, 0)
		} else {
			err = table.drop(socket, stray.target)
		}
		if err != nil {
			return err
		}
	}
	if socket.Protocol == state.TCP && len(d.stray) > 0 {
		// Only a count taken at zero weight cannot miss a new connection.
		held, err := table.destinations(socket)
		if err != nil {
			return err
		}
		d = compare(socket.Protocol, held, s.targets())
	}
	delete(b.draining, socket)
	for _, draining := range d.draining {
		if draining.connections > 0 {
			b.draining.add(socket)
		} else if err := table.drop(socket, draining.target); err != nil {
			return err
		}
	}
	return nil
}

func (b *Backend) writeAddresses(ctx context.Context, refusal backend.Refusal) error {
	var latest netip.Addr
	for _, edit := range b.plan.bound.Pending() {
		addr, write := edit.Key, b.kernel.link.unbind
		if edit.Want.Exists {
			write = b.kernel.link.bind
		}
		if err := errors.Join(ctx.Err(), write(addr)); edit.Want.Exists && invalid(err) {
			for _, name := range b.plan.usersOf(member{ownAddresses, addrEntry(addr)}) {
				refusal[name] = err
			}
			continue
		} else if err != nil {
			return err
		}
		b.plan.bound.Settle(addr)
		if edit.Want.Exists {
			latest = addr
		}
	}
	if latest.Is6() {
		return b.kernel.link.awaitLocal(ctx, latest)
	}
	return nil
}
