package nftables

import (
	"encoding/binary"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// rules renders the rules of one chain, each as a list of the kernel's
// expressions. Every method adds to the rule that was last started, and its
// comment shows how nft prints that.
type rules struct {
	nfnetlink.Builder
	family      state.Family
	affinityIDs affinityIDs
	count       int
	// These are the open rule, its open expression, and that expression's arguments.
	list, item, arguments nfnetlink.Nest
}

// comparison is NFT_CMP_EQ or the like.
type comparison uint32

const (
	is    comparison = unix.NFT_CMP_EQ
	isNot comparison = unix.NFT_CMP_NEQ
	below comparison = unix.NFT_CMP_LT
)

const (
	verdictDrop   = 0
	policyAccept  = 1
	statusDestNAT = 1 << 5 // of a conntrack entry
	stateNew      = 1 << 3
)

// rule starts the next rule.
func (r *rules) rule() *rules {
	r.count++
	r.list = r.Begin(unix.NFTA_RULE_EXPRESSIONS)
	return r
}

// in: ip daddr . meta l4proto . th dport @set
func (r *rules) in(s set) *rules { return r.key(s, 0, 0).lookup(s, 0).end() }

// comesFrom: ip saddr @set
func (r *rules) comesFrom(s set) *rules { return r.load(sourceAddr, register(0)).lookup(s, 0).end() }

// notIn: ip daddr . meta l4proto . th dport != @set
func (r *rules) notIn(s set) *rules { return r.key(s, 0, 0).lookup(s, unix.NFT_LOOKUP_F_INV).end() }

// follow: ip daddr . meta l4proto . th dport vmap @set
func (r *rules) follow(s set) {
	r.key(s, 0, 0).lookup(s, 0).arg(unix.NFTA_LOOKUP_DREG, unix.NFT_REG_VERDICT).end()
}

// draw: dnat to ip daddr . meta l4proto . th dport . numgen random mod slots map @set
func (r *rules) draw(s set, slots uint32) {
	r.key(s, slots, 0).lookup(s, 0).arg(unix.NFTA_LOOKUP_DREG, unix.NFT_REG_1).end()
	r.dnat(register(destAddr.size(r.family)))
}

// sendTo: dnat to endpoint
func (r *rules) sendTo(endpoint netip.AddrPort) {
	r.expression("immediate").arg(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_1).data(unix.NFTA_IMMEDIATE_DATA, endpoint.Addr().AsSlice()).end()
	r.expression("immediate").arg(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_2).
		data(unix.NFTA_IMMEDIATE_DATA, binary.BigEndian.AppendUint16(nil, endpoint.Port())).end()
	r.dnat(unix.NFT_REG_2)
}

// hasAffinity: ip saddr . numgen random mod 1 offset id @affinity
//
// "mod 1" always gives the offset. No other constant in a key loads in every version of nft.
func (r *rules) hasAffinity(id uint32) *rules {
	return r.key(affinity, 1, id).lookup(affinity, 0).end()
}

// setAffinity: update @affinity { ip saddr . numgen random mod 1 offset id timeout lifetime }
func (r *rules) setAffinity(id uint32, lifetime time.Duration) *rules {
	r.key(affinity, 1, id).expression("dynset").arg(unix.NFTA_DYNSET_SREG_KEY, unix.NFT_REG_1).arg(unix.NFTA_DYNSET_OP, unix.NFT_DYNSET_OP_UPDATE)
	r.String(unix.NFTA_DYNSET_SET_NAME, sets[affinity].name)
	r.Uint64(unix.NFTA_DYNSET_TIMEOUT, uint64(lifetime.Milliseconds()))
	return r.end()
}

// chance: numgen random mod total < share, or nothing if that is certain.
func (r *rules) chance(share, total int) *rules {
	if share == total {
		return r
	}
	r.numgen(unix.NFT_REG_1, uint32(total), 0)
	if share == 1 {
		return r.compare(is, hostOrder(0))
	}
	r.expression("byteorder").arg(unix.NFTA_BYTEORDER_SREG, unix.NFT_REG_1).arg(unix.NFTA_BYTEORDER_DREG, unix.NFT_REG_1).
		arg(unix.NFTA_BYTEORDER_OP, unix.NFT_BYTEORDER_HTON).arg(unix.NFTA_BYTEORDER_LEN, 4).arg(unix.NFTA_BYTEORDER_SIZE, 4).end()
	return r.compare(below, binary.BigEndian.AppendUint32(nil, uint32(share)))
}

// carries: meta l4proto tcp
func (r *rules) carries(p state.Protocol) *rules {
	return r.load(protocol, unix.NFT_REG_1).compare(is, []byte{byte(p)})
}

// address: ip saddr prefix
func (r *rules) address(f field, op comparison, prefix netip.Prefix) *rules {
	r.load(f, unix.NFT_REG_1)
	if !prefix.IsSingleIP() {
		mask := net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())
		r.bitwise(mask, make([]byte, len(mask)))
	}
	return r.compare(op, prefix.Masked().Addr().AsSlice())
}

// endsIn: ip daddr & 0.0.0.mask == 0.0.0.last
func (r *rules) endsIn(f field, mask, last byte) *rules {
	size := f.size(r.family)
	if f == destPort {
		size = 2
	}
	ending := func(b byte) []byte { return append(make([]byte, size-1, size), b) }
	return r.load(f, unix.NFT_REG_1).bitwise(ending(mask), ending(0)).compare(is, ending(last))
}

// local: fib saddr type local
func (r *rules) local(f field, op comparison) *rules {
	which := [...]uint32{sourceAddr: unix.NFTA_FIB_F_SADDR, destAddr: unix.NFTA_FIB_F_DADDR}[f]
	r.expression("fib").arg(unix.NFTA_FIB_DREG, unix.NFT_REG_1).arg(unix.NFTA_FIB_RESULT, unix.NFT_FIB_RESULT_ADDRTYPE).arg(unix.NFTA_FIB_FLAGS, which).end()
	return r.compare(op, hostOrder(unix.RTN_LOCAL))
}

// arrivedOn: iifname "start*"
func (r *rules) arrivedOn(op comparison, start []byte) *rules {
	return r.meta(unix.NFT_META_IIFNAME, unix.NFTA_META_DREG, unix.NFT_REG_1).compare(op, start)
}

// marked: meta mark & bit != 0
func (r *rules) marked(bit uint32) *rules {
	return r.meta(unix.NFT_META_MARK, unix.NFTA_META_DREG, unix.NFT_REG_1).hasBit(bit)
}

// mark: meta mark set meta mark | bit
func (r *rules) mark(bit uint32) *rules { return r.changeMark(^bit, bit) }

// unmark: meta mark set meta mark & ~bit
func (r *rules) unmark(bit uint32) *rules { return r.changeMark(^bit, 0) }

// translated: ct status dnat
func (r *rules) translated() *rules { return r.conntrack(unix.NFT_CT_STATUS).hasBit(statusDestNAT) }

// isNew: ct state new
func (r *rules) isNew() *rules { return r.conntrack(unix.NFT_CT_STATE).hasBit(stateNew) }

// masquerade: masquerade fully-random
func (r *rules) masquerade() {
	r.expression("masq").arg(unix.NFTA_MASQ_FLAGS, unix.NF_NAT_RANGE_PROTO_RANDOM_FULLY).end()
}

// reject answers with "port unreachable".
func (r *rules) reject() {
	r.expression("reject").arg(unix.NFTA_REJECT_TYPE, unix.NFT_REJECT_ICMP_UNREACH)
	r.Bytes(unix.NFTA_REJECT_ICMP_CODE, []byte{[...]byte{state.IPv4: 3, state.IPv6: 4}[r.family]})
	r.end()
}

func (r *rules) drop()             { r.verdict(verdictDrop, "") }
func (r *rules) goBack()           { r.verdict(unix.NFT_RETURN, "") }
func (r *rules) goTo(chain string) { r.verdict(unix.NFT_GOTO, chain) }
func (r *rules) jump(chain string) { r.verdict(unix.NFT_JUMP, chain) }
