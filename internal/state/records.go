package state

import (
	"net/netip"
	"slices"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Spec is a Service without its endpoints. Its fields are those of
// pb.ServiceRecord, and are described there.
type Spec struct {
	Ports           []PortSpec
	Families        []Addresses
	InternalLocal   bool
	ExternalLocal   bool
	Affinity        time.Duration
	HealthCheckPort uint16
	Conflicts       []Socket
}

// PortSpec is one entry of a Service's ports.
type PortSpec struct {
	Name     string
	Protocol Protocol
	Port     uint16
	NodePort uint16
}

// Addresses are a Service's addresses in one family.
type Addresses struct {
	ClusterIP       netip.Addr
	ExternalIPs     []netip.Addr
	LoadBalancerIPs []netip.Addr
	// Restricted limits the load-balancer IPs to SourceRanges, even if that is empty.
	Restricted   bool
	SourceRanges []netip.Prefix
	// HostIPs are those external and load-balancer IPs that belong to a machine
	// of the cluster. No other machine may claim them as its own.
	HostIPs []netip.Addr
}

// Role says what a node does with an endpoint.
type Role = pb.Role

// The roles, which pb.Role describes.
const (
	RoleCluster      = pb.Role_ROLE_CLUSTER
	RoleLocal        = pb.Role_ROLE_LOCAL
	RoleStillServing = pb.Role_ROLE_LINGERING
	RoleIdle         = pb.Role_ROLE_IDLE
)

// Endpoint is one endpoint of one Service port, in one role.
type Endpoint struct {
	PortName string
	Role     Role
	Target   netip.AddrPort
	Draining bool
	Unplaced bool
}

// Node is what an agent needs of its own Node. Name is empty if there is none.
type Node struct {
	Name     string
	Zone     string
	Addrs    []netip.Addr // at most one for each family, the primary first
	PodCIDRs []netip.Prefix
	Eligible bool
}

// Encode returns the Service's record.
func (spec *Spec) Encode() Record {
	r := &pb.ServiceRecord{
		InternalLocal:       spec.InternalLocal,
		ExternalLocal:       spec.ExternalLocal,
		AffinitySeconds:     uint32(spec.Affinity / time.Second),
		HealthCheckNodePort: uint32(spec.HealthCheckPort),
	}
	for _, p := range spec.Ports {
		r.Ports = append(r.Ports, &pb.PortRecord{
			Name: p.Name, Protocol: p.Protocol.Proto(), Port: uint32(p.Port), NodePort: uint32(p.NodePort),
		})
	}
	for _, a := range spec.Families {
		r.Families = append(r.Families, &pb.FamilyRecord{
			ClusterIp:       a.ClusterIP.AsSlice(),
			ExternalIps:     convert(a.ExternalIPs, netip.Addr.AsSlice),
			LoadBalancerIps: convert(a.LoadBalancerIPs, netip.Addr.AsSlice),
			Restricted:      a.Restricted,
			SourceRanges:    convert(a.SourceRanges, encodePrefix),
			HostIps:         convert(a.HostIPs, netip.Addr.AsSlice),
		})
	}
	for _, s := range spec.Conflicts {
		r.Withheld = append(r.Withheld, &pb.SocketRecord{
			Address: s.Addr.AsSlice(), Protocol: s.Protocol.Proto(), Port: uint32(s.Port),
		})
	}
	return Record(Marshal(r))
}

// Encode returns the Node's record.
func (n *Node) Encode() Record {
	return Record(Marshal(&pb.NodeRecord{
		Name: n.Name, Zone: n.Zone, Addresses: convert(n.Addrs, netip.Addr.AsSlice), PodCidrs: convert(n.PodCIDRs, encodePrefix), Eligible: n.Eligible,
	}))
}

// EncodeCluster returns the cluster's record.
func EncodeCluster(serviceCIDRs []netip.Prefix, identity *pb.ClusterIdentity) Record {
	return Record(Marshal(&pb.ClusterRecord{ServiceCidrs: convert(serviceCIDRs, encodePrefix), Identity: identity}))
}

func encodePrefix(p netip.Prefix) *pb.PrefixRecord {
	return &pb.PrefixRecord{Address: p.Addr().AsSlice(), Bits: uint32(p.Bits())}
}

// convert applies f to each value. It returns nil if there are none.
func convert[From, To any](values []From, f func(From) To) (converted []To) {
	converted = slices.Grow(converted, len(values))
	for _, value := range values {
		converted = append(converted, f(value))
	}
	return converted
}
