package lab

import (
	"encoding/binary"
	"net"
	"net/netip"
)

// Family is an IP family. It indexes [Addrs] and [Prefixes].
type Family int

// The IP families.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists both families, for ranging over.
var Families = []Family{IPv4, IPv6}

// String returns the name that Kubernetes uses.
func (f Family) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// FamilyOf returns the family of an address.
func FamilyOf(address netip.Addr) Family {
	if address.Is4() {
		return IPv4
	}
	return IPv6
}

// Addrs is one address of each family.
type Addrs [2]netip.Addr

// Prefixes is one range of each family.
type Prefixes [2]netip.Prefix

// The ranges that every lab uses.
var (
	PodRange          = prefixes("10.244.0.0/16", "fd00:244::/48")
	ServiceRange      = prefixes("10.96.0.0/16", "fd00:96::/112")
	ExternalRange     = prefixes("198.18.0.0/16", "2001:db8:e::/112")
	LoadBalancerRange = prefixes("198.19.0.0/16", "2001:db8:1b::/112")

	everywhere = prefixes("0.0.0.0/0", "::/0")
)

func prefixes(v4, v6 string) Prefixes {
	return Prefixes{netip.MustParsePrefix(v4), netip.MustParsePrefix(v6)}
}

// Nth returns the address of each range that is n past its first.
func (p Prefixes) Nth(n uint16) (nth Addrs) {
	for family, prefix := range p {
		bytes := prefix.Addr().AsSlice()
		low := bytes[len(bytes)-2:]
		binary.BigEndian.PutUint16(low, binary.BigEndian.Uint16(low)+n)
		nth[family], _ = netip.AddrFromSlice(bytes)
	}
	return nth
}

// Strings returns the ranges as text, IPv4 first.
func (p Prefixes) Strings() []string { return []string{p[IPv4].String(), p[IPv6].String()} }

// String joins the ranges with a comma, as flags take them.
func (p Prefixes) String() string { return p[IPv4].String() + "," + p[IPv6].String() }

// Strings returns the addresses as text, IPv4 first.
func (a Addrs) Strings() []string { return []string{a[IPv4].String(), a[IPv6].String()} }

// Alone returns the ranges that hold only these addresses.
func (a Addrs) Alone() Prefixes {
	return Prefixes{netip.PrefixFrom(a[IPv4], 32), netip.PrefixFrom(a[IPv6], 128)}
}

// within gives the addresses the prefix lengths of a subnet.
func (a Addrs) within(subnet Prefixes) Prefixes {
	return Prefixes{netip.PrefixFrom(a[IPv4], subnet[IPv4].Bits()), netip.PrefixFrom(a[IPv6], subnet[IPv6].Bits())}
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
