// Package guard keeps endpoints in use when there is cause to think that Kubernetes
// is wrong about them. It stands between the store and the view, and edits the
// slices in each batch. It has no clock and no connection: the caller gives it the
// time, and carries holds between replicas.
//
// There are two causes. A kubelet is lost while its agent still talks (kubelet.go),
// or a Service loses the slice that its controller always leaves it (vanished.go).
// A hold depends on what a replica has seen happen, so one that was not watching
// adopts it from the others (peers.go). Every replica ends a hold by the same rules.
//
// In any mode the guard also notices many Services losing all their endpoints (outage.go).
package guard

import (
	"cmp"
	"maps"
	"net/netip"
	"sync"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Mode says what the guard does about a cause.
type Mode string

// The modes.
const (
	Off    Mode = "off"
	Report Mode = "report"
	Hold   Mode = "hold"
)

// Guard is safe for concurrent use.
type Guard struct {
	mode Mode
	// lastHeard returns when any replica last heard from a node's agent.
	lastHeard func(node string) time.Time

	mu       sync.Mutex
	services map[state.Name]*service
	slices   map[state.Name]*objects.Slice // as the API has them
	kubelets map[string]*kubelet
	// lapses is by slice, and lapsed has the kubelets that have any.
	lapses map[state.Name]map[netip.Addr]*lapse
	lapsed map[*kubelet]struct{}
	losses map[lossKey]*loss
	// vanished has the deleted slices that are held.
	vanished map[state.Name]*objects.Slice
	// spent says when holds ran out, so that they are not adopted from a replica that began them later.
	spent  map[holdID]time.Time
	outage outage

	// batches stands in for resource versions, which manifests lack.
	batches uint64
	// edited has the slices that the view must be given again.
	edited  map[state.Name]bool
	notices []Notice
}

// service exists while a Service or a slice has its name.
type service struct {
	object *objects.Service
	// slices counts them by family, and usable counts those with an endpoint that can get connections.
	slices [len(state.Families)]int
	usable int
}

func (s *service) guarded() bool { return s != nil && s.object != nil && !s.object.Unguarded }

// New returns a guard that has seen no objects.
func New(mode Mode, lastHeard func(node string) time.Time) *Guard {
	return &Guard{
		mode: mode, lastHeard: lastHeard, services: map[state.Name]*service{}, slices: map[state.Name]*objects.Slice{},
		kubelets: map[string]*kubelet{}, lapses: map[state.Name]map[netip.Addr]*lapse{}, lapsed: map[*kubelet]struct{}{},
		losses: map[lossKey]*loss{}, vanished: map[state.Name]*objects.Slice{}, spent: map[holdID]time.Time{},
		outage: outage{emptied: map[state.Name]time.Time{}}, edited: map[state.Name]bool{},
	}
}

// Apply takes in what has changed, and returns the batch that the view should get. An
// empty batch only passes the time, and is due about once a second.
func (g *Guard) Apply(batch objects.Batch, now time.Time) (objects.Batch, []Notice) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.batches++
	touched, served := map[*kubelet]struct{}{}, map[state.Name]bool{}
	touch := func(name state.Name) *service {
		if g.services[name] == nil {
			g.services[name] = &service{}
		}
		s := g.services[name]
		if _, seen := served[name]; !seen {
			served[name] = s.serves()
		}
		return s
	}
	for name, object := range batch.Services {
		touch(name).object = object
	}
	// Within a batch without versions, a Node's change counts as the earlier one.
	for name, node := range batch.Nodes {
		touched[g.putNode(name, node, 2*g.batches, now)] = struct{}{}
	}
	var began []*lapse
	for name, next := range batch.Slices {
		old := g.slices[name]
		if old != nil {
			touch(old.Service).count(old, -1)
			delete(g.slices, name)
		}
		if next != nil {
			touch(next.Service).count(next, 1)
			g.slices[name] = next
		}
		if g.mode == Off {
			continue
		}
		flips, ordered := batch.Flips[name]
		g.followLoss(old, next, ordered, now)
		g.endLapses(name, old, next, flips, now)
		began = append(began, g.beginLapses(old, next, flips, now)...)
	}
	for _, l := range began {
		l.wasLast, touched[l.kubelet] = g.services[l.service].usable == 0, struct{}{}
	}
	g.review(batch, touched, served, now)
	return g.edit(batch), take(&g.notices)
}

// review judges what a batch may have affected, or everything if it is empty.
func (g *Guard) review(batch objects.Batch, touched map[*kubelet]struct{}, served map[state.Name]bool, now time.Time) {
	idle := len(batch.Services)+len(batch.Slices)+len(batch.Nodes) == 0
	if idle {
		touched = maps.Clone(g.lapsed)
		maps.DeleteFunc(g.spent, func(_ holdID, at time.Time) bool { return now.Sub(at) > spentMemory })
		for key := range g.losses {
			g.judgeLoss(key, now)
		}
	}
	for k := range touched {
		g.judgeKubelet(k, now)
	}
	for name, servedBefore := range served {
		s := g.services[name]
		for _, family := range state.Families {
			g.judgeLoss(lossKey{name, family}, now)
		}
		g.outage.follow(name, s, servedBefore, now)
		if *s == (service{}) {
			delete(g.services, name)
		}
	}
	if g.outage.judge(now, idle) {
		g.notices = append(g.notices, Notice{Outage: g.outage.describe(now)})
	}
}

func (s *service) count(slice *objects.Slice, n int) {
	if s.slices[slice.Family] += n; slice.Usable() {
		s.usable += n
	}
}

func (s *service) serves() bool { return s.object != nil && s.usable > 0 }

// edit puts the slices into a batch as the holds leave them.
func (g *Guard) edit(batch objects.Batch) objects.Batch {
	edited := take(&g.edited)
	if g.edited = map[state.Name]bool{}; g.mode != Hold || len(edited)+len(g.lapses)+len(g.vanished) == 0 {
		return batch
	}
	for name := range batch.Slices {
		edited[name] = true
	}
	batch.Slices = make(map[state.Name]*objects.Slice, len(edited))
	for name := range edited {
		batch.Slices[name] = cmp.Or(g.withLapsesKept(g.slices[name]), g.vanished[name])
	}
	return batch
}

func take[T any](from *T) (taken T) {
	taken, *from = *from, taken
	return taken
}

// Waiting reports whether time alone may change anything.
func (g *Guard) Waiting() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.lapsed)+len(g.losses)+len(g.spent)+len(g.outage.emptied)+len(g.edited) > 0
}
