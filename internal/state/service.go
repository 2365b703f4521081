package state

import (
	"iter"
	"net/netip"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/sorted"
)

// Service is one Service in one family, as one node forwards it. It is not
// changed once it has been built.
type Service struct {
	Name Name
	Addresses
	InternalLocal   bool
	ExternalLocal   bool
	Affinity        time.Duration // 0 for none
	HealthCheckPort uint16        // 0 for none
	Ports           []Port
}

// MaxAffinityEndpoints bounds the endpoints of one port with session affinity. A
// first packet looks for its client under each of them in turn.
const MaxAffinityEndpoints = 16_000

// Endpoints is a set of endpoints.
type Endpoints = sorted.Set[netip.AddrPort]

// HasNodePort reports whether any of the Service's frontends is a NodePort.
func (s *Service) HasNodePort() bool {
	return slices.ContainsFunc(s.Ports, func(p Port) bool {
		return slices.ContainsFunc(p.Frontends, func(f Frontend) bool { return f.Kind == NodePort })
	})
}

// Port is one port of a Service.
type Port struct {
	Name     string
	Protocol Protocol
	// Frontends are those that the port owns; no other port has any of them.
	Frontends []Frontend
	// Cluster takes traffic under the Cluster policy. It is empty exactly when
	// the port has no endpoints anywhere.
	Cluster Endpoints
	// SelectedBy is the layer that Cluster came from.
	SelectedBy Level
	// Local takes traffic under the Local policy. It is filled in under either.
	Local Endpoints
	// LocalDraining says that Local is terminating, because none here is ready.
	LocalDraining bool
	// Serving has every endpoint that serves, whether or not this node sends it new
	// flows. It keeps those that it has. It is filled in only for UDP ports.
	Serving Endpoints
	// Unplaced has the endpoints whose slice names no node.
	Unplaced Endpoints
}

// Frontend is something that clients dial.
type Frontend struct {
	Kind FrontendKind
	Socket
}

// FrontendKind tells how a Service came by a frontend.
type FrontendKind uint8

// The kinds of frontend. All but the first are external.
const (
	ClusterIP FrontendKind = iota
	NodePort
	LoadBalancerIP
	ExternalIP
)

func (k FrontendKind) String() string {
	return [...]string{"ClusterIP", "NodePort", "LoadBalancerIP", "ExternalIP"}[k]
}

// Frontends yields everything that a port claims on these addresses.
func (a *Addresses) Frontends(port PortSpec) iter.Seq[Frontend] {
	return func(yield func(Frontend) bool) {
		on := func(kind FrontendKind, number uint16, addrs ...netip.Addr) bool {
			for _, addr := range addrs {
				if number != 0 && !yield(Frontend{kind, Socket{addr, port.Protocol, number}}) {
					return false
				}
			}
			return true
		}
		_ = on(ClusterIP, port.Port, a.ClusterIP) &&
			on(NodePort, port.NodePort, FamilyOf(a.ClusterIP).Unspecified()) &&
			on(LoadBalancerIP, port.Port, a.LoadBalancerIPs...) &&
			on(ExternalIP, port.Port, a.ExternalIPs...)
	}
}

// Stack is one Service's entry in each layer.
type Stack [len(Levels)]*Entry

// Digest tells this version of a Service from any other.
func (s Stack) Digest() (sum Digest) {
	for _, entry := range s {
		sum = sum.Plus(entry.Digest())
	}
	return sum
}

// MergePrefixes sorts prefixes, in place, and drops those that another covers.
func MergePrefixes(prefixes []netip.Prefix) []netip.Prefix {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	merged := prefixes[:0]
	for _, p := range prefixes {
		if len(merged) == 0 || !merged[len(merged)-1].Contains(p.Addr()) {
			merged = append(merged, p)
		}
	}
	return merged
}

// Equal reports whether two Services, either of which may be nil, are the same.
// The agent skips the write if they are, so it must compare every field.
func (s *Service) Equal(other *Service) bool {
	if s == nil || other == nil {
		return s == other
	}
	return s.Name == other.Name && s.ClusterIP == other.ClusterIP && s.Restricted == other.Restricted &&
		slices.Equal(s.ExternalIPs, other.ExternalIPs) && slices.Equal(s.LoadBalancerIPs, other.LoadBalancerIPs) &&
		slices.Equal(s.SourceRanges, other.SourceRanges) && slices.Equal(s.HostIPs, other.HostIPs) &&
		s.InternalLocal == other.InternalLocal && s.ExternalLocal == other.ExternalLocal &&
		s.Affinity == other.Affinity && s.HealthCheckPort == other.HealthCheckPort &&
		slices.EqualFunc(s.Ports, other.Ports, func(a, b Port) bool {
			return a.Name == b.Name && a.Protocol == b.Protocol && slices.Equal(a.Frontends, b.Frontends) &&
				a.Cluster.Equal(b.Cluster) && a.SelectedBy == b.SelectedBy &&
				a.Local.Equal(b.Local) && a.LocalDraining == b.LocalDraining &&
				a.Unplaced.Equal(b.Unplaced) && a.Serving.Equal(b.Serving)
		})
}
