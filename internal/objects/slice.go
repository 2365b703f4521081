package objects

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

var families = map[discoveryv1.AddressType]state.Family{discoveryv1.AddressTypeIPv4: state.IPv4, discoveryv1.AddressTypeIPv6: state.IPv6}

// NewSlice converts an EndpointSlice. It returns nil for one that no proxied Service can use.
func NewSlice(object *discoveryv1.EndpointSlice) *Slice {
	service := object.Labels[discoveryv1.LabelServiceName]
	family, known := families[object.AddressType]
	if service == "" || !known || !proxied(object.Labels) {
		return nil
	}
	s := &Slice{
		Name:      state.NewName(object.Namespace, object.Name),
		Service:   state.NewName(object.Namespace, service),
		Family:    family,
		Endpoints: make([]Endpoint, 0, len(object.Endpoints)),
	}
	for _, port := range object.Ports {
		protocol, known := protocols[ptr.Deref(port.Protocol, corev1.ProtocolTCP)]
		// The API does not check the range of a slice's port.
		if number := ptr.Deref(port.Port, 0); known && port.Name != nil && ValidPort(number) {
			s.Ports = append(s.Ports, SlicePort{*port.Name, protocol, uint16(number)})
		}
	}
	for i := range object.Endpoints {
		if e, ok := newEndpoint(&object.Endpoints[i]); ok && state.FamilyOf(e.Addr) == s.Family {
			s.Endpoints = append(s.Endpoints, e)
		}
	}
	return s
}

// ValidPort reports whether a number is from 1 to 65535.
func ValidPort(number int32) bool { return number > 0 && number < 1<<16 }

func newEndpoint(object *discoveryv1.Endpoint) (e Endpoint, ok bool) {
	if len(object.Addresses) == 0 {
		return e, false
	}
	e = Endpoint{
		Node:        ptr.Deref(object.NodeName, ""),
		Ready:       ptr.Deref(object.Conditions.Ready, true),
		Serving:     ptr.Deref(object.Conditions.Serving, true),
		Terminating: ptr.Deref(object.Conditions.Terminating, false),
	}
	if target := object.TargetRef; target != nil && target.Kind == "Pod" {
		e.Pod = target.Name
	}
	if hints := object.Hints; hints != nil {
		for _, zone := range hints.ForZones {
			e.ForZones = append(e.ForZones, zone.Name)
		}
		for _, node := range hints.ForNodes {
			e.ForNodes = append(e.ForNodes, node.Name)
		}
	}
	e.Addr, ok = ParseAddr(object.Addresses[0])
	return e, ok
}

// TriggerTime returns when the pod or Service changed that caused this version
// of the slice, or the zero time.
func TriggerTime(object *discoveryv1.EndpointSlice) time.Time {
	at, _ := time.Parse(time.RFC3339Nano, object.Annotations[corev1.EndpointsLastChangeTriggerTime])
	return at
}
