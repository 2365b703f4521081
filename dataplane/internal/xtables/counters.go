package xtables

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// legacyLayouts says where struct ipt_entry and struct ip6t_entry have their size and their count of packets.
var legacyLayouts = [...]struct{ size, packets int }{state.IPv4: {90, 96}, state.IPv6: {142, 152}}

// Packets returns the count of the chain's rule that has a comment, or 0 if there is none.
// It runs no program and takes no lock, and may be called from any goroutine.
func (p *Program) Packets(chain Chain, comment string) (packets uint64, err error) {
	if p.variant == Legacy {
		entries, err := legacyEntries(p.family, chain.Table)
		return legacyPackets(p.family, entries, comment), err
	}
	err = withNFT(p.family, func(c nftConn) error {
		return c.eachRule(chain, func(rule nfnetlink.Attrs) {
			for item := range rule.Get(unix.NFTA_RULE_EXPRESSIONS).Values() {
				count := item.Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_COUNTER_PACKETS)
				if item.Get(unix.NFTA_EXPR_NAME).Text() == "counter" && len(count) == 8 && hasComment(rule, comment) {
					packets = binary.BigEndian.Uint64(count)
				}
			}
		})
	})
	return packets, err
}

func legacyPackets(family state.Family, entries []byte, comment string) uint64 {
	for at := legacyLayouts[family]; len(entries) >= at.packets+8; {
		size := int(binary.NativeEndian.Uint16(entries[at.size:]))
		if size < at.packets+8 || size > len(entries) {
			break
		}
		if hasComment(entries[:size], comment) {
			return binary.NativeEndian.Uint64(entries[at.packets:])
		}
		entries = entries[size:]
	}
	return 0
}
