// Package conntrack deletes the stale conntrack entries of UDP Services. A UDP flow
// has no end, so a client that keeps sending would stay with a removed endpoint for
// ever. The package leaves every other entry alone.
package conntrack

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/wake"
)

const (
	// recheckDelay is the wait before a frontend is checked again, in case a packet
	// was in flight during the last scan. A scan that failed is retried as late.
	recheckDelay = 500 * time.Millisecond
	// maxRecheckTime ends the checks of a frontend whose flows keep coming back,
	// as they do if the rules leave them untranslated on purpose.
	maxRecheckTime = 10 * time.Second
)

// Cleaner cleans one family, in a goroutine of its own.
type Cleaner struct {
	family   state.Family
	log      *zap.Logger
	duration prometheus.Histogram
	deleted  prometheus.Counter
	wakeup   wake.Signal

	mu      sync.Mutex
	node    backend.Node
	ports   map[state.Socket]*state.Port // the UDP frontends in the kernel
	pending map[state.Socket]*state.Port // the UDP frontends that are being written
	suspect sockets                      // frontends that may have stale flows
	// inherited has an earlier run's frontends, until this run's first write.
	inherited []state.Socket
}

// sockets has, for each frontend, the time at which it became suspect.
type sockets map[state.Socket]time.Time

// NewCleaner returns a cleaner that does nothing until Run.
func NewCleaner(settings backend.Settings) *Cleaner {
	factory := metric.With(settings.Metrics)
	return &Cleaner{
		family: settings.Family, log: settings.Log, wakeup: wake.New(),
		ports: map[state.Socket]*state.Port{}, pending: map[state.Socket]*state.Port{}, suspect: sockets{},
		duration: factory.Durations("kubeproxy_conntrack_reconciler_sync_duration_seconds", "Time taken to look for stale UDP flows.", 15),
		deleted:  factory.Counter("kubeproxy_conntrack_reconciler_deleted_entries_total", "Stale UDP flows deleted."),
	}
}

// Inherit takes in a Service of an earlier run. If it was deleted between the
// runs, no change will name it, yet its flows must end with the first write.
func (c *Cleaner) Inherit(service *state.Service) {
	c.mu.Lock()
	defer c.mu.Unlock()
	eachUDP(service, func(socket state.Socket, _ *state.Port) { c.inherited = append(c.inherited, socket) })
}

// Expect takes in changes that are about to be written. Flows to their endpoints
// can begin before Changed is called, and are not stale.
func (c *Cleaner) Expect(changes []backend.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, change := range changes {
		eachUDP(change.New, func(socket state.Socket, port *state.Port) { c.pending[socket] = port })
	}
}

// Changed takes in changes that have reached the kernel. It does not wait for the clean-up.
func (c *Cleaner) Changed(node backend.Node, changes []backend.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, before := time.Now(), map[state.Socket]*state.Port{}
	for _, change := range changes {
		eachUDP(change.Old, func(socket state.Socket, port *state.Port) {
			before[socket] = port
			delete(c.ports, socket)
		})
	}
	nodeChanged := !c.node.Equal(node)
	c.node = node
	if len(c.pending) > 0 {
		c.pending = map[state.Socket]*state.Port{}
	}
	for _, change := range changes {
		eachUDP(change.New, func(socket state.Socket, port *state.Port) {
			c.ports[socket] = port
			if nodeChanged || mayLeaveStaleFlows(before[socket], port) {
				c.suspect[socket] = now
			}
			delete(before, socket)
		})
	}
	for _, socket := range slices.AppendSeq(c.inherited, maps.Keys(before)) {
		c.suspect[socket] = now
	}
	c.inherited = nil
	c.wake()
}

// SuspectAll has every frontend checked, after a time in which rules were missing.
func (c *Cleaner) SuspectAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for socket := range c.ports {
		c.suspect[socket] = now
	}
	c.wake()
}

func (c *Cleaner) wake() {
	if len(c.suspect) > 0 {
		c.wakeup.Raise()
	}
}

func eachUDP(service *state.Service, f func(state.Socket, *state.Port)) {
	if service == nil {
		return
	}
	for i := range service.Ports {
		if port := &service.Ports[i]; port.Protocol == state.UDP {
			for _, frontend := range port.Frontends {
				f(frontend.Socket, port)
			}
		}
	}
}

// serves reports whether a flow may stay with an endpoint. Policies and hints
// play no part, so a flow survives whatever a TCP connection would.
func serves(port *state.Port, endpoint netip.AddrPort) bool {
	return port != nil && (state.Contains(port.Cluster, endpoint) || state.Contains(port.StillServing, endpoint))
}

// mayLeaveStaleFlows reports whether a change removes an endpoint, or adds the first
// one. Flows that began while there was none were not translated, and never will be.
func mayLeaveStaleFlows(before, after *state.Port) bool {
	gone := func(endpoint netip.AddrPort) bool { return !serves(after, endpoint) }
	return before == nil ||
		(len(before.Cluster) == 0 && len(after.Cluster) > 0) || (len(before.Local) == 0 && len(after.Local) > 0) ||
		slices.ContainsFunc(before.Cluster, gone) || slices.ContainsFunc(before.StillServing, gone)
}

// Run cleans until ctx ends.
func (c *Cleaner) Run(ctx context.Context) error {
	var due <-chan time.Time
	suspect := sockets{}
	for {
		select {
		case <-c.wakeup:
		case <-due:
		case <-ctx.Done():
			return nil
		}
		c.mu.Lock()
		maps.Copy(suspect, c.suspect)
		c.suspect = sockets{}
		c.mu.Unlock()

		began := time.Now()
		deleted, err := deleteFlows(c.family, func(f flow) bool { return c.stale(f, suspect) })
		took := time.Since(began)
		c.duration.Observe(took.Seconds())
		c.deleted.Add(float64(deleted))
		if err != nil {
			c.log.Warn("Cannot clean up stale UDP flows; trying again", zap.Error(err))
		}
		maps.DeleteFunc(suspect, func(_ state.Socket, since time.Time) bool {
			age := began.Sub(since)
			return err == nil && age >= recheckDelay && (deleted == 0 || age >= maxRecheckTime)
		})
		due = nil
		if len(suspect) > 0 {
			due = time.After(recheckDelay)
		}
		// Each scan walks the kernel's whole table, so under churn scans are spaced out.
		time.Sleep(min(4*took, recheckDelay))
	}
}

func (s sockets) has(socket state.Socket) bool { return !s[socket].IsZero() }

// stale reports whether a flow must be deleted. It goes by the latest endpoints,
// which may be newer than the change that made the frontend suspect.
func (c *Cleaner) stale(f flow, suspect sockets) bool {
	exact := state.Socket{Addr: f.origDst.Addr(), Protocol: state.UDP, Port: f.origDst.Port()}
	nodePort := state.Socket{Addr: c.family.Unspecified(), Protocol: state.UDP, Port: f.origDst.Port()}
	reversed := state.Socket{Addr: f.origSrc.Addr(), Protocol: state.UDP, Port: f.origSrc.Port()}
	if !suspect.has(exact) && !suspect.has(nodePort) && !suspect.has(reversed) {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// After an untranslated flow is deleted, a reply that is still on its way creates
	// an entry in the reverse direction. The client's packets then match that entry.
	if port := c.ports[reversed]; port != nil && !serves(port, f.origSrc) {
		return true
	}
	if (!suspect.has(exact) && !suspect.has(nodePort)) || serves(c.pending[exact], f.replySrc) || serves(c.pending[nodePort], f.replySrc) {
		return false
	}
	port := c.ports[exact]
	if port == nil && (exact.Addr.IsLoopback() || slices.Contains(c.node.NodePortAddrs, exact.Addr)) {
		port = c.ports[nodePort]
	} else if port == nil && !suspect.has(exact) {
		return false // the NodePort's number, on some other machine
	}
	if port == nil {
		return f.replySrc != f.origDst // the frontend is gone, and so must be what it translated
	}
	return !serves(port, f.replySrc)
}
