package conntrack

import (
	"context"
	"maps"
	"net/netip"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// maxRecheckTime ends the checks of a frontend whose flows keep coming back,
// as they do if the rules leave them untranslated on purpose.
const maxRecheckTime = 10 * time.Second

// sockets has, for each frontend, the time at which it became suspect.
type sockets map[state.Socket]time.Time

func (s sockets) has(socket state.Socket) bool { return !s[socket].IsZero() }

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
		maps.Copy(suspect, c.suspect)
		c.suspect = sockets{}
		c.mu.Unlock()

		began, hasNodePorts := time.Now(), c.nodePortTest()
		deleted, ok := c.scan(state.UDP, func(f flow) bool { return c.staleUDP(f, suspect, hasNodePorts) })
		took := time.Since(began)
		maps.DeleteFunc(suspect, func(_ state.Socket, since time.Time) bool {
			age := began.Sub(since)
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
