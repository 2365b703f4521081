package nftables

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strings"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// field is one part of a key or a value.
type field uint8

const (
	sourceAddr field = iota
	destAddr
	protocol
	destPort
	// number is drawn at random, or fixed by the rule. It is in host order.
	number
	// priority is the packet's field of that name, in which affinity's rules keep a number.
	priority
)

// size returns the bytes that a field takes, padding included.
func (f field) size(family state.Family) uint32 {
	if f <= destAddr && family == state.IPv6 {
		return 16
	}
	return 4
}

func sizeOf(fields []field, family state.Family) (size uint32) {
	for _, f := range fields {
		size += f.size(family)
	}
	return size
}

// key is the bytes of an element's key, as the kernel holds them. That of a catch-all element is empty.
type key string

// value is an element's comment, the name of the chain that it jumps to, or the bytes of its data.
type value string

// element is a key in a set. In a set with slots it is a frontend's key, and stands for all its slots.
type element struct {
	set *set
	key key
}

// member is an element with its value.
type member struct {
	element
	value value
}

func addrKey(addr netip.Addr) key { return key(addr.AsSlice()) }

func protocolKey(p state.Protocol) key { return key([]byte{byte(p), 0, 0, 0}) }

func portKey(port uint16) key { return key([]byte{byte(port >> 8), byte(port), 0, 0}) }

func numberKey[N ~uint32](n N) key { return key(hostOrder(uint32(n))) }

func frontendKey(f state.Frontend) key {
	if f.Kind == state.NodePort {
		return protocolKey(f.Protocol) + portKey(f.Port)
	}
	return addrKey(f.Addr) + protocolKey(f.Protocol) + portKey(f.Port)
}

// cutNumber splits a key whose last field is a number.
func (k key) cutNumber() (key, uint32) {
	return k[:len(k)-4], binary.NativeEndian.Uint32([]byte(k[len(k)-4:]))
}

func endpointValue(endpoint netip.AddrPort) value {
	return value(addrKey(endpoint.Addr()) + portKey(endpoint.Port()))
}

// endpoint is the inverse of endpointValue. It is invalid for any other value.
func (v value) endpoint() netip.AddrPort {
	addr, ok := netip.AddrFromSlice([]byte(v[:max(len(v)-4, 0)]))
	if !ok {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16([]byte(v[len(v)-4:])))
}

// object is a chain, or else an element.
type object struct {
	chain string
	element
}

// describe spells an object much as nft would.
func (o object) describe(family state.Family) string {
	if o.set == nil {
		return "chain " + o.chain
	}
	var parts []string
	rest := []byte(o.key)
	for _, f := range o.set.key {
		size := int(f.size(family))
		if len(rest) < size {
			parts = append(parts, "*")
			break
		}
		parts, rest = append(parts, f.describe(rest[:size])), rest[size:]
	}
	return fmt.Sprintf("%s element { %s }", o.set, strings.Join(parts, " . "))
}

func (f field) describe(data []byte) string {
	switch n := binary.NativeEndian.Uint32(data); f {
	case protocol:
		return state.Protocol(data[0]).String()
	case destPort:
		return fmt.Sprint(binary.BigEndian.Uint16(data))
	case number:
		return fmt.Sprint(n)
	case priority:
		return fmt.Sprintf("%x:%x", n>>16, n&0xffff)
	}
	addr, _ := netip.AddrFromSlice(data)
	return addr.String()
}
