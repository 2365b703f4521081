package objects

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// Endpoint is a backend in both families. Its methods return a changed copy.
type Endpoint struct {
	IP lab.Addrs
	// Node is empty for an endpoint that names none.
	Node string
	// Pod is empty for one that names none.
	Pod        string
	Conditions discoveryv1.EndpointConditions
	Hints      discoveryv1.EndpointHints
}

// Ready returns a pod as a ready endpoint.
func Ready(pod *lab.Pod) Endpoint {
	return Endpoint{IP: pod.IP, Node: pod.Node.Name, Pod: pod.Name}.With(true, true, false)
}

// Unready returns a pod as an endpoint that does not serve.
func Unready(pod *lab.Pod) Endpoint { return Ready(pod).With(false, false, false) }

// Draining returns a pod as an endpoint that is terminating but still serves.
func Draining(pod *lab.Pod) Endpoint { return Ready(pod).With(false, true, true) }

// With sets the conditions.
func (e Endpoint) With(ready, serving, terminating bool) Endpoint {
	e.Conditions = discoveryv1.EndpointConditions{Ready: &ready, Serving: &serving, Terminating: &terminating}
	return e
}

// ForZones sets the zone hints.
func (e Endpoint) ForZones(zones ...string) Endpoint {
	e.Hints.ForZones = nil
	for _, zone := range zones {
		e.Hints.ForZones = append(e.Hints.ForZones, discoveryv1.ForZone{Name: zone})
	}
	return e
}

// ForNodes sets the node hints.
func (e Endpoint) ForNodes(nodes ...string) Endpoint {
	e.Hints.ForNodes = nil
	for _, node := range nodes {
		e.Hints.ForNodes = append(e.Hints.ForNodes, discoveryv1.ForNode{Name: node})
	}
	return e
}

// Backed returns the Service and its [Service.Slices] of the group "main",
// ready to be applied.
func (s *Service) Backed(endpoints ...Endpoint) []Object {
	return append([]Object{s}, s.Slices("main", endpoints...)...)
}

// BackedBy is [Service.Backed] for pods that are all ready.
func (s *Service) BackedBy(pods ...*lab.Pod) []Object {
	var endpoints []Endpoint
	for _, pod := range pods {
		endpoints = append(endpoints, Ready(pod))
	}
	return s.Backed(endpoints...)
}

// Slices returns a [Service.Slice] for each of the Service's families.
func (s *Service) Slices(group string, endpoints ...Endpoint) []Object {
	var all []Object
	for _, name := range s.Spec.IPFamilies {
		for _, family := range lab.Families {
			if family.String() == string(name) {
				all = append(all, s.Slice(group, family, endpoints...))
			}
		}
	}
	return all
}

// Slice returns a slice with all of the Service's ports. The group tells it from
// the Service's other slices. An API server takes 1,000 endpoints in one.
func (s *Service) Slice(group string, family lab.Family, endpoints ...Endpoint) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		TypeMeta: metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSlice"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: s.Namespace,
			Name:      s.Name + "-" + group + "-" + strings.ToLower(family.String()),
			Labels:    map[string]string{discoveryv1.LabelServiceName: s.Name},
		},
		AddressType: discoveryv1.AddressType(family.String()),
	}
	for _, port := range s.Spec.Ports {
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: &port.TargetPort.IntVal})
	}
	for _, e := range endpoints {
		endpoint := discoveryv1.Endpoint{Addresses: []string{e.IP[family].String()}, Conditions: e.Conditions}
		if e.Node != "" {
			endpoint.NodeName = &e.Node
		}
		if e.Pod != "" {
			endpoint.TargetRef = &corev1.ObjectReference{Kind: "Pod", Namespace: s.Namespace, Name: e.Pod}
		}
		if len(e.Hints.ForZones)+len(e.Hints.ForNodes) > 0 {
			endpoint.Hints = &e.Hints
		}
		slice.Endpoints = append(slice.Endpoints, endpoint)
	}
	return slice
}
