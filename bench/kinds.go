package main

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// kind is a kind of change. It is also the name of the figure for what that costs.
type kind struct {
	name figure
	// build makes a Service of the kind's own.
	build func(b *builder, name string) *toggle
}

const plainChange figure = "one endpoint"

// kinds are the changes that happen to one Service.
var kinds = []kind{
	{plainChange, flipOf(func(*objects.Service) {}, endpointsPerService)},
	{"one endpoint, with affinity", flipOf(withAffinity, endpointsPerService)},
	{"one endpoint, on UDP", flipOf(func(s *objects.Service) { s.Spec.Ports[0] = objects.Port(lab.UDP, 53, 5353) }, endpointsPerService)},
	{"one endpoint, with zone hints", func(b *builder, name string) *toggle {
		return flipToggle(hintAtOwnZones(b.back(newService(name), 3*endpointsPerService)))
	}},
	{"from 10 to 17 endpoints", func(b *builder, name string) *toggle {
		all := b.back(newService(name), 17)
		more := slicesIn(all)[0]
		fewer := more.DeepCopy()
		fewer.Endpoints = fewer.Endpoints[:10]
		return &toggle{fixed: all[:1], states: [2]objects.Object{fewer, more}}
	}},
	{"a new Service", creationOf(func(*builder, *objects.Service) {})},
	{"a new Service, with affinity", creationOf(func(_ *builder, s *objects.Service) { withAffinity(s) })},
	{"a new Service, with source ranges", creationOf(func(b *builder, s *objects.Service) { b.balance(s).Spec.LoadBalancerSourceRanges = b.sourceRanges() })},
	{"other source ranges", editOf(func(b *builder, s *corev1.Service, _ bool) { s.Spec.LoadBalancerSourceRanges = b.sourceRanges() })},
	{"another traffic policy", editOf(func(b *builder, s *corev1.Service, edited bool) {
		if edited {
			s.Spec.ExternalTrafficPolicy, s.Spec.HealthCheckNodePort = corev1.ServiceExternalTrafficPolicyLocal, b.nodePort()
		}
	})},
	{"another port", editOf(func(_ *builder, s *corev1.Service, edited bool) {
		if edited {
			s.Spec.Ports[0].Port++
		}
	})},
}

func kindNames() (names []figure) {
	for _, k := range kinds {
		names = append(names, k.name)
	}
	return names
}

func endpointOf(endpoints int) kind {
	return kind{figure(fmt.Sprint("one endpoint of ", endpoints)), flipOf(func(*objects.Service) {}, endpoints)}
}

func withAffinity(s *objects.Service) { s.Affinity(corev1.DefaultClientIPServiceAffinitySeconds) }

func flipOf(adjust func(*objects.Service), endpoints int) func(*builder, string) *toggle {
	return func(b *builder, name string) *toggle {
		service := newService(name)
		adjust(service)
		return flipToggle(b.back(service, endpoints))
	}
}

// flipToggle flips an endpoint in the zone of the measured node, so that hints do not hide it.
func flipToggle(all []objects.Object) *toggle {
	slice := slicesIn(all)[len(all)/2-1]
	inZone := slices.IndexFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return *e.Zone == nodeZone })
	slice.Endpoints[0], slice.Endpoints[inZone] = slice.Endpoints[inZone], slice.Endpoints[0]
	fixed := slices.DeleteFunc(all, func(o objects.Object) bool { return o == slice })
	return &toggle{fixed: fixed, states: [2]objects.Object{slice, flip(slice.DeepCopy())}}
}

func creationOf(adjust func(*builder, *objects.Service)) func(*builder, string) *toggle {
	return func(b *builder, name string) *toggle {
		service := newService(name)
		adjust(b, service)
		return &toggle{fixed: b.back(service, endpointsPerService)[1:], states: [2]objects.Object{nil, service}}
	}
}

// editOf changes a LoadBalancer Service.
func editOf(edit func(b *builder, s *corev1.Service, edited bool)) func(*builder, string) *toggle {
	return func(b *builder, name string) *toggle {
		service := b.balance(newService(name))
		t := &toggle{fixed: b.back(service, endpointsPerService)[1:]}
		for i := range t.states {
			version := service.DeepCopy()
			edit(b, version, i == 1)
			t.states[i] = version
		}
		return t
	}
}

// toggle takes one object back and forth between two states. In a nil state it does not exist.
type toggle struct {
	name   figure
	fixed  []objects.Object
	states [2]objects.Object
	at     int
}

func (b *builder) toggles(prefix string, of []kind) (all []*toggle) {
	for i, k := range of {
		t := k.build(b, fmt.Sprint(prefix, "-", i))
		t.name, all = k.name, append(all, t)
	}
	return all
}

// initial returns the objects that must exist before the first change.
func (t *toggle) initial() []objects.Object {
	if t.states[0] == nil {
		return t.fixed
	}
	return append(slices.Clip(t.fixed), t.states[0])
}

func (t *toggle) change(ctx context.Context, store objects.Store) error {
	t.at = 1 - t.at
	if t.states[t.at] == nil {
		return store.Delete(ctx, t.states[1-t.at])
	}
	return store.Apply(ctx, t.states[t.at])
}
