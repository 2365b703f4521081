package conntrack

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// A scan walks the kernel's whole hash table, which costs more than a change even when the
// table is empty. So the pause after a scan is usualSpacing times what it took, up to
// usualMaxPause. Where scans are very slow, it is still minSpacing times what it took.
const (
	usualSpacing  = 1000
	usualMaxPause = 10 * time.Second
	minSpacing    = 50
	// maxRerouteAge ends the retries of a failed scan. By default the entries have expired by then.
	maxRerouteAge = 2 * time.Minute
)

// reroute is a change of a TCP or SCTP frontend that can leave unanswered connections wrong.
// Their retransmissions, and later connections from the same source port, go the old way.
type reroute struct {
	at       time.Time
	frontend state.Socket
	// removed has the endpoints that it lost. Only translations to these are
	// known to be ours: any other may be that of a host port or a mesh.
	removed state.Endpoints
	// opened says that it now takes connections that it may have left untranslated.
	opened bool
}

// everyFrontend stands for all the frontends of a protocol.
func everyFrontend(protocol state.Protocol) state.Socket { return state.Socket{Protocol: protocol} }

// cleanUnanswered scans once for each reroute, and for many at once under churn. It first
// waits for packets in flight, so that it does not break a handshake that would succeed.
func (c *Cleaner) cleanUnanswered(ctx context.Context) {
	for {
		c.mu.Lock()
		var due <-chan time.Time
		if len(c.reroutes) > 0 {
			due = time.After(time.Until(c.reroutes[0].at.Add(inFlightTime)))
		}
		c.mu.Unlock()
		select {
		case <-c.unansweredDue:
		case <-due:
			began, gap := time.Now(), usualMaxPause
			if c.scanUnanswered(began) {
				gap = pauseAfter(time.Since(began))
			}
			pause.For(ctx, gap)
		case <-ctx.Done():
			return
		}
	}
}

func pauseAfter(took time.Duration) time.Duration {
	return max(min(usualSpacing*took, usualMaxPause), minSpacing*took)
}

// scanUnanswered deals with the reroutes that have no packets in flight any more.
func (c *Cleaner) scanUnanswered(now time.Time) (ok bool) {
	c.mu.Lock()
	ripe := olderThan(c.reroutes, now.Add(-inFlightTime))
	c.mu.Unlock()
	byFrontend, protocols := map[state.Socket][]reroute{}, map[state.Protocol]bool{}
	for _, r := range ripe {
		byFrontend[r.frontend], protocols[r.frontend.Protocol] = append(byFrontend[r.frontend], r), true
	}
	hasNodePorts, ok := c.nodePortTest(), true
	for protocol := range protocols {
		_, scanned := c.scan(&c.unansweredTable, []filter{{protocol: protocol}}, func(f flow) bool { return c.staleUnanswered(f, byFrontend, hasNodePorts) })
		ok = ok && scanned
	}
	if !ok {
		ripe = olderThan(ripe, now.Add(-maxRerouteAge))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reroutes = append([]reroute(nil), c.reroutes[len(ripe):]...) // a copy, so that the rest is freed
	return ok
}

func olderThan(reroutes []reroute, limit time.Time) []reroute {
	if i := slices.IndexFunc(reroutes, func(r reroute) bool { return r.at.After(limit) }); i >= 0 {
		return reroutes[:i]
	}
	return reroutes
}

// staleUnanswered reports whether the entry of a connection that had no answer must be deleted.
func (c *Cleaner) staleUnanswered(f flow, reroutes map[state.Socket][]reroute, hasNodePorts func(netip.Addr) bool) bool {
	affects := func(frontend state.Socket) bool {
		return slices.ContainsFunc(reroutes[frontend], func(r reroute) bool {
			if f.translated() {
				return r.removed.Has(f.replySrc)
			}
			return r.opened
		})
	}
	exact, nodePort := c.dialled(f)
	if !affects(exact) && !affects(nodePort) && !affects(everyFrontend(f.protocol)) {
		return false
	}
	c.mu.Lock()
	port, next := c.ports[exact], c.pending[exact]
	onNodePort, nextOnNodePort := c.ports[nodePort], c.pending[nodePort]
	c.mu.Unlock()
	if port == nil && onNodePort != nil && hasNodePorts(exact.Addr) {
		port, next = onNodePort, nextOnNodePort
	}
	// The latest endpoints decide, because one that was removed may be back.
	return (port != nil || f.translated()) && !serves(port, f.replySrc) && !serves(next, f.replySrc)
}
