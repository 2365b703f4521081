package ipset

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Type says which fields of an Entry a set holds.
type Type string

const (
	Addrs       Type = "hash:ip"          // Addr
	Ports       Type = "bitmap:port"      // Port
	Sockets     Type = "hash:ip,port"     // Socket
	SocketAddrs Type = "hash:ip,port,ip"  // Socket, and one address as Peer
	SocketNets  Type = "hash:ip,port,net" // Socket, and a Peer whose length is not zero
)

// Entry is one member of a set. Fields that the set's type lacks are zero.
type Entry struct {
	state.Socket
	Peer netip.Prefix
}

// String spells the entry as the ipset program does.
func (entry Entry) String() string {
	var parts []string
	if entry.Addr.IsValid() {
		parts = append(parts, entry.Addr.String())
	}
	if entry.Protocol != 0 {
		parts = append(parts, fmt.Sprintf("%s:%d", entry.Protocol, entry.Port))
	} else if entry.Port != 0 {
		parts = append(parts, fmt.Sprint(entry.Port))
	}
	if entry.Peer.IsSingleIP() {
		parts = append(parts, entry.Peer.Addr().String())
	} else if entry.Peer.IsValid() {
		parts = append(parts, entry.Peer.String())
	}
	return strings.Join(parts, ",")
}

// bigEndian marks an attribute whose value is in network order. ipset insists on the mark.
const bigEndian = unix.NLA_F_NET_BYTEORDER

func (entry Entry) encode(b *nfnetlink.Builder, kind Type) {
	defer b.End(b.Begin(nl.IPSET_ATTR_DATA))
	if kind != Ports {
		encodeAddr(b, nl.IPSET_ATTR_IP, entry.Addr)
	}
	if kind != Addrs {
		b.Uint16(nl.IPSET_ATTR_PORT|bigEndian, entry.Port)
	}
	if kind != Addrs && kind != Ports {
		b.Bytes(nl.IPSET_ATTR_PROTO, []byte{byte(entry.Protocol)})
	}
	if kind == SocketAddrs || kind == SocketNets {
		encodeAddr(b, nl.IPSET_ATTR_IP2, entry.Peer.Addr())
	}
	if kind == SocketNets {
		b.Bytes(nl.IPSET_ATTR_CIDR2, []byte{byte(entry.Peer.Bits())})
	}
}

func encodeAddr(b *nfnetlink.Builder, attribute uint16, addr netip.Addr) {
	defer b.End(b.Begin(attribute))
	b.Bytes([...]uint16{state.IPv4: nl.IPSET_ATTR_IPADDR_IPV4, state.IPv6: nl.IPSET_ATTR_IPADDR_IPV6}[state.FamilyOf(addr)]|bigEndian, addr.AsSlice())
}

func decodeEntry(a nfnetlink.Attrs) (entry Entry) {
	entry.Addr = decodeAddr(a.Get(nl.IPSET_ATTR_IP))
	entry.Protocol, entry.Port = state.Protocol(a.Get(nl.IPSET_ATTR_PROTO).Uint32()), uint16(a.Get(nl.IPSET_ATTR_PORT).Uint32())
	if peer := decodeAddr(a.Get(nl.IPSET_ATTR_IP2)); peer.IsValid() {
		entry.Peer = netip.PrefixFrom(peer, cmp.Or(int(a.Get(nl.IPSET_ATTR_CIDR2).Uint32()), peer.BitLen()))
	}
	return entry
}

func decodeAddr(a nfnetlink.Attrs) netip.Addr {
	value, _ := a.Cut()
	addr, _ := netip.AddrFromSlice(value)
	return addr
}
