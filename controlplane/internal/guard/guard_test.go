package guard

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/vary"
)

// stage is a guard, and the slices that it has given the view. Package feed compares it with a naive twin.
type stage struct {
	*Guard
	t       *testing.T
	now     time.Time
	given   map[state.Name]*objects.Slice
	notices []Notice
}

func newStage(t *testing.T) *stage {
	s := &stage{t: t, now: time.Unix(1e9, 0), given: map[state.Name]*objects.Slice{}}
	s.Guard = New(Hold, func(string) time.Time { return s.now })
	s.node(corev1.ConditionTrue, 1)
	s.service("a/web")
	s.slice("a/web", 2, true)
	return s
}

func (s *stage) apply(batch objects.Batch) {
	batch, notices := s.Apply(batch, s.now)
	s.notices = append(s.notices, notices...)
	for name, slice := range batch.Slices {
		s.given[name] = slice
	}
}

func (s *stage) pass(d time.Duration) {
	s.now = s.now.Add(d)
	s.apply(objects.Batch{})
}

func (s *stage) service(name state.Name) {
	s.apply(objects.Batch{Services: map[state.Name]*objects.Service{name: {Name: name}}})
}

func (s *stage) node(ready corev1.ConditionStatus, version uint64) {
	s.apply(objects.Batch{Nodes: map[string]*objects.Node{"n": {Ready: ready, ReadySince: version}}})
}

// slice gives a Service one slice of its own name. With version 0 it comes from a listing.
func (s *stage) slice(name state.Name, version uint64, ready ...bool) {
	slice := &objects.Slice{Name: name, Service: name}
	for i, r := range ready {
		slice.Endpoints = append(slice.Endpoints, objects.Endpoint{Addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), Node: "n", Ready: r})
	}
	batch := objects.Batch{Slices: map[state.Name]*objects.Slice{name: slice}}
	if version != 0 {
		batch.Flips = map[state.Name]objects.Flips{name: {}}
		for _, e := range slice.Endpoints {
			batch.Flips[name][e.Addr] = version
		}
	}
	s.apply(batch)
}

func (s *stage) wantReady(when string, want bool) {
	s.t.Helper()
	if got := s.given["a/web"].Endpoints[0].Ready; got != want {
		s.t.Errorf("%s, whether the view has the endpoint as ready is %t", when, got)
	}
}

func TestTheLastEndpointBridgesALateNodeWatch(t *testing.T) {
	s := newStage(t)
	s.slice("a/web", 4, false)
	s.wantReady("before the news of its Node", true)
	s.pass(time.Second)
	s.node(corev1.ConditionUnknown, 3)
	s.pass(time.Minute)
	s.wantReady("after that news", true)
}

func TestALivingKubeletIsBelieved(t *testing.T) {
	s := newStage(t)
	s.slice("a/web", 3, false)
	s.pass(lastEndpointDelay)
	s.wantReady("with no news of its Node", false)

	s.slice("a/web", 4, true, true)
	s.slice("a/web", 5, false, true)
	s.wantReady("beside another endpoint", false)
	s.node(corev1.ConditionUnknown, 6)
	s.wantReady("once the kubelet is lost afterwards", false)
	if len(s.notices) > 0 {
		t.Errorf("got the notices %v", s.notices)
	}
}

func TestAListingBeginsNoHold(t *testing.T) {
	s := newStage(t)
	s.node(corev1.ConditionUnknown, 3)
	s.slice("a/web", 0, false)
	s.wantReady("after a listing, which hides the order of changes", false)
}

func TestAHoldIsNotAdoptedOverNewerKnowledge(t *testing.T) {
	ahead, behind := newStage(t), newStage(t)
	for _, s := range []*stage{ahead, behind} {
		s.node(corev1.ConditionUnknown, 3)
		s.slice("a/web", 4, false)
	}
	ahead.node(corev1.ConditionTrue, 5)
	ahead.slice("a/web", 6, true, true)
	ahead.slice("a/web", 7, false, true)
	for _, part := range behind.Export(behind.now) {
		ahead.Adopt(part, ahead.now)
	}
	ahead.pass(time.Second)
	ahead.wantReady("after the kubelet has called it unready", false)
	behind.wantReady("on the replica that is behind", true)
}

func TestAHoldThatHasRunOutIsNotAdoptedFromALateReplica(t *testing.T) {
	early, late := newStage(t), newStage(t)
	late.pass(5 * time.Second)
	for _, s := range []*stage{early, late} {
		s.node(corev1.ConditionUnknown, 3)
		s.slice("a/web", 4, false)
	}
	early.pass(maxKubeletHold)
	for _, part := range late.Export(early.now) {
		early.Adopt(part, early.now)
	}
	early.pass(time.Second)
	early.wantReady("after its ten minutes", false)
}

func TestOnlyAFreshDeletionIsHeld(t *testing.T) {
	for ordered, flips := range map[bool]map[state.Name]objects.Flips{true: {"a/web": nil}, false: nil} {
		s := newStage(t)
		spec := state.Spec{Families: []state.Addresses{{ClusterIP: netip.MustParseAddr("10.96.0.1")}}}
		s.apply(objects.Batch{Services: map[state.Name]*objects.Service{"a/web": {Name: "a/web", WantsSlices: true, Spec: spec}}})
		s.apply(objects.Batch{Slices: map[state.Name]*objects.Slice{"a/web": nil}, Flips: flips})
		if held := s.given["a/web"] != nil; held != ordered {
			t.Errorf("whether the deletion came as an event is %t, and whether it is held is %t", ordered, held)
		}
	}
}

func TestAHoldIsAnnouncedOnceAndLeavesNothingBehind(t *testing.T) {
	s := newStage(t)
	s.node(corev1.ConditionUnknown, 3)
	s.slice("a/web", 4, false)
	for range 12 {
		s.pass(time.Minute)
	}
	s.wantReady("after twelve minutes", false)
	if len(s.notices) != 2 || s.notices[0].Ended || s.notices[0].Hold.GetEndpoints() != 1 || !s.notices[1].Ended {
		t.Errorf("got the notices %v", s.notices)
	}
	if s.Waiting() || s.Status(s.now) != nil {
		t.Errorf("the guard is not idle: %v", s.Status(s.now))
	}
}

func TestAnOutageIsManyServicesAtOneTime(t *testing.T) {
	for name, c := range map[string]struct {
		services, emptied int
		gap               time.Duration
		want              uint32
	}{
		"many":                     {20, 5, 0, 5},
		"few":                      {4, 4, 0, 0},
		"a small share":            {100, 9, 0, 0},
		"one after another":        {20, 10, time.Minute, 0},
		"more once it has started": {20, 15, 20 * time.Second, 15},
	} {
		s := newStage(t)
		each := func(n int, do func(state.Name)) {
			for i := range n {
				do(state.Name(fmt.Sprint("a/s", i)))
			}
		}
		each(c.services, func(name state.Name) { s.service(name); s.slice(name, 0, true) })
		each(c.emptied, func(name state.Name) { s.slice(name, 0); s.pass(c.gap) })
		s.pass(noticeDelay)
		if got := s.Status(s.now).GetOutage().GetServices(); got != c.want || len(s.notices) != int(min(c.want, 1)) {
			t.Errorf("%s: the outage has %d Services and %d notices, want %d Services", name, got, len(s.notices), c.want)
		}
		each(c.emptied, func(name state.Name) { s.apply(objects.Batch{Services: map[state.Name]*objects.Service{name: nil}}) })
		if outage := s.Status(s.now).GetOutage(); outage != nil {
			t.Errorf("%s: the Services have been deleted, and there is the outage %v", name, outage)
		}
	}
}

func TestEveryFieldOfAnEndpointReachesAnotherReplica(t *testing.T) {
	example := func() objects.Endpoint {
		return objects.Endpoint{Addr: netip.MustParseAddr("10.0.0.1"), ForZones: []string{"east"}, ForNodes: []string{"n"}}
	}
	for path, changed := range vary.Each(example) {
		if got := decodeEndpoint(encodeEndpoint(changed)); !got.Equal(&changed) {
			t.Errorf("Endpoint%s is lost", path)
		}
	}
}
