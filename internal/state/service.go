package state

import (
	"iter"
	"net/netip"
	"slices"
	"time"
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

// Port is one port of a Service. Its endpoint lists are sorted.
type Port struct {
	Name     string
	Protocol Protocol
	// Frontends are those that the port owns; no other port has any of them.
	Frontends []Frontend
	// Cluster takes traffic under the Cluster policy. It is empty exactly when
	// the port has no endpoints anywhere.
	Cluster []netip.AddrPort
	// SelectedBy is the layer that Cluster came from.
	SelectedBy Level
	// Local takes traffic under the Local policy. It is filled in under either.
	Local []netip.AddrPort
	// LocalDraining says that Local is terminating, because none here is ready.
	LocalDraining bool
	// StillServing has the endpoints that serve but are not in Cluster. Their
	// flows are kept. It is filled in only for UDP ports.
	StillServing []netip.AddrPort
	// Unplaced has the endpoints whose slice names no node.
	Unplaced []netip.AddrPort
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

// Resolve lays the entries over one another. It returns nil if the Service
// does not exist in the family.
func (s Stack) Resolve(family Family) (*Service, error) {
	if s[Cluster].Header() == "" || s[Cluster].Name() == Unnamed {
		return nil, nil
	}
	spec, err := DecodeSpec(s[Cluster].Header())
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(spec.Families, func(a Addresses) bool { return FamilyOf(a.ClusterIP) == family })
	if i < 0 {
		return nil, nil
	}
	service := &Service{
		Name: s[Cluster].Name(), Addresses: spec.Families[i],
		InternalLocal: spec.InternalLocal, ExternalLocal: spec.ExternalLocal,
		Affinity: spec.Affinity, HealthCheckPort: spec.HealthCheckPort,
		Ports: make([]Port, len(spec.Ports)),
	}
	slices.SortFunc(spec.Conflicts, Socket.Compare)
	ports := make(map[string]*Port, len(spec.Ports))
	for i, portSpec := range spec.Ports {
		port := &service.Ports[i]
		port.Name, port.Protocol, ports[portSpec.Name] = portSpec.Name, portSpec.Protocol, port
		for frontend := range service.Frontends(portSpec) {
			if _, inConflict := slices.BinarySearchFunc(spec.Conflicts, frontend.Socket, Socket.Compare); !inConflict {
				port.Frontends = append(port.Frontends, frontend)
			}
		}
	}
	for _, level := range Levels {
		for _, record := range s[level].Endpoints() {
			e, err := DecodeEndpoint(record)
			if err != nil {
				return nil, err
			}
			if port := ports[e.PortName]; port != nil && FamilyOf(e.Target.Addr()) == family {
				port.add(level, e)
			}
		}
	}
	for i := range service.Ports {
		service.Ports[i].normalise()
	}
	return service, nil
}

// add takes endpoints in the order of their levels.
func (p *Port) add(level Level, e Endpoint) {
	if e.Unplaced {
		p.Unplaced = append(p.Unplaced, e.Target)
	}
	switch e.Role {
	case RoleCluster:
		if level > p.SelectedBy {
			if p.Protocol == UDP {
				p.StillServing = append(p.StillServing, p.Cluster...)
			}
			p.SelectedBy, p.Cluster = level, nil
		}
		p.Cluster = append(p.Cluster, e.Target)
	case RoleLocal:
		p.Local, p.LocalDraining = append(p.Local, e.Target), e.Draining
	case RoleStillServing:
		p.StillServing = append(p.StillServing, e.Target)
	}
}

func (p *Port) normalise() {
	for _, list := range [...]*[]netip.AddrPort{&p.Cluster, &p.Local, &p.StillServing, &p.Unplaced} {
		slices.SortFunc(*list, netip.AddrPort.Compare)
		*list = slices.Compact(*list)
	}
	p.StillServing = slices.DeleteFunc(p.StillServing, func(e netip.AddrPort) bool { return Contains(p.Cluster, e) })
}

// Contains reports whether one of a Port's endpoint lists has an endpoint.
func Contains(sorted []netip.AddrPort, endpoint netip.AddrPort) bool {
	_, found := slices.BinarySearchFunc(sorted, endpoint, netip.AddrPort.Compare)
	return found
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
				slices.Equal(a.Cluster, b.Cluster) && a.SelectedBy == b.SelectedBy &&
				slices.Equal(a.Local, b.Local) && a.LocalDraining == b.LocalDraining &&
				slices.Equal(a.Unplaced, b.Unplaced) && slices.Equal(a.StillServing, b.StillServing)
		})
}
