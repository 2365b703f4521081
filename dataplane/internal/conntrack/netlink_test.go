package conntrack

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// dumped encodes a flow as the kernel dumps it.
func dumped(f flow) []byte {
	tuple := func(direction int, src, dst netip.AddrPort) []byte {
		kinds := map[int][2]int{32: {nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST}, 128: {nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST}}
		srcKind, dstKind := kinds[src.Addr().BitLen()][0], kinds[dst.Addr().BitLen()][1]
		tuple := nl.NewRtAttr(unix.NLA_F_NESTED|direction, nil)
		addrs, ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil), tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
		addrs.AddRtAttr(srcKind, src.Addr().AsSlice())
		addrs.AddRtAttr(dstKind, dst.Addr().AsSlice())
		ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{byte(f.protocol)})
		ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, binary.BigEndian.AppendUint16(nil, src.Port()))
		ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, binary.BigEndian.AppendUint16(nil, dst.Port()))
		return tuple.Serialize()
	}
	status := []byte{0, 0, 0, 8} // confirmed
	if f.answered {
		status[3] |= statusSeenReply
	}
	return slices.Concat(tuple(nl.CTA_TUPLE_ORIG, f.origSrc, f.origDst), tuple(nl.CTA_TUPLE_REPLY, f.replySrc, f.origSrc),
		nl.NewRtAttr(nl.CTA_STATUS, status).Serialize())
}

var at = netip.MustParseAddrPort

var flows = []flow{
	{state.UDP, at("10.0.0.1:40000"), at("10.96.0.10:53"), at("10.128.0.2:5353"), true},
	{state.UDP, at("[fd00::1]:40000"), at("[fd96::a]:53"), at("[fd80::2]:5353"), false},
	{state.TCP, at("10.0.0.1:40000"), at("10.96.0.10:80"), at("10.128.0.2:8080"), false},
	{state.TCP, at("10.0.0.1:40000"), at("10.96.0.10:80"), at("10.128.0.2:8080"), true},
}

func TestOnlyWholeEntriesAreFlows(t *testing.T) {
	for _, want := range flows {
		entry := dumped(want)
		if got, whole := parseFlow(entry); got != want || !whole {
			t.Errorf("%v was read as %v, %t", want, got, whole)
		}
		for size := range entry {
			if _, whole := parseFlow(entry[:size]); whole {
				t.Errorf("the first %d bytes of %v were taken for a flow", size, want)
			}
		}
	}
}

// Old kernels ignore the filter, and dump every entry.
func TestEntriesThatTheKernelShouldHaveLeftOutAreIgnored(t *testing.T) {
	for protocol, want := range map[state.Protocol][]flow{state.UDP: flows[:2], state.TCP: flows[2:3], state.SCTP: nil} {
		if got := slices.DeleteFunc(slices.Clone(flows), func(f flow) bool { return !filter{protocol: protocol}.passes(f) }); !slices.Equal(got, want) {
			t.Errorf("a scan for %s looks at %v, want %v", protocol, got, want)
		}
	}
}

// Any entry can be read, and a flow in it survives being encoded again.
func FuzzFlow(f *testing.F) {
	for _, example := range flows {
		f.Add(dumped(example))
	}
	f.Fuzz(func(t *testing.T, entry []byte) {
		first, whole := parseFlow(slices.Clip(entry))
		if again, ok := parseFlow(dumped(first)); whole && (again != first || !ok) {
			t.Errorf("%v became %v, %t", first, again, ok)
		}
	})
}
