package conntrack

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const statusSeenReply = 1 << 1 // IPS_SEEN_REPLY

// flow is an entry of the conntrack table.
type flow struct {
	protocol         state.Protocol
	origSrc, origDst netip.AddrPort
	// replySrc is the endpoint. It equals origDst if the flow was not translated.
	replySrc netip.AddrPort
	answered bool
}

func (f flow) translated() bool { return f.replySrc != f.origDst }

// table is the kernel's conntrack table. Its sockets stay open from their first use: closing
// one soon after a write to nftables holds up the next write for an RCU grace period.
type table struct {
	family          state.Family
	reader, deleter *nfnetlink.Conn
}

func (t *table) open() (err error) {
	for _, conn := range [...]**nfnetlink.Conn{&t.reader, &t.deleter} {
		if *conn == nil && err == nil {
			*conn, err = nfnetlink.Open(unix.NFNL_SUBSYS_CTNETLINK, nfnetlink.Family(t.family))
		}
	}
	return err
}

func (t *table) close() {
	for _, conn := range [...]*nfnetlink.Conn{t.reader, t.deleter} {
		if conn != nil {
			conn.Close()
		}
	}
}

// entries returns 0 if the kernel does not say.
func (t *table) entries() (count int) {
	const getStats, attrEntries = 5, 1 // IPCTNL_MSG_CT_GET_STATS, CTA_STATS_GLOBAL_ENTRIES
	_ = t.reader.Get(getStats, nil, func(a nfnetlink.Attrs) { count = int(a.Get(attrEntries).Uint32()) })
	return count
}

// Each filter takes a walk of all the table's buckets, which costs as much as reading this many entries.
const entriesPerWalk = 5000

// deleteFlows deletes the flows that stale picks, of those that pass a filter and perhaps of
// others of that protocol. It sees one entry at a time, so memory does not grow with the table.
func (t *table) deleteFlows(filters []filter, stale func(flow) bool) (deleted int, _ error) {
	if err := t.open(); err != nil {
		return 0, err
	}
	if len(filters) > 1 && len(filters) > t.entries()/entriesPerWalk {
		filters = []filter{{protocol: filters[0].protocol}}
	}
	var deleteErr error
	for _, wanted := range filters {
		err := t.reader.Dump(nl.IPCTNL_MSG_CT_GET, wanted.request(), func(entry nfnetlink.Attrs) {
			if f, whole := parseFlow(entry); !whole || !wanted.passes(f) || !stale(f) {
				return
			}
			if wanted.protocol != state.UDP && answeredSince(t.deleter, entry) {
				return
			}
			// A dumped entry has its zone and ID, so sending it back deletes exactly that entry.
			if err := t.deleter.Get(nl.IPCTNL_MSG_CT_DELETE, entry, nil); err == nil {
				deleted++
			} else if !errors.Is(err, unix.ENOENT) {
				deleteErr = fmt.Errorf("deleting a conntrack entry: %w", err)
			}
		})
		if err != nil {
			return deleted, fmt.Errorf("reading the conntrack table: %w", err)
		}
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
