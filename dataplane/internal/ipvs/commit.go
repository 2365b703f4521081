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

// Drained destinations are looked for in a Commit that has no server to write, so
// that no change waits for it. After the longer gap, any Commit looks for them.
const (
	minDrainCheckGap = 2 * time.Second
	maxDrainCheckGap = time.Minute
)

func (b *Backend) Commit(ctx context.Context) error {
	if b.kubeProxyRuns() {
		b.needsReadBack = true
		return ErrKubeProxyRunning
	}
	refusal := backend.Refusal{}
	if err := b.commit(ctx, refusal); err != nil {
		b.needsReadBack = true
		return err
	}
	if len(refusal) > 0 {
		return refusal
	}
	b.committed = true
	return nil
}

// commit adds ipset entries, then rules, servers and addresses, and deletes in the
// reverse order. So no packet reaches a server before its rules and destinations
// exist, and a crash at any point leaves nothing that the ipsets do not list.
func (b *Backend) commit(ctx context.Context, refusal backend.Refusal) error {
	if err := b.refresh(ctx); err != nil {
		return err
	}
	if err := b.adopt(refusal); err != nil || len(refusal) > 0 {
		return err
	}
	if err := b.initialise(); err != nil {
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
		delete(b.owned, socket)
		delete(b.draining, socket)
	}
	for r := roleCount; r > 0; r-- {
		if err := b.editSet(r-1, backend.Orphan, b.kernel.sets.Delete); err != nil {
			return err
		}
	}
	return nil
}

// refresh reads the node's addresses if they have changed, and everything if it must.
func (b *Backend) refresh(ctx context.Context) (err error) {
	if !b.needsReadBack && b.addrsChanged {
		_, err = b.readAddresses()
	}
	if err == nil && b.needsReadBack {
		_, err = b.ReadBack(ctx, backend.Repair)
	}
	return err
}

// initialise makes the ipsets and the link.
func (b *Backend) initialise() error {
	if b.initialised {
		return nil
	}
	for r := range roleCount {
		if err := b.kernel.sets.Create(r.in(b.settings.Family)); err != nil {
			return err
		}
	}
	err := b.kernel.link.claim()
	b.initialised = err == nil
	return err
}

// editSet passes to write the pending entries of one ipset that have the given drift.
func (b *Backend) editSet(r role, drift backend.Drift, write func(ipset.Set, []ipset.Entry) error) error {
	var entries []ipset.Entry
	for _, edit := range b.model.sets[r].Pending() {
		if edit.Drift() == drift {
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
		b.model.sets[r].Settle(entry)
	}
	return nil
}

// writeServers writes the dirty virtual servers, and returns ours that are no longer wanted.
func (b *Backend) writeServers(ctx context.Context, refusal backend.Refusal) (gone []state.Socket, _ error) {
	dirty := b.model.dirty
	if gap := time.Since(b.lastDrainCheck); gap > maxDrainCheckGap || gap > minDrainCheckGap && len(dirty) == 0 {
		maps.Copy(dirty, b.draining)
		b.lastDrainCheck = time.Now()
	}
	refused := set[state.Socket]{}
	for socket := range dirty {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		s := b.model.servers[socket]
		if s == nil {
			if b.owned.has(socket) {
				gone = append(gone, socket)
			}
		} else if err := b.writeServer(socket, s); invalid(err) {
			refusal[s.service.Name] = err
			refused.add(socket)
		} else if err != nil {
			return nil, err
		}
	}
	b.model.dirty = refused
	return gone, nil
}

// invalid reports whether the kernel objects to the very thing that it was
// asked for, such as a multicast endpoint, rather than failing.
func invalid(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{unix.EINVAL, unix.ERANGE, unix.EADDRNOTAVAIL, unix.EAFNOSUPPORT}, errno)
}

func (b *Backend) configOf(s *server) serverConfig {
	return newServerConfig(b.settings.Family, b.options.scheduler(), s.service.Affinity)
}

// writeServer reads one virtual server and writes what differs. Draining has to
// read it anyway, so no copy of the kernel's destinations is kept.
func (b *Backend) writeServer(socket state.Socket, s *server) error {
	table := b.kernel.table
	var held []destination
	config, exists, err := table.get(socket)
	switch want := b.configOf(s); {
	case err != nil:
	case !exists:
		err = table.create(socket, want)
	case config != want:
		err = table.update(socket, want)
	}
	if err == nil && exists {
		held, err = table.destinations(socket)
	}
	if err != nil {
		return err
	}
	d := diffDestinations(socket.Protocol, held, s.targets())
	for _, target := range d.missing {
		if err := table.addDestination(socket, target); err != nil {
			return err
		}
	}
	for _, target := range d.altered {
		if err := table.setWeight(socket, target, 1); err != nil {
			return err
		}
	}
	return b.drain(socket, s, d)
}

// drain stops new connections to unwanted destinations, and deletes those that
// have none left to finish.
func (b *Backend) drain(socket state.Socket, s *server, d destinationDiff) error {
	table := b.kernel.table
	for _, orphan := range d.orphans {
		var err error
		if socket.Protocol == state.TCP {
			err = table.setWeight(socket, orphan.target, 0)
		} else {
			err = table.deleteDestination(socket, orphan.target)
		}
		if err != nil {
			return err
		}
	}
	if socket.Protocol == state.TCP && len(d.orphans) > 0 {
		// Count connections again, since one may have begun before the weight became zero.
		held, err := table.destinations(socket)
		if err != nil {
			return err
		}
		d = diffDestinations(socket.Protocol, held, s.targets())
	}
	delete(b.draining, socket)
	for _, draining := range d.draining {
		if draining.connections > 0 {
			b.draining.add(socket)
		} else if err := table.deleteDestination(socket, draining.target); err != nil {
			return err
		}
	}
	return nil
}

func (b *Backend) writeAddresses(ctx context.Context, refusal backend.Refusal) error {
	var latest netip.Addr
	for _, edit := range b.model.bound.Pending() {
		addr, write := edit.Key, b.kernel.link.unbind
		if edit.Want.Exists {
			write = b.kernel.link.bind
		}
		err := errors.Join(ctx.Err(), write(addr))
		if edit.Want.Exists && invalid(err) {
			for _, name := range b.model.usersOf(member{ownAddresses, addrEntry(addr)}) {
				refusal[name] = err
			}
			continue
		} else if err != nil {
			return err
		}
		b.model.bound.Settle(addr)
		if edit.Want.Exists {
			latest = addr
		}
	}
	if latest.Is6() {
		return b.kernel.link.awaitLocal(ctx, latest)
	}
	return nil
}
