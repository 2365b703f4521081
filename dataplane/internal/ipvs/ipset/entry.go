package ipset

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"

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

func (entry Entry) encode(e *netlink.AttributeEncoder, kind Type) {
	nest(e, nl.IPSET_ATTR_DATA, func(e *netlink.AttributeEncoder) {
		if kind != Ports {
			encodeAddr(e, nl.IPSET_ATTR_IP, entry.Addr)
		}
		if kind != Addrs {
			e.Uint16(nl.IPSET_ATTR_PORT|netlink.NetByteOrder, entry.Port)
		}
		if kind != Addrs && kind != Ports {
			e.Uint8(nl.IPSET_ATTR_PROTO, uint8(entry.Protocol))
		}
		if kind == SocketAddrs || kind == SocketNets {
			encodeAddr(e, nl.IPSET_ATTR_IP2, entry.Peer.Addr())
		}
		if kind == SocketNets {
			e.Uint8(nl.IPSET_ATTR_CIDR2, uint8(entry.Peer.Bits()))
		}
	})
}

func encodeAddr(e *netlink.AttributeEncoder, attribute uint16, addr netip.Addr) {
	var kind uint16 = nl.IPSET_ATTR_IPADDR_IPV6
	if addr.Is4() {
		kind = nl.IPSET_ATTR_IPADDR_IPV4
	}
	nest(e, attribute, func(e *netlink.AttributeEncoder) { e.Bytes(kind|netlink.NetByteOrder, addr.AsSlice()) })
}

func decodeEntry(d *netlink.AttributeDecoder) Entry {
	var (
		entry Entry
		peer  netip.Addr
		bits  int
	)
	each(d, func(d *netlink.AttributeDecoder) {
		switch d.Type() {
		case nl.IPSET_ATTR_IP:
			entry.Addr = decodeAddr(d)
		case nl.IPSET_ATTR_PORT:
			entry.Port = d.Uint16()
		case nl.IPSET_ATTR_PROTO:
			entry.Protocol = state.Protocol(d.Uint8())
		case nl.IPSET_ATTR_IP2:
			peer = decodeAddr(d)
		case nl.IPSET_ATTR_CIDR2:
			bits = int(d.Uint8())
		}
	})
	if peer.IsValid() {
		entry.Peer = netip.PrefixFrom(peer, cmp.Or(bits, peer.BitLen()))
	}
	return entry
}

func decodeAddr(d *netlink.AttributeDecoder) (addr netip.Addr) {
	each(d, func(d *netlink.AttributeDecoder) { addr, _ = netip.AddrFromSlice(d.Bytes()) })
	return addr
}

// nest writes an attribute that holds others.
func nest(e *netlink.AttributeEncoder, attribute uint16, fill func(*netlink.AttributeEncoder)) {
	e.Nested(attribute, func(e *netlink.AttributeEncoder) error {
		fill(e)
		return nil
	})
}

// each calls visit on the attributes inside the current one.
func each(d *netlink.AttributeDecoder, visit func(*netlink.AttributeDecoder)) {
	d.Nested(func(d *netlink.AttributeDecoder) error {
		for d.Next() {
			visit(d)
		}
		return nil
	})
}
