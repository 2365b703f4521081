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

// The kernel can filter a dump by protocol since Linux 5.8, and by status since 5.15.
// Older ones ignore the request, so each entry is checked here too.
const (
	attrFilter          = 25     // CTA_FILTER
	attrFilterOrigFlags = 1      // CTA_FILTER_ORIG_FLAGS
	filterByProtocol    = 1 << 3 // CTA_FILTER_F_CTA_PROTO_NUM
	attrStatusMask      = 26     // CTA_STATUS_MASK
	statusSeenReply     = 1 << 1 // IPS_SEEN_REPLY
)

// flow is an entry of the conntrack table.
type flow struct {
	protocol         state.Protocol
	origSrc, origDst netip.AddrPort
	// replySrc is the endpoint. It equals origDst if the flow was not translated.
	replySrc netip.AddrPort
	answered bool
}

func (f flow) translated() bool { return f.replySrc != f.origDst }

// deleteFlows deletes the flows of a protocol that stale picks. Of TCP and SCTP it offers only
// those that had no answer. It sees one entry at a time, so memory does not grow with the table.
func deleteFlows(family state.Family, protocol state.Protocol, stale func(flow) bool) (deleted int, err error) {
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
	err = reader.Dump(nl.IPCTNL_MSG_CT_GET, dumpFilter(protocol), func(entry nfnetlink.Attrs) {
		if f, whole := parseFlow(entry); !whole || !f.mayBeStale(protocol) || !stale(f) {
			return
		}
		if protocol != state.UDP && answeredSince(deleter, entry) {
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

// answeredSince reads an entry again, because a dump can deliver it long after it saw it.
func answeredSince(conn *nfnetlink.Conn, entry nfnetlink.Attrs) (answered bool) {
	// If the read fails, so will the deletion, which reports it.
	_ = conn.Get(nl.IPCTNL_MSG_CT_GET, entry, func(now nfnetlink.Attrs) {
		f, _ := parseFlow(now)
		answered = f.answered
	})
	return answered
}

// mayBeStale is the test that dumpFilter asks of the kernel.
func (f flow) mayBeStale(protocol state.Protocol) bool {
	return f.protocol == protocol && (protocol == state.UDP || !f.answered)
}

func dumpFilter(protocol state.Protocol) nfnetlink.Attrs {
	var b nfnetlink.Builder
	tuple, ports := b.Begin(nl.CTA_TUPLE_ORIG), b.Begin(nl.CTA_TUPLE_PROTO)
	b.Bytes(nl.CTA_PROTO_NUM, []byte{byte(protocol)})
	b.End(ports, tuple)
	filter := b.Begin(attrFilter)
	b.Bytes(attrFilterOrigFlags, binary.NativeEndian.AppendUint32(nil, filterByProtocol))
	b.End(filter)
	if protocol != state.UDP {
		b.Uint32(nl.CTA_STATUS, 0)
		b.Uint32(attrStatusMask, statusSeenReply)
	}
	return b.Attrs()
}

func parseFlow(entry nfnetlink.Attrs) (f flow, whole bool) {
	original, status := entry.Get(nl.CTA_TUPLE_ORIG), entry.Get(nl.CTA_STATUS)
	f.protocol = state.Protocol(original.Get(nl.CTA_TUPLE_PROTO).Get(nl.CTA_PROTO_NUM).Uint32())
	f.answered = status.Uint32()&statusSeenReply != 0
	f.origSrc, f.origDst = tupleEnds(original)
	f.replySrc, _ = tupleEnds(entry.Get(nl.CTA_TUPLE_REPLY))
	return f, status != nil && f.origDst.IsValid() && f.replySrc.IsValid()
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
