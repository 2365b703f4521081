package feed

import (
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// twin is the guard's naive twin. It sees every event in the order in which it
// happened, so it needs no resource version, and it has none of the product's code.
type twin struct {
	lapses  map[[2]string]heldEndpoint // by slice and address
	losses  map[[2]string]heldSlices   // by Service and family
	deleted []deletedSlice
	// returned says when each node's kubelet came back.
	returned map[string]time.Time
}

type heldEndpoint struct {
	discoveryv1.Endpoint
	service state.Name
	since   time.Time
	// lastPod is when another held endpoint on its node last turned ready.
	lastPod time.Time
}

type deletedSlice struct {
	*discoveryv1.EndpointSlice
	at time.Time
}

type heldSlices struct {
	slices []deletedSlice
	since  time.Time
}

func newTwin() twin {
	return twin{lapses: map[[2]string]heldEndpoint{}, losses: map[[2]string]heldSlices{}, returned: map[string]time.Time{}}
}

func readiness(n *corev1.Node) corev1.ConditionStatus {
	if n == nil {
		return ""
	}
	return n.Status.Conditions[0].Status
}

func ownerOf(s *discoveryv1.EndpointSlice) state.Name {
	return state.NewName(s.Namespace, s.Labels[discoveryv1.LabelServiceName])
}

func nameOf(s *discoveryv1.EndpointSlice) state.Name { return state.NewName(s.Namespace, s.Name) }

func conditions(e discoveryv1.Endpoint) (ready, serving, terminating bool) {
	return ptr.Deref(e.Conditions.Ready, true), ptr.Deref(e.Conditions.Serving, true), ptr.Deref(e.Conditions.Terminating, false)
}

func (t *twin) nodeChanged(old, next *corev1.Node, now time.Time) {
	if readiness(old) == corev1.ConditionUnknown && readiness(next) != corev1.ConditionUnknown {
		t.returned[next.Name] = now
	}
}

func (t *twin) sliceChanged(w *world, old, next *discoveryv1.EndpointSlice, now time.Time) {
	if old == nil {
		superseded := func(d deletedSlice) bool { return nameOf(d.EndpointSlice) == nameOf(next) }
		t.deleted = slices.DeleteFunc(t.deleted, superseded)
		for key, held := range t.losses {
			t.losses[key] = heldSlices{slices.DeleteFunc(held.slices, superseded), held.since}
		}
		return
	}
	begun := map[[2]string]heldEndpoint{}
	for i, before := range old.Endpoints {
		key, node := [2]string{string(nameOf(old)), before.Addresses[0]}, ptr.Deref(before.NodeName, "")
		_, held := t.lapses[key]
		if next == nil || ptr.Deref(next.Endpoints[i].TargetRef, corev1.ObjectReference{}) != ptr.Deref(before.TargetRef, corev1.ObjectReference{}) {
			delete(t.lapses, key)
			continue
		}
		wasReady, _, wasTerminating := conditions(before)
		switch ready, _, terminating := conditions(next.Endpoints[i]); {
		case ready || terminating:
			delete(t.lapses, key)
			for other, e := range t.lapses {
				if e.lastPod = now; held && ready && *e.NodeName == node {
					t.lapses[other] = e
				}
			}
		case wasReady && !wasTerminating && readiness(w.nodes[node]) == corev1.ConditionUnknown:
			begun[key] = heldEndpoint{Endpoint: before, service: ownerOf(old), since: now}
		}
	}
	maps.Copy(t.lapses, begun)
	if next != nil || w.services[ownerOf(old)].Spec.Selector == nil {
		return
	}
	t.deleted = append(t.deleted, deletedSlice{old, now})
	lost := slices.DeleteFunc(t.recentlyDeleted(now), func(d deletedSlice) bool {
		return ownerOf(d.EndpointSlice) != ownerOf(old) || d.AddressType != old.AddressType
	})
	if len(lost) > 0 {
		t.losses[[2]string{string(ownerOf(old)), string(old.AddressType)}] = heldSlices{lost, now}
	}
}

// recentlyDeleted returns the slices that had something to hold.
func (t *twin) recentlyDeleted(now time.Time) []deletedSlice {
	return slices.DeleteFunc(slices.Clone(t.deleted), func(d deletedSlice) bool {
		return now.Sub(d.at) > 10*time.Second || !slices.ContainsFunc(d.Endpoints, func(e discoveryv1.Endpoint) bool {
			ready, serving, terminating := conditions(e)
			return ready || (serving && terminating)
		})
	})
}

// settle ends the holds whose cause or time has passed.
func (t *twin) settle(w *world, now time.Time, lastHeard func(string) time.Time) {
	const label = "switchyard/endpoint-guard"
	maps.DeleteFunc(t.lapses, func(_ [2]string, e heldEndpoint) bool {
		node := w.nodes[*e.NodeName]
		sinceReturn := now.Sub(t.returned[node.Name])
		reported := sinceReturn >= time.Minute || (!e.lastPod.IsZero() && min(sinceReturn, now.Sub(e.lastPod)) >= 10*time.Second)
		return now.Sub(e.since) >= 10*time.Minute || now.Sub(lastHeard(node.Name)) > 20*time.Second ||
			node.Labels[label] == "off" || w.services[e.service].Labels[label] == "off" ||
			readiness(node) == corev1.ConditionFalse || (readiness(node) == corev1.ConditionTrue && reported)
	})
	maps.DeleteFunc(t.losses, func(key [2]string, held heldSlices) bool {
		service, family := w.services[state.Name(key[0])], discoveryv1.AddressType(key[1])
		return len(held.slices) == 0 || now.Sub(held.since) >= time.Minute || service.Spec.Selector == nil || service.Labels[label] == "off" ||
			!slices.ContainsFunc(service.Spec.ClusterIPs, func(ip string) bool { return strings.Contains(ip, ":") == (family == discoveryv1.AddressTypeIPv6) }) ||
			slices.ContainsFunc(w.slicesOf(service.Namespace, service.Name), func(s *discoveryv1.EndpointSlice) bool { return s.AddressType == family })
	})
}

// overlay returns the world as it would be if the API still had what is held.
func (t *twin) overlay(w *world) *world {
	held := *w
	held.slices = map[state.Name]*discoveryv1.EndpointSlice{}
	for _, loss := range t.losses {
		for _, d := range loss.slices {
			held.slices[nameOf(d.EndpointSlice)] = d.EndpointSlice
		}
	}
	for name, s := range w.slices {
		held.slices[name] = s.DeepCopy()
		for i, e := range s.Endpoints {
			if lapse, isHeld := t.lapses[[2]string{string(name), e.Addresses[0]}]; isHeld {
				held.slices[name].Endpoints[i] = lapse.Endpoint
			}
		}
	}
	return &held
}
