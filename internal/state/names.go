package state

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Name identifies a namespaced object as "namespace/name".
type Name string

// Unnamed is the one entry of a layer that is no Service: the cluster's record
// in the cluster layer, and the Node's in its own.
const Unnamed Name = ""

// NewName joins a namespace and a name.
func NewName(namespace, name string) Name { return Name(namespace + "/" + name) }

// Split returns the namespace and the name.
func (n Name) Split() (namespace, name string) {
	namespace, name, _ = strings.Cut(string(n), "/")
	return namespace, name
}

// Valid reports whether the name has both of its parts, and no more.
func (n Name) Valid() bool {
	namespace, name := n.Split()
	return namespace != "" && name != "" && !strings.Contains(name, "/")
}

// Family is an IP family. It can index an array of length len(Families).
type Family uint8

// The IP families.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists both families.
var Families = [...]Family{IPv4, IPv6}

// FamilyOf returns the family of a valid address.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// Unspecified returns the family's all-zero address.
func (f Family) Unspecified() netip.Addr {
	return [...]netip.Addr{IPv4: netip.IPv4Unspecified(), IPv6: netip.IPv6Unspecified()}[f]
}

// Loopback returns the family's usual loopback address.
func (f Family) Loopback() netip.Addr {
	return [...]netip.Addr{IPv4: netip.AddrFrom4([4]byte{127, 0, 0, 1}), IPv6: netip.IPv6Loopback()}[f]
}

func (f Family) String() string { return [...]string{IPv4: "IPv4", IPv6: "IPv6"}[f] }

// Protocol is a transport protocol. Its value is the IP protocol number.
type Protocol uint8

// The protocols that a Service can use.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

var protocols = map[Protocol]struct {
	name string
	wire pb.Protocol
}{TCP: {"tcp", pb.Protocol_PROTOCOL_TCP}, UDP: {"udp", pb.Protocol_PROTOCOL_UDP}, SCTP: {"sctp", pb.Protocol_PROTOCOL_SCTP}}

// String returns the name that netfilter's tools use.
func (p Protocol) String() string { return cmp.Or(protocols[p].name, strconv.Itoa(int(p))) }

// Proto returns the protocol's wire form.
func (p Protocol) Proto() pb.Protocol { return protocols[p].wire }

// ProtocolFromProto reads the wire form.
func ProtocolFromProto(p pb.Protocol) (_ Protocol, known bool) {
	for _, protocol := range [...]Protocol{TCP, UDP, SCTP} {
		if protocol.Proto() == p {
			return protocol, true
		}
	}
	return 0, false
}

// Socket is an address, protocol and port that clients dial. A NodePort has
// its family's unspecified address.
type Socket struct {
	Addr     netip.Addr
	Protocol Protocol
	Port     uint16
}

// AddrPort returns the socket without its protocol.
func (s Socket) AddrPort() netip.AddrPort { return netip.AddrPortFrom(s.Addr, s.Port) }

// Compare orders sockets by address, port and protocol.
func (s Socket) Compare(other Socket) int {
	return cmp.Or(s.AddrPort().Compare(other.AddrPort()), cmp.Compare(s.Protocol, other.Protocol))
}

func (s Socket) String() string {
	if s.Addr.IsUnspecified() {
		return fmt.Sprintf("%s NodePort %d/%s", FamilyOf(s.Addr), s.Port, s.Protocol)
	}
	return fmt.Sprintf("%s/%s", s.AddrPort(), s.Protocol)
}

// Versions are the Kubernetes resource versions that a view reflects.
type Versions struct {
	Services, Slices, Nodes uint64
}

// VersionsFromProto reads the wire form; nil gives zeros.
func VersionsFromProto(v *pb.Versions) Versions {
	return Versions{Services: v.GetServices(), Slices: v.GetEndpointSlices(), Nodes: v.GetNodes()}
}

// Proto returns the wire form.
func (v Versions) Proto() *pb.Versions {
	return &pb.Versions{Services: v.Services, EndpointSlices: v.Slices, Nodes: v.Nodes}
}

// Behind reports whether v is older than other for any resource.
func (v Versions) Behind(other Versions) bool {
	return v.Services < other.Services || v.Slices < other.Slices || v.Nodes < other.Nodes
}
