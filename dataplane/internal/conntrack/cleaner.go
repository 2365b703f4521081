// Package conntrack deletes the conntrack entries that would keep a client from following
// a change of the rules. Those are UDP flows, which have no end (udp.go), and TCP and SCTP
// connections that were never answered (unanswered.go). It leaves the entries of
// connections that have been answered, and of traffic that is not for a Service's frontend.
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
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/wake"
)

// inFlightTime is how long a packet that met the old rules, and its answer, may be on their way.
const inFlightTime = 500 * time.Millisecond

// Cleaner cleans one family, in goroutines of its own.
type Cleaner struct {
	family   state.Family
	log      *zap.Logger
	duration prometheus.Histogram
	deleted  prometheus.Counter

	udpDue, unansweredDue     wake.Signal
	udpTable, unansweredTable table

	mu         sync.Mutex
	hasChanged bool
	node       backend.Node
	ports      frontends // in the kernel
	pending    frontends // being written
	// inherited has an earlier run's frontends, until this run's first write.
	inherited frontends
	suspect   sockets   // UDP frontends that may have stale flows
	reroutes  []reroute // of TCP and SCTP frontends, oldest first
}

// frontends has the port that each frontend belongs to.
type frontends map[state.Socket]*state.Port

// NewCleaner returns a cleaner that does nothing until Run.
func NewCleaner(settings backend.Settings) *Cleaner {
	factory := metric.With(settings.Metrics)
	return &Cleaner{
		family: settings.Family, log: settings.Log, udpDue: wake.New(), unansweredDue: wake.New(),
		udpTable: table{family: settings.Family}, unansweredTable: table{family: settings.Family},
		ports: frontends{}, pending: frontends{}, inherited: frontends{}, suspect: sockets{},
		duration: factory.Durations("kubeproxy_conntrack_reconciler_sync_duration_seconds", "Time taken to look for stale conntrack entries.", 15),
		deleted:  factory.Counter("kubeproxy_conntrack_reconciler_deleted_entries_total", "Stale conntrack entries deleted."),
	}
}

// Run cleans until ctx ends.
func (c *Cleaner) Run(ctx context.Context) error {
	var loops sync.WaitGroup
	loops.Go(func() { c.cleanUDP(ctx) })
	loops.Go(func() { c.cleanUnanswered(ctx) })
	loops.Wait()
	c.udpTable.close()
	c.unansweredTable.close()
	return nil
}

// Inherit takes in a Service of an earlier run. No change will name what it
// lost between the runs, yet those flows must end with the first write.
func (c *Cleaner) Inherit(service *state.Service) {
	c.mu.Lock()
	defer c.mu.Unlock()
	eachFrontend(service, func(socket state.Socket, port *state.Port) { c.inherited[socket] = port })
}

// Expect takes in changes that are about to be written. Flows to their endpoints
// can begin before Changed is called, and are not stale.
func (c *Cleaner) Expect(changes []backend.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// No scan runs before the first write. That spares a start a second map of them all.
	if !c.hasChanged {
		return
	}
	for _, change := range changes {
		eachFrontend(change.New, func(socket state.Socket, port *state.Port) { c.pending[socket] = port })
	}
}

// Changed takes in changes that have reached the kernel. It does not wait for the clean-up.
func (c *Cleaner) Changed(node backend.Node, changes []backend.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, before, nodeChanged := time.Now(), c.inherited, !c.node.Equal(node)
	c.hasChanged = true
	c.inherited, c.pending = frontends{}, frontends{}
	for _, change := range changes {
		eachFrontend(change.Old, func(socket state.Socket, port *state.Port) {
			before[socket] = port
			delete(c.ports, socket)
		})
	}
	if nodeChanged {
		c.addLostNodePorts(before, node)
	}
	c.node = node

	// The frontends of one port come in a row, and share the work of comparing its endpoints.
	var compared [2]*state.Port
	var removed state.Endpoints
	note := func(socket state.Socket, old, next *state.Port) {
		if pair := [...]*state.Port{old, next}; pair != compared {
			compared, removed = pair, removedEndpoints(old, next)
		}
		// After a change of the node, suspectAll opens every frontend at once.
		opened := !nodeChanged && opens(old, next)
		switch {
		case socket.Protocol == state.UDP && (opened || !removed.Empty() || next == nil):
			c.suspect.add(socket, suspicion{now, opened})
		case opened || !removed.Empty():
			c.reroutes = append(c.reroutes, reroute{now, socket, removed, opened})
		}
	}
	for _, change := range changes {
		eachFrontend(change.New, func(socket state.Socket, port *state.Port) {
			c.ports[socket] = port
			note(socket, before[socket], port)
			delete(before, socket)
			// A flow that was shut out keeps its entry if another program's rule has accepted it.
			if socket.Protocol == state.UDP && mayAdmitMore(change) {
				c.suspect.add(socket, suspicion{now, true})
			}
		})
	}
	gone := map[*state.Port][]state.Socket{}
	for socket, port := range before {
		gone[port] = append(gone[port], socket)
	}
	for port, its := range gone {
		for _, socket := range its {
			note(socket, port, nil)
		}
	}
	if nodeChanged {
		c.suspectAll(now)
	}
	c.wake()
}

// addLostNodePorts adds to before each NodePort at each address on which it no longer answers.
func (c *Cleaner) addLostNodePorts(before frontends, node backend.Node) {
	lost := frontends{}
	for _, addr := range c.node.NodePortAddrs {
		if slices.Contains(node.NodePortAddrs, addr) {
			continue
		}
		for _, all := range [...]frontends{before, c.ports} {
			for socket, port := range all {
				at := state.Socket{Addr: addr, Protocol: socket.Protocol, Port: socket.Port}
				if socket.Addr.IsUnspecified() && before[at] == nil && c.ports[at] == nil {
					lost[at] = port
				}
			}
		}
	}
	maps.Copy(before, lost)
}

// SuspectAll has every frontend checked, after a time in which rules were missing.
func (c *Cleaner) SuspectAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.suspectAll(time.Now())
	c.wake()
}

func (c *Cleaner) suspectAll(now time.Time) {
	connected := map[state.Protocol]bool{}
	for socket := range c.ports {
		if socket.Protocol == state.UDP {
			c.suspect.add(socket, suspicion{now, true})
		} else {
			connected[socket.Protocol] = true
		}
	}
	for protocol := range connected {
		c.reroutes = append(c.reroutes, reroute{at: now, frontend: everyFrontend(protocol), opened: true})
	}
}

func (c *Cleaner) wake() {
	if len(c.suspect) > 0 {
		c.udpDue.Raise()
	}
	if len(c.reroutes) > 0 {
		c.unansweredDue.Raise()
	}
}

// scan is deleteFlows, with metrics and a warning if it fails.
func (c *Cleaner) scan(t *table, filters []filter, stale func(flow) bool) (deleted int, ok bool) {
	began := time.Now()
	deleted, err := t.deleteFlows(filters, stale)
	c.duration.Observe(time.Since(began).Seconds())
	c.deleted.Add(float64(deleted))
	if err != nil {
		c.log.Warn("Cannot clean up stale conntrack entries; trying again", zap.Stringer("protocol", filters[0].protocol), zap.Error(err))
	}
	return deleted, err == nil
}

// dialled returns the two frontends that a flow may be for.
func (c *Cleaner) dialled(f flow) (exact, nodePort state.Socket) {
	return state.Socket{Addr: f.origDst.Addr(), Protocol: f.protocol, Port: f.origDst.Port()},
		state.Socket{Addr: c.family.Unspecified(), Protocol: f.protocol, Port: f.origDst.Port()}
}

// nodePortTest returns a function that tells, for one scan, whether NodePorts answer on an
// address. That may ask the kernel, so it is called without the lock, which writes wait for.
func (c *Cleaner) nodePortTest() func(netip.Addr) bool {
	c.mu.Lock()
	node := c.node
	c.mu.Unlock()
	known := map[netip.Addr]bool{}
	return func(addr netip.Addr) bool {
		answers, asked := known[addr]
		if !asked {
			answers = addr.IsLoopback() || slices.Contains(node.NodePortAddrs, addr) || (node.NodePortsEverywhere && host.IsLocal(addr))
			known[addr] = answers
		}
		return answers
	}
}
