package conntrack

import (
	"encoding/binary"
	"net/netip"

	"github.com/vishvananda/netlink/nl"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	attrFilter          = 25 // CTA_FILTER
	attrFilterOrigFlags = 1  // CTA_FILTER_ORIG_FLAGS
	attrStatusMask      = 26 // CTA_STATUS_MASK

	// These are the kernel's CTA_FILTER_F_ flags.
	bySourceAddr = 1 << 0
	byDestAddr   = 1 << 1
	byProtocol   = 1 << 3
	bySourcePort = 1 << 4
	byDestPort   = 1 << 5
)

// filter picks the flows of a protocol. Of TCP and SCTP it picks only those that had no answer.
type filter struct {
	protocol state.Protocol
	// addr and port, where they are set, are what the flow's first packet was sent to. addr is IPv4.
	addr netip.Addr
	port uint16
	// reversed says that they are where it came from instead.
	reversed bool
}

// passes repeats the test that request asks for. The kernel can filter by addresses and
// ports since Linux 5.8, and by status since 5.15. Older ones dump every entry.
func (w filter) passes(f flow) bool {
	end := f.origDst
	if w.reversed {
		end = f.origSrc
	}
	return f.protocol == w.protocol && (w.protocol == state.UDP || !f.answered) &&
		(!w.addr.IsValid() || w.addr == end.Addr()) && (w.port == 0 || w.port == end.Port())
}

func (w filter) request() nfnetlink.Attrs {
	addrAttr, portAttr, byAddr, byPort := uint16(nl.CTA_IP_V4_DST), uint16(nl.CTA_PROTO_DST_PORT), uint32(byDestAddr), uint32(byDestPort)
	if w.reversed {
		addrAttr, portAttr, byAddr, byPort = nl.CTA_IP_V4_SRC, nl.CTA_PROTO_SRC_PORT, bySourceAddr, bySourcePort
	}
	var b nfnetlink.Builder
	flags, tuple := uint32(byProtocol), b.Begin(nl.CTA_TUPLE_ORIG)
	if w.addr.IsValid() {
		addrs := b.Begin(nl.CTA_TUPLE_IP)
		b.Bytes(addrAttr, w.addr.AsSlice())
		b.End(addrs)
		flags |= byAddr
	}
	ports := b.Begin(nl.CTA_TUPLE_PROTO)
	b.Bytes(nl.CTA_PROTO_NUM, []byte{byte(w.protocol)})
	if w.port != 0 {
		b.Uint16(portAttr, w.port)
		flags |= byPort
	}
	b.End(ports, tuple)
	selection := b.Begin(attrFilter)
	b.Bytes(attrFilterOrigFlags, binary.NativeEndian.AppendUint32(nil, flags))
	b.End(selection)
	if w.protocol != state.UDP {
		b.Uint32(nl.CTA_STATUS, 0)
		b.Uint32(attrStatusMask, statusSeenReply)
	}
	return b.Attrs()
}
