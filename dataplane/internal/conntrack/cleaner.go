// Package conntrack deletes UDP flows that lead to where a Service no longer
// goes. UDP has no end, so a client that keeps sending would stay pinned to a
// dead endpoint for ever. It leaves every other entry alone.
package conntrack

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// lookAgain is the wait before a frontend is checked once more, for a flow whose
	// packets were in flight during the last look. A look that failed waits as long.
	lookAgain = 500 * time.Millisecond
	// maxSuspicion ends the looks at a frontend whose flows keep coming back,
	// as those do that the rules leave untranslated on purpose.
	maxSuspicion = 10 * time.Second
)

// Cleaner cleans one family, in a goroutine of its own.
type Cleaner struct {
	family   state.Family
	log      *zap.Logger
	duration prometheus.Histogram
	deleted  prometheus.Counter
	woken    chan struct{}

	mu      sync.Mutex
	node    backend.Node
	ports   map[state.Socket]*state.Port // of every UDP frontend in the kernel
	coming  map[state.Socket]*state.Port // of those that are being written
	suspect sockets                      // frontends that may have stale flows
	// inherited has an earlier run's frontends, until this run's first write.
	inherited []state.Socket
}

// sockets has, for each frontend, the time at which it became suspect.
type sockets map[state.Socket]time.Time

// NewCleaner returns a cleaner that does nothing until Run.
func NewCleaner(settings backend.Settings) *Cleaner {
	factory := promauto.With(settings.Metrics)
	return &Cleaner{
		family: settings.Family, log: settings.Log, woken: make(chan struct{}, 1),
		ports: map[state.Socket]*state.Port{}, coming: map[state.Socket]*state.Port{}, suspect: sockets{},
		duration: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "kubeproxy_conntrack_reconciler_sync_duration_seconds", Help: "Time taken to look for stale UDP flows.",
			Buckets: prometheus.ExponentialBuckets(0.001, 2, 15),
		}),
		deleted: factory.NewCounter(prometheus.CounterOpts{
			Name: "kubeproxy_conntrack_reconciler_deleted_entries_total", Help: "Stale UDP flows deleted.",
		}),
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
		eachUDP(change.New, func(socket state.Socket, port *state.Port) { c.coming[socket] = port })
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
	moved := !c.node.Equal(node)
	if c.node = node; len(c.coming) > 0 {
		c.coming = map[state.Socket]*state.Port{}
	}
	for _, change := range changes {
		eachUDP(change.New, func(socket state.Socket, port *state.Port) {
			if c.ports[socket] = port; moved || strands(before[socket], port) {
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
		select {
		case c.woken <- struct{}{}:
		default:
		}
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

// strands reports whether a change can leave a flow stale: one to an endpoint
// that has gone, or one that began while there was nothing to translate it.
func strands(before, after *state.Port) bool {
	gone := func(endpoint netip.AddrPort) bool { return !serves(after, endpoint) }
	return before == nil ||
		(len(before.Cluster) == 0 && len(after.Cluster) > 0) || (len(before.Local) == 0 && len(after.Local) > 0) ||
		slices.ContainsFunc(before.Cluster, gone) || slices.ContainsFunc(before.StillServing, gone)
}

// Run cleans until ctx ends.
func (c *Cleaner) Run(ctx context.Context) error {
	var due <-chan time.Time
	for suspect := (sockets{}); ; {
		select {
		case <-c.woken:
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
			return err == nil && age >= lookAgain && (deleted == 0 || age >= maxSuspicion)
		})
		if due = nil; len(suspect) > 0 {
			due = time.After(lookAgain)
		}
		// Each look walks the kernel's whole table, so under churn they are spaced out.
		time.Sleep(min(4*took, lookAgain))
	}
}

func (s sockets) has(socket state.Socket) bool { return !s[socket].IsZero() }

// stale judges a flow by what the kernel holds now, which may be newer than
// what made its frontend suspect.
func (c *Cleaner) stale(f flow, suspect sockets) bool {
	exact := state.Socket{Addr: f.dialled.Addr(), Protocol: state.UDP, Port: f.dialled.Port()}
	nodePort := state.Socket{Addr: c.family.Unspecified(), Protocol: state.UDP, Port: f.dialled.Port()}
	reversed := state.Socket{Addr: f.client.Addr(), Protocol: state.UDP, Port: f.client.Port()}
	if !suspect.has(exact) && !suspect.has(nodePort) && !suspect.has(reversed) {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// When an untranslated flow is deleted, an answer that is still on its way
	// makes a new entry, backwards, and the flow carries on as its replies.
	if port := c.ports[reversed]; port != nil && !serves(port, f.client) {
		return true
	}
	if (!suspect.has(exact) && !suspect.has(nodePort)) || serves(c.coming[exact], f.reached) || serves(c.coming[nodePort], f.reached) {
		return false
	}
	port := c.ports[exact]
	if port == nil && (exact.Addr.IsLoopback() || slices.Contains(c.node.NodePortAddrs, exact.Addr)) {
		port = c.ports[nodePort]
	} else if port == nil && !suspect.has(exact) {
		return false // the NodePort's number, on some other machine
	}
	if port == nil {
		return f.reached != f.dialled // the frontend is gone, and so must be what it translated
	}
	return !serves(port, f.reached)
}
