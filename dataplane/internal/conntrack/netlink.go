package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Since Linux 5.8 the kernel can filter a dump. Older ones ignore the request.
const (
	attrFilter          = 25     // CTA_FILTER
	attrFilterOrigFlags = 1      // CTA_FILTER_ORIG_FLAGS
	filterByProtocol    = 1 << 3 // CTA_FILTER_F_CTA_PROTO_NUM
)

// flow is a UDP entry of the conntrack table.
type flow struct {
	origSrc, origDst netip.AddrPort
	// replySrc is the endpoint. It equals origDst if the flow was not translated.
	replySrc netip.AddrPort
}

// deleteFlows deletes the UDP flows that stale picks. It sees the table one
// entry at a time, so memory does not grow with it.
func deleteFlows(family state.Family, stale func(flow) bool) (deleted int, err error) {
	reader, err := nfnetlink.Open(unix.NFNL_SUBSYS_CTNETLINK, nfnetlink.Family(family))
	if err != nil {
		return 0, err
	}
	defer reader.Close()
	deleter, err := nfnetlink.Open(unix.NFNL_SUBSYS_CTNETLINK, nfnetlink.Family(family))
	if err != nil {
		return 0, err
	}
	defer deleter.Close()

	var deleteErr error
	err = reader.Dump(nl.IPCTNL_MSG_CT_GET, onlyUDP(), func(entry nfnetlink.Attrs) {
		if f, isUDP := parseFlow(entry); !isUDP || !stale(f) {
			return
		}
		// A dumped entry has its zone and ID, so sending it back deletes exactly that entry.
		if err := deleter.Get(nl.IPCTNL_MSG_CT_DELETE, entry, nil); err == nil {
			deleted++
		} else if !errors.Is(err, unix.ENOENT) {
			deleteErr = fmt.Errorf("deleting a conntrack entry: %w", err)
		}
	})
	if err != nil {
		return deleted, fmt.Errorf("reading the conntrack table: %w", err)
	}
	return deleted, deleteErr
}

func onlyUDP() nfnetlink.Attrs {
	var b nfnetlink.Builder
	tuple, protocol := b.Begin(nl.CTA_TUPLE_ORIG), b.Begin(nl.CTA_TUPLE_PROTO)
	b.Bytes(nl.CTA_PROTO_NUM, []byte{byte(state.UDP)})
	b.End(protocol, tuple)
	filter := b.Begin(attrFilter)
	b.Bytes(attrFilterOrigFlags, binary.NativeEndian.AppendUint32(nil, filterByProtocol))
	b.End(filter)
	return b.Attrs()
}

func parseFlow(entry nfnetlink.Attrs) (f flow, isUDP bool) {
	original := entry.Get(nl.CTA_TUPLE_ORIG)
	f.origSrc, f.origDst = tupleEnds(original)
	f.replySrc, _ = tupleEnds(entry.Get(nl.CTA_TUPLE_REPLY))
	return f, original.Get(nl.CTA_TUPLE_PROTO).Get(nl.CTA_PROTO_NUM).Uint32() == uint32(state.UDP) && f.origDst.IsValid() && f.replySrc.IsValid()
}

func tupleEnds(tuple nfnetlink.Attrs) (source, destination netip.AddrPort) {
	addrs, ports := tuple.Get(nl.CTA_TUPLE_IP), tuple.Get(nl.CTA_TUPLE_PROTO)
	end := func(ipv4, ipv6, port uint16) netip.AddrPort {
		addr, isIPv4 := netip.AddrFromSlice(addrs.Get(ipv4))
		if !isIPv4 {
			addr, _ = netip.AddrFromSlice(addrs.Get(ipv6))
		}
		return netip.AddrPortFrom(addr, uint16(ports.Get(port).Uint32()))
	}
	return end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT), end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}
