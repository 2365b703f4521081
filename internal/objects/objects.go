// Package objects is what the control plane keeps of Services, EndpointSlices,
// Nodes and ServiceCIDRs: only the fields that decide where packets go. It
// converts them from the API's types, and never talks to the API server.
// An object is not changed once it has been built, so it is shared without locks.
package objects

import (
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Service is a Service that Switchyard proxies.
type Service struct {
	Name    state.Name
	UID     types.UID
	Created int64 // Unix seconds
	// Spec lacks Conflicts and HostIPs. They depend on other objects, so package view adds them.
	Spec     state.Spec
	Problems []Problem
	// WantsSlices says that it has a selector and is not being deleted, so the
	// EndpointSlice controller leaves it a slice in each family.
	WantsSlices bool
	// Unguarded says that it has the label that ends holds.
	Unguarded bool
}

// GuardLabel, with the value "off" on a Service or a Node, keeps its endpoints from being held.
const GuardLabel = "switchyard/endpoint-guard"

func unguarded(labels map[string]string) bool { return labels[GuardLabel] == "off" }

// Problem is something about a Service that its owner should be told.
type Problem struct {
	Reason Reason
	Note   string
}

// Reason is the reason of the Event that reports a Problem.
type Reason string

// The reasons.
const (
	UnusableField    Reason = "UnusableField"
	FamilyLeftOpen   Reason = "SourceRangesLeaveFamilyOpen"
	FrontendConflict Reason = "FrontendConflict"
	FrontendReserved Reason = "FrontendReserved"
	LimitExceeded    Reason = "LimitExceeded"
)

// Reasons lists them all.
var Reasons = []Reason{UnusableField, FamilyLeftOpen, FrontendConflict, FrontendReserved, LimitExceeded}

// Slice is an EndpointSlice of some Service.
type Slice struct {
	Name      state.Name
	Service   state.Name
	Family    state.Family
	Ports     []SlicePort
	Endpoints []Endpoint
}

// SlicePort is the port on which a slice's endpoints serve a Service port.
type SlicePort struct {
	Name     string
	Protocol state.Protocol
	Port     uint16
}

// Endpoint is one endpoint of a slice.
type Endpoint struct {
	Addr                        netip.Addr
	Node                        string
	Pod                         string // its name; empty if the slice gives none
	Ready, Serving, Terminating bool
	ForZones, ForNodes          []string
}

// Draining reports whether the endpoint is a last resort for new connections.
func (e *Endpoint) Draining() bool { return e.Serving && e.Terminating }

// Usable reports whether the endpoint can get new connections at all.
func (e *Endpoint) Usable() bool { return e.Ready || e.Draining() }

// Equal reports whether both are the same in every field.
func (e *Endpoint) Equal(other *Endpoint) bool {
	return e.Addr == other.Addr && e.Node == other.Node && e.Pod == other.Pod &&
		e.Ready == other.Ready && e.Serving == other.Serving && e.Terminating == other.Terminating &&
		slices.Equal(e.ForZones, other.ForZones) && slices.Equal(e.ForNodes, other.ForNodes)
}

// Node is a Node.
type Node struct {
	state.Node
	// AllAddrs has every address of the machine, not only the first of each family.
	AllAddrs []netip.Addr
	// WantsAgent says that it matches the agents' node selector.
	WantsAgent bool
	// Taints are the keys of its taints, in their order.
	Taints []string
	// Ready is the status of that condition, and empty if there is none.
	Ready corev1.ConditionStatus
	// ReadySince is the first resource version at which that status was seen. The store sets it.
	ReadySince uint64
	// Unguarded says that it has the label that ends holds.
	Unguarded bool
}

// ServiceCIDR is a ServiceCIDR.
type ServiceCIDR struct {
	Ranges []netip.Prefix
}

// Flips has, for the endpoints of one slice that have turned ready or unready, the resource version at which they last did.
type Flips map[netip.Addr]uint64

// Usable reports whether any of its endpoints can get new connections.
func (s *Slice) Usable() bool {
	return slices.ContainsFunc(s.Endpoints, func(e Endpoint) bool { return e.Usable() })
}

// Find returns the first copy of an address, or nil. It tries the hint's place first.
func (s *Slice) Find(addr netip.Addr, hint int) *Endpoint {
	if hint >= len(s.Endpoints) || s.Endpoints[hint].Addr != addr {
		if hint = slices.IndexFunc(s.Endpoints, func(e Endpoint) bool { return e.Addr == addr }); hint < 0 {
			return nil
		}
	}
	return &s.Endpoints[hint]
}

// Batch is the objects that changed since the batch before. A nil object has been deleted.
type Batch struct {
	Services     map[state.Name]*Service
	Slices       map[state.Name]*Slice
	Nodes        map[string]*Node
	ServiceCIDRs map[string]*ServiceCIDR
	// Flips has a key for each slice whose last change came by itself. It lacks
	// those from a listing, which does not show when each change was made.
	Flips map[state.Name]Flips
	// Triggers has, by Service, the times of the events behind its slices' changes.
	Triggers map[state.Name][]time.Time
	// Versions are the lowest resource versions known to give the objects as they now are.
	Versions state.Versions
}
