package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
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
	headerLength        = 4      // struct nfgenmsg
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
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return 0, fmt.Errorf("opening a netfilter socket: %w", err)
	}
	defer conn.Close()

	var deleteErr error
	err = dumpRequest(family).ExecuteIter(unix.NETLINK_NETFILTER, 0, func(entry []byte) bool {
		if f, isUDP := parseFlow(entry); !isUDP || !stale(f) {
			return true
		}
		// A dumped entry has its zone and ID, so sending it back deletes exactly that entry.
		_, err := conn.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_DELETE, Flags: netlink.Request | netlink.Acknowledge},
			Data:   entry,
		})
		if err == nil {
			deleted++
		} else if !errors.Is(err, unix.ENOENT) {
			deleteErr = fmt.Errorf("deleting a conntrack entry: %w", err)
		}
		return true
	})
	if err != nil {
		return deleted, fmt.Errorf("reading the conntrack table: %w", err)
	}
	return deleted, deleteErr
}

func dumpRequest(family state.Family) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: nfnetlink.Family(family)})
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil).AddRtAttr(nl.CTA_PROTO_NUM, []byte{byte(state.UDP)})
	filter := nl.NewRtAttr(unix.NLA_F_NESTED|attrFilter, nil)
	filter.AddRtAttr(attrFilterOrigFlags, nl.Uint32Attr(filterByProtocol))
	request.AddData(tuple)
	request.AddData(filter)
	return request
}

func parseFlow(entry []byte) (_ flow, isUDP bool) {
	if len(entry) < headerLength {
		return flow{}, false
	}
	// The libraries' decoders allocate, which counts in a table of millions.
	attrs := nfnetlink.Attrs(entry[headerLength:])
	original, reply := attrs.Get(nl.CTA_TUPLE_ORIG), attrs.Get(nl.CTA_TUPLE_REPLY)
	if protocol := original.Get(nl.CTA_TUPLE_PROTO).Get(nl.CTA_PROTO_NUM); len(protocol) != 1 || protocol[0] != byte(state.UDP) {
		return flow{}, false
	}
	destination, source := uint16(nl.CTA_IP_V4_DST), uint16(nl.CTA_IP_V4_SRC)
	if entry[0] == unix.AF_INET6 {
		destination, source = nl.CTA_IP_V6_DST, nl.CTA_IP_V6_SRC
	}
	f := flow{
		origSrc:  tupleEnd(original, source, nl.CTA_PROTO_SRC_PORT),
		origDst:  tupleEnd(original, destination, nl.CTA_PROTO_DST_PORT),
		replySrc: tupleEnd(reply, source, nl.CTA_PROTO_SRC_PORT),
	}
	return f, f.origDst.IsValid() && f.replySrc.IsValid()
}

func tupleEnd(tuple nfnetlink.Attrs, addrKind, portKind uint16) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(tuple.Get(nl.CTA_TUPLE_IP).Get(addrKind))
	port := tuple.Get(nl.CTA_TUPLE_PROTO).Get(portKind)
	if len(port) != 2 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
}
