package nftables

import (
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
	family state.Family
	count  int
	// These are the open rule, its open expression, and that expression's arguments.
	list, item, arguments nfnetlink.Nest
}

// comparison is NFT_CMP_EQ or the like.
type comparison uint32

const (
	is    comparison = unix.NFT_CMP_EQ
	isNot comparison = unix.NFT_CMP_NEQ
)

const (
	verdictDrop   = 0
	policyAccept  = 1
	statusDestNAT = 1 << 5 // of a conntrack entry
	stateNew      = 1 << 3
)

// of renders a chain. The result is valid until the next call.
func (r *rules) of(c chain) nfnetlink.Attrs {
	r.Reset()
	r.count = 0
	c.render(r)
	return r.Attrs()
}

// rule starts the next rule.
func (r *rules) rule() *rules {
	r.count++
	r.list = r.Begin(unix.NFTA_RULE_EXPRESSIONS)
	return r
}

// in: ip daddr . meta l4proto . th dport @set
func (r *rules) in(s *set) *rules { return r.key(s, 0, 0).lookup(s, 0).end() }

// comesFrom: ip saddr @set
func (r *rules) comesFrom(s *set) *rules { return r.load(sourceAddr, register(0)).lookup(s, 0).end() }

// notIn: ip daddr . meta l4proto . th dport != @set
func (r *rules) notIn(s *set) *rules { return r.key(s, 0, 0).lookup(s, unix.NFT_LOOKUP_F_INV).end() }

// follow: meta priority vmap @set
func (r *rules) follow(s *set) {
	r.key(s, 0, 0).lookup(s, 0).arg(unix.NFTA_LOOKUP_DREG, unix.NFT_REG_VERDICT).end()
}

// draw: dnat to ip daddr . meta l4proto . th dport . numgen random mod slots map @set
func (r *rules) draw(s *set, slots uint32) {
	r.key(s, slots, 0).lookup(s, 0).arg(unix.NFTA_LOOKUP_DREG, unix.NFT_REG_1).end()
	r.dnat(register(destAddr.size(r.family)))
}

// inWith: ip daddr . meta l4proto . th dport . numgen random mod 1 offset n @set
//
// "mod 1" always gives the offset. No other constant in a key loads in every version of nft.
func (r *rules) inWith(s *set, n uint32) *rules { return r.key(s, 1, n).lookup(s, 0).end() }

// setPriority: meta priority set ip daddr . meta l4proto . th dport . numgen random mod slots offset first map @set
func (r *rules) setPriority(s *set, slots, first uint32) *rules {
	r.key(s, slots, first).lookup(s, 0).arg(unix.NFTA_LOOKUP_DREG, unix.NFT_REG_1).end()
	return r.meta(unix.NFT_META_PRIORITY, unix.NFTA_META_SREG, unix.NFT_REG_1)
}

// clearPriority: meta priority set none
func (r *rules) clearPriority() {
	r.expression("immediate").arg(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_1).data(unix.NFTA_IMMEDIATE_DATA, hostOrder(0)).end()
	r.meta(unix.NFT_META_PRIORITY, unix.NFTA_META_SREG, unix.NFT_REG_1)
}

// remember: update @clients { ip saddr . meta priority timeout lifetime }
func (r *rules) remember(lifetime time.Duration) *rules { return r.update(clients, lifetime) }

// update: update @set { ip saddr timeout lifetime }
func (r *rules) update(s *set, lifetime time.Duration) *rules {
	r.key(s, 0, 0).expression("dynset").arg(unix.NFTA_DYNSET_SREG_KEY, unix.NFT_REG_1).arg(unix.NFTA_DYNSET_OP, unix.NFT_DYNSET_OP_UPDATE)
	r.String(unix.NFTA_DYNSET_SET_NAME, s.name)
	r.Uint64(unix.NFTA_DYNSET_TIMEOUT, uint64(lifetime.Milliseconds()))
	return r.end()
}

// admits: ip daddr . meta l4proto . th dport . ip saddr & mask . ip saddr | ~mask @admitted
func (r *rules) admits(mask net.IPMask) *rules {
	r.key(admitted, 0, 0)
	if length, longest := mask.Size(); length < longest {
		hostBits := make([]byte, len(mask))
		for i, b := range mask {
			hostBits[i] = ^b
		}
		first := sizeOf(addressKey, r.family)
		r.bitwiseIn(register(first), mask, make([]byte, len(mask))).bitwiseIn(register(first+uint32(len(mask))), mask, hostBits)
	}
	return r.lookup(admitted, 0).end()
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
