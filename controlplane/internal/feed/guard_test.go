package feed

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/guard"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// guardedReplica is a replica with a real store and guard, whose three watches each go at their own pace.
type guardedReplica struct {
	replica
	store   *store.Store
	guard   *guard.Guard
	watches [3][]func(*store.Store)
}

// history is a world with resource versions and a clock. The naive twin is told of each event as it happens.
type history struct {
	*world
	twin
	version  uint64
	versions map[string]uint64 // of each object, by kind and name
	now      time.Time
	silent   map[string]time.Time // when agents that have fallen silent last spoke
	replicas []*guardedReplica
}

func (h *history) lastHeard(node string) time.Time {
	if at, silent := h.silent[node]; silent {
		return at
	}
	return h.now
}

const serviceWatch, sliceWatch, nodeWatch = 0, 1, 2

// emit queues an event for every replica. convert runs once for each, as each has its own objects.
func emit[K ~string, V any](h *history, watch int, table func(*store.Store) *store.Table[K, V], key K, convert func() *V) {
	h.version++
	version := h.version
	h.versions[fmt.Sprint(watch, key)] = version
	for _, r := range h.replicas {
		row := store.Row[V]{Object: convert(), Version: version}
		r.watches[watch] = append(r.watches[watch], func(s *store.Store) { table(s).Put(key, row, time.Time{}) })
	}
}

func (h *history) putService(name state.Name, s *corev1.Service) {
	h.services[name] = s
	emit(h, serviceWatch, func(s *store.Store) *store.Table[state.Name, objects.Service] { return &s.ServiceTable }, name, func() *objects.Service { return objects.NewService(s) })
}

func (h *history) putNode(n *corev1.Node) {
	h.nodeChanged(h.nodes[n.Name], n, h.now)
	h.nodes[n.Name] = n
	emit(h, nodeWatch, func(s *store.Store) *store.Table[string, objects.Node] { return &s.NodeTable }, n.Name, func() *objects.Node { return objects.NewNode(n, labels.Everything()) })
}

// putSlice deletes the slice if s is nil.
func (h *history) putSlice(name state.Name, s *discoveryv1.EndpointSlice) {
	old := h.slices[name]
	if h.slices[name] = s; s == nil {
		delete(h.slices, name)
	}
	h.sliceChanged(h.world, old, s, h.now)
	emit(h, sliceWatch, func(s *store.Store) *store.Table[state.Name, objects.Slice] { return &s.SliceTable }, name, func() *objects.Slice {
		if s == nil {
			return nil
		}
		return objects.NewSlice(s)
	})
}

func rows[K ~string, V any](h *history, watch int, all map[K]*V) map[K]store.Row[V] {
	listed := map[K]store.Row[V]{}
	for key, object := range all {
		listed[key] = store.Row[V]{Object: object, Version: h.versions[fmt.Sprint(watch, key)]}
	}
	return listed
}

// start lists everything, and asks the other replicas for their holds before it serves.
func (h *history) start(mode guard.Mode, others ...*guardedReplica) *guardedReplica {
	r, all := &guardedReplica{replica: newReplica(DefaultLogBytes, objects.Batch{}), store: store.New(), guard: guard.New(mode, h.lastHeard)}, h.listing()
	r.store.ServiceTable.Replace(rows(h, serviceWatch, all.Services), h.version)
	r.store.SliceTable.Replace(rows(h, sliceWatch, all.Slices), h.version)
	r.store.NodeTable.Replace(rows(h, nodeWatch, all.Nodes), h.version)
	h.publish(r, r.store.Take())
	for _, other := range others {
		for _, part := range other.guard.Export(h.now) {
			r.guard.Adopt(part, h.now)
		}
	}
	h.publish(r, objects.Batch{})
	return r
}

func (h *history) publish(r *guardedReplica, batch objects.Batch) {
	batch, _ = r.guard.Apply(batch, h.now)
	r.publish(batch)
}

// deliver gives a replica its events, with the watches and the batches in a random order.
func (h *history) deliver(r *guardedReplica) {
	for slices.ContainsFunc(r.watches[:], func(events []func(*store.Store)) bool { return len(events) > 0 }) {
		if events := &r.watches[h.IntN(3)]; len(*events) > 0 {
			(*events)[0](r.store)
			*events = (*events)[1:]
		}
		if h.IntN(2) == 0 {
			h.publish(r, r.store.Take())
		}
	}
	h.publish(r, r.store.Take())
	h.publish(r, objects.Batch{})
}

func (h *history) nodeThatIs(name string, ready corev1.ConditionStatus) *corev1.Node {
	n := h.node(name)
	n.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}
	return n
}

func (h *history) selecting(name state.Name) *corev1.Service {
	s := h.service(name)
	s.Spec.ClusterIP, s.Spec.Selector = s.Spec.ClusterIPs[0], pick(h.world, nil, map[string]string{"a": "b"}, map[string]string{"a": "b"}, map[string]string{"a": "b"})
	return s
}

// newSlice has each address once, as the controller's slices do.
func (h *history) newSlice(name, owner state.Name) *discoveryv1.EndpointSlice {
	s, seen := h.slice(name, owner), map[string]bool{}
	s.Endpoints = slices.DeleteFunc(s.Endpoints, func(e discoveryv1.Endpoint) (repeated bool) {
		repeated, seen[e.Addresses[0]] = seen[e.Addresses[0]], true
		return repeated
	})
	return s
}

// flip gives some of a slice's endpoints new conditions. Like the controller, it drops the hints of unready ones.
func (h *history) flip(old *discoveryv1.EndpointSlice) *discoveryv1.EndpointSlice {
	s := old.DeepCopy()
	for i := range s.Endpoints {
		if e, ready := &s.Endpoints[i], h.IntN(2) == 0; h.IntN(3) > 0 {
			if e.Conditions = (discoveryv1.EndpointConditions{Ready: &ready, Serving: &ready, Terminating: new(h.IntN(10) == 0)}); !ready {
				e.Hints = &discoveryv1.EndpointHints{}
			}
		}
		if h.IntN(20) == 0 {
			s.Endpoints[i].TargetRef = &corev1.ObjectReference{Kind: "Pod", Name: fmt.Sprint("pod-", h.version)}
		}
	}
	return s
}

// burst makes some changes at one moment. No object changes twice, since a batch could hide the first.
func (h *history) burst() {
	services, unguarded := serviceNames[:3], map[string]string{objects.GuardLabel: "off"}
	if h.IntN(12) == 0 {
		name := pick(h.world, services...)
		s := h.selecting(name)
		s.Labels = pick(h.world, nil, nil, nil, unguarded)
		h.putService(name, s)
		return
	}
	if node := pick(h.world, nodeNames[:3]...); h.IntN(20) == 0 {
		n := h.nodes[node].DeepCopy()
		delete(n.Labels, objects.GuardLabel)
		maps.Copy(n.Labels, pick(h.world, nil, nil, unguarded))
		h.putNode(n)
		return
	}
	changed := map[string]bool{}
	for range 1 + h.IntN(4) {
		node, owner := pick(h.world, nodeNames[:3]...), pick(h.world, services...)
		name := state.Name(fmt.Sprint(owner, "-", h.IntN(2)))
		switch kind := h.IntN(10); {
		case kind < 3 && !changed[node]:
			n := h.nodeThatIs(node, pick(h.world, corev1.ConditionTrue, corev1.ConditionTrue, corev1.ConditionUnknown, corev1.ConditionUnknown, corev1.ConditionUnknown, corev1.ConditionFalse))
			changed[node], n.Labels = true, h.nodes[node].Labels
			h.putNode(n)
		case changed[string(name)]:
		case h.slices[name] == nil && !changed["deletion"]:
			changed[string(name)], changed["creation"] = true, true
			h.putSlice(name, h.newSlice(name, owner))
		case h.slices[name] == nil:
		case kind == 3 && !changed["creation"]:
			changed[string(name)], changed["deletion"] = true, true
			h.putSlice(name, nil)
		default:
			changed[string(name)] = true
			h.putSlice(name, h.flip(h.slices[name]))
		}
	}
}

// pass lets time go by, in steps at which no rule of the guard is on the edge.
func (h *history) pass() {
	node := pick(h.world, nodeNames[:3]...)
	if _, silent := h.silent[node]; silent {
		delete(h.silent, node)
	} else if h.IntN(10) == 0 {
		h.silent[node] = h.now
	}
	for range pick(h.world, 1, 1, 1, 1, 2, 4, 10) + 90*max(h.IntN(40)-38, 0) {
		h.now = h.now.Add(7 * time.Second)
		h.settle(h.world, h.now, h.lastHeard)
		for _, r := range h.replicas {
			h.publish(r, objects.Batch{})
		}
	}
}

// Replicas get the same events in different orders and batches, and restart in turn. Each must
// end up with what the naive twin works out, and a guard that only reports must change nothing.
func TestGuardedViewsEqualTheNaiveOnes(t *testing.T) {
	var lapses, losses, restarts int
	for seed := range uint64(35) {
		h := &history{world: newWorld(seed), twin: newTwin(), versions: map[string]uint64{}, now: time.Unix(1e9, 0), silent: map[string]time.Time{}}
		for _, name := range nodeNames {
			h.putNode(h.nodeThatIs(name, corev1.ConditionTrue))
		}
		for _, name := range serviceNames[:3] {
			h.putService(name, h.selecting(name))
		}
		h.replicas = []*guardedReplica{h.start(guard.Hold), h.start(guard.Hold), h.start(guard.Report)}
		for step := range 100 {
			h.burst()
			h.settle(h.world, h.now, h.lastHeard)
			for _, r := range h.replicas {
				h.deliver(r)
			}
			h.pass()
			held := h.overlay(h.world)
			// A new replica cannot know of deletions that are not held yet.
			if i := h.IntN(8); i < 2 && len(h.recentlyDeleted(h.now)) == 0 {
				h.replicas[i] = h.start(guard.Hold, h.replicas[1-i])
				restarts += min(len(h.lapses)+len(h.losses), 1)
			}
			lapses, losses = lapses+len(h.lapses), losses+len(h.losses)
			node := pick(h.world, nodeNames...)
			for i, w := range []*world{held, held, h.world} {
				f := &agent{t: t, node: node}
				f.connect(h.replicas[i].replica)
				f.cursor.Close()
				if want, got := w.naive(node), f.facts(); !slices.Equal(want, got) {
					t.Fatalf("seed %d, step %d, replica %d, node %s (-naive +followed):\n%s", seed, step, i, node, cmp.Diff(want, got))
				}
			}
			for _, r := range h.replicas[1:] {
				if want, got := h.replicas[0].guard.Status(h.now), r.guard.Status(h.now); got.GetDigest() != want.GetDigest() {
					t.Fatalf("seed %d, step %d: one replica holds %v, and another %v", seed, step, want, got)
				}
			}
		}
	}
	if lapses < 500 || losses < 100 || restarts < 100 {
		t.Errorf("only %d held endpoints, %d held losses and %d restarts during a hold were exercised", lapses, losses, restarts)
	}
}
