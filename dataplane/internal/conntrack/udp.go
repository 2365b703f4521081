package conntrack

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// maxRecheckTime ends the checks of a frontend whose flows keep coming back,
// as they do if the rules leave them untranslated on purpose.
const maxRecheckTime = 10 * time.Second

// sockets has the frontends that are suspect.
type sockets map[state.Socket]suspicion

type suspicion struct {
	since time.Time
	// opened says that the frontend may have flows that were never translated.
	opened bool
}

func (s sockets) has(socket state.Socket) bool { return !s[socket].since.IsZero() }

func (s sockets) add(socket state.Socket, latest suspicion) {
	s[socket] = suspicion{latest.since, latest.opened || s[socket].opened}
}

// filters returns what to ask the kernel for, so that staleUDP sees every flow that it could pick.
func (s sockets) filters() []filter {
	distinct := map[filter]bool{}
	for socket, why := range s {
		f := filter{protocol: state.UDP, port: socket.Port}
		// The kernel has had its comparison of IPv6 addresses the wrong way round.
		if socket.Addr.Is4() && !socket.Addr.IsUnspecified() {
			f.addr = socket.Addr
		}
		distinct[f] = true
		if why.opened && !socket.Addr.IsUnspecified() {
			f.reversed = true
			distinct[f] = true
		}
	}
	return slices.Collect(maps.Keys(distinct))
}

// cleanUDP scans as soon as a frontend is suspect, because its clients lose datagrams
// meanwhile. It scans again for packets that were in flight, and after a failure.
func (c *Cleaner) cleanUDP(ctx context.Context) {
	var due <-chan time.Time
	suspect := sockets{}
	for {
		select {
		case <-c.udpDue:
		case <-due:
		case <-ctx.Done():
			return
		}
		c.mu.Lock()
		for socket, why := range c.suspect {
			suspect.add(socket, why)
		}
		c.suspect = sockets{}
		c.mu.Unlock()

		began, hasNodePorts := time.Now(), c.nodePortTest()
		deleted, ok := c.scan(&c.udpTable, suspect.filters(), func(f flow) bool { return c.staleUDP(f, suspect, hasNodePorts) })
		took := time.Since(began)
		maps.DeleteFunc(suspect, func(_ state.Socket, why suspicion) bool {
			age := began.Sub(why.since)
			return ok && age >= inFlightTime && (deleted == 0 || age >= maxRecheckTime)
		})
		due = nil
		if len(suspect) > 0 {
			due = time.After(inFlightTime)
		}
		// Each scan walks the kernel's whole table, so under churn scans are spaced out.
		pause.For(ctx, min(4*took, inFlightTime))
	}
}

// staleUDP reports whether a flow must be deleted. It goes by the latest endpoints,
// which may be newer than the change that made the frontend suspect.
func (c *Cleaner) staleUDP(f flow, suspect sockets, hasNodePorts func(netip.Addr) bool) bool {
	exact, nodePort := c.dialled(f)
	reversed := state.Socket{Addr: f.origSrc.Addr(), Protocol: state.UDP, Port: f.origSrc.Port()}
	// A flow may have a NodePort's number and be for some other machine.
	atNodePort := (suspect.has(exact) || suspect.has(nodePort)) && hasNodePorts(exact.Addr)
	toSuspect := atNodePort || suspect.has(exact)
	if !toSuspect && !suspect.has(reversed) {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// After an untranslated flow is deleted, a reply that is still on its way creates
	// an entry in the reverse direction. The client's packets then match that entry.
	if port := c.ports[reversed]; port != nil && !serves(port, f.origSrc) {
		return true
	}
	if !toSuspect || serves(c.pending[exact], f.replySrc) || (atNodePort && serves(c.pending[nodePort], f.replySrc)) {
		return false
	}
	port := c.ports[exact]
	if port == nil && atNodePort {
		port = c.ports[nodePort]
	}
	if port == nil {
		return f.translated() // the frontend is gone, and so must be what it translated
	}
	return !serves(port, f.replySrc)
}
