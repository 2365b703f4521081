package nftables

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// This file has the kernel's expressions, from which rules.go builds rules. Each
// is encoded exactly as the kernel lists it, so rules are compared without decoding.

// key loads a set's key into the registers. Its number field is random, from offset up.
func (r *rules) key(s *set, modulus, offset uint32) *rules {
	var at uint32
	for _, f := range s.key {
		if f == number {
			r.numgen(register(at), modulus, offset)
		} else {
			r.load(f, register(at))
		}
		at += f.size(r.family)
	}
	return r
}

// register returns the register that starts at a byte offset. The kernel lists
// every fourth 32-bit register under the name of the 128-bit one that it begins.
func register(at uint32) uint32 {
	if at%16 == 0 {
		return unix.NFT_REG_1 + at/16
	}
	return unix.NFT_REG32_00 + at/4
}

func (r *rules) load(f field, into uint32) *rules {
	base, size := uint32(unix.NFT_PAYLOAD_NETWORK_HEADER), f.size(r.family)
	offset := [...]uint32{state.IPv4: 12, state.IPv6: 8}[r.family]
	switch f {
	case protocol:
		return r.meta(unix.NFT_META_L4PROTO, unix.NFTA_META_DREG, into)
	case priority:
		return r.meta(unix.NFT_META_PRIORITY, unix.NFTA_META_DREG, into)
	case destPort:
		base, offset, size = unix.NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2
	case destAddr:
		offset += size
	}
	return r.payload(base, offset, size, into)
}

func (r *rules) payload(base, offset, size, into uint32) *rules {
	return r.expression("payload").arg(unix.NFTA_PAYLOAD_DREG, into).arg(unix.NFTA_PAYLOAD_BASE, base).
		arg(unix.NFTA_PAYLOAD_OFFSET, offset).arg(unix.NFTA_PAYLOAD_LEN, size).end()
}

func (r *rules) meta(key uint32, direction uint16, register uint32) *rules {
	return r.expression("meta").arg(unix.NFTA_META_KEY, key).arg(direction, register).end()
}

func (r *rules) conntrack(key uint32) *rules {
	return r.expression("ct").arg(unix.NFTA_CT_KEY, key).arg(unix.NFTA_CT_DREG, unix.NFT_REG_1).end()
}

func (r *rules) numgen(into, modulus, offset uint32) {
	r.expression("numgen").arg(unix.NFTA_NG_DREG, into).arg(unix.NFTA_NG_MODULUS, modulus).
		arg(unix.NFTA_NG_TYPE, unix.NFT_NG_RANDOM).arg(unix.NFTA_NG_OFFSET, offset).end()
}

// lookup leaves its expression open, for a map's destination register.
func (r *rules) lookup(s *set, flags uint32) *rules {
	r.expression("lookup").String(unix.NFTA_LOOKUP_SET, s.name)
	return r.arg(unix.NFTA_LOOKUP_SREG, unix.NFT_REG_1).arg(unix.NFTA_LOOKUP_FLAGS, flags)
}

func (r *rules) compare(op comparison, value []byte) *rules {
	return r.expression("cmp").arg(unix.NFTA_CMP_SREG, unix.NFT_REG_1).arg(unix.NFTA_CMP_OP, uint32(op)).data(unix.NFTA_CMP_DATA, value).end()
}

func (r *rules) bitwise(and, xor []byte) *rules { return r.bitwiseIn(unix.NFT_REG_1, and, xor) }

func (r *rules) bitwiseIn(register uint32, and, xor []byte) *rules {
	return r.expression("bitwise").arg(unix.NFTA_BITWISE_SREG, register).arg(unix.NFTA_BITWISE_DREG, register).
		arg(unix.NFTA_BITWISE_LEN, uint32(len(and))).data(unix.NFTA_BITWISE_MASK, and).data(unix.NFTA_BITWISE_XOR, xor).end()
}

func (r *rules) hasBit(bit uint32) *rules {
	return r.bitwise(hostOrder(bit), hostOrder(0)).compare(isNot, hostOrder(0))
}

func (r *rules) changeMark(and, xor uint32) *rules {
	return r.meta(unix.NFT_META_MARK, unix.NFTA_META_DREG, unix.NFT_REG_1).bitwise(hostOrder(and), hostOrder(xor)).
		meta(unix.NFT_META_MARK, unix.NFTA_META_SREG, unix.NFT_REG_1)
}

func (r *rules) dnat(portRegister uint32) {
	r.expression("nat").arg(unix.NFTA_NAT_TYPE, unix.NFT_NAT_DNAT).arg(unix.NFTA_NAT_FAMILY, uint32(nfnetlink.Family(r.family))).
		arg(unix.NFTA_NAT_REG_ADDR_MIN, unix.NFT_REG_1).arg(unix.NFTA_NAT_REG_PROTO_MIN, portRegister).end()
}

func (r *rules) verdict(code int32, chain string) {
	r.expression("immediate").arg(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_VERDICT)
	putVerdict(&r.Builder, unix.NFTA_IMMEDIATE_DATA, code, chain)
	r.end()
}

func (r *rules) expression(name string) *rules {
	r.item = r.Begin(unix.NFTA_LIST_ELEM)
	r.String(unix.NFTA_EXPR_NAME, name)
	r.arguments = r.Begin(unix.NFTA_EXPR_DATA)
	return r
}

func (r *rules) arg(kind uint16, value uint32) *rules {
	r.Uint32(kind, value)
	return r
}

func (r *rules) data(kind uint16, value []byte) *rules {
	putData(&r.Builder, kind, value)
	return r
}

func (r *rules) end() *rules {
	r.End(r.arguments, r.item, r.list)
	return r
}

func putData(b *nfnetlink.Builder, kind uint16, value []byte) {
	data := b.Begin(kind)
	b.Bytes(unix.NFTA_DATA_VALUE, value)
	b.End(data)
}

func putVerdict(b *nfnetlink.Builder, kind uint16, code int32, chain string) {
	data, verdict := b.Begin(kind), b.Begin(unix.NFTA_DATA_VERDICT)
	b.Uint32(unix.NFTA_VERDICT_CODE, uint32(code))
	if chain != "" {
		b.String(unix.NFTA_VERDICT_CHAIN, chain)
	}
	b.End(verdict, data)
}

func hostOrder(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

// sameLists reports whether two lists are as long as each other, and match item by item.
func sameLists(ours, theirs nfnetlink.Attrs, match func(ours, theirs nfnetlink.Attrs) bool) bool {
	for our := range ours.Values() {
		their, rest := theirs.Cut()
		if their == nil || !match(our, their) {
			return false
		}
		theirs = rest
	}
	return len(theirs) == 0
}

// sameRules reports whether the kernel's rules are those that we rendered.
func sameRules(ours, theirs nfnetlink.Attrs) bool {
	return sameLists(ours, theirs, func(our, their nfnetlink.Attrs) bool { return sameLists(our, their, nfnetlink.Attrs.SubsetOf) })
}
