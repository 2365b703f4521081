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
func dumped(f flow, protocol state.Protocol) []byte {
	tuple := func(direction int, src, dst netip.AddrPort) []byte {
		kinds := map[int][2]int{32: {nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST}, 128: {nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST}}
		srcKind, dstKind := kinds[src.Addr().BitLen()][0], kinds[dst.Addr().BitLen()][1]
		tuple := nl.NewRtAttr(unix.NLA_F_NESTED|direction, nil)
		addrs, ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil), tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
		addrs.AddRtAttr(srcKind, src.Addr().AsSlice())
		addrs.AddRtAttr(dstKind, dst.Addr().AsSlice())
		ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{byte(protocol)})
		ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, binary.BigEndian.AppendUint16(nil, src.Port()))
		ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, binary.BigEndian.AppendUint16(nil, dst.Port()))
		return tuple.Serialize()
	}
	return slices.Concat(tuple(nl.CTA_TUPLE_ORIG, f.origSrc, f.origDst), tuple(nl.CTA_TUPLE_REPLY, f.replySrc, f.origSrc))
}

var flows = []flow{
	{netip.MustParseAddrPort("10.0.0.1:40000"), netip.MustParseAddrPort("10.96.0.10:53"), netip.MustParseAddrPort("10.128.0.2:5353")},
	{netip.MustParseAddrPort("[fd00::1]:40000"), netip.MustParseAddrPort("[fd96::a]:53"), netip.MustParseAddrPort("[fd80::2]:5353")},
}

// Kernels before 5.8 ignore the filter, and dump the entries of every protocol.
func TestOnlyWholeUDPEntriesAreFlows(t *testing.T) {
	for _, want := range flows {
		entry := dumped(want, state.UDP)
		if got, isUDP := parseFlow(entry); got != want || !isUDP {
			t.Errorf("%v was read as %v, %t", want, got, isUDP)
		}
		if _, isUDP := parseFlow(dumped(want, state.TCP)); isUDP {
			t.Errorf("the TCP connection %v was taken for a UDP flow", want)
		}
		for size := range entry {
			if _, isUDP := parseFlow(entry[:size]); isUDP {
				t.Errorf("the first %d bytes of %v were taken for a flow", size, want)
			}
		}
	}
}

// Any entry can be read, and a flow in it survives being encoded again.
func FuzzFlow(f *testing.F) {
	for _, example := range flows {
		f.Add(dumped(example, state.UDP))
	}
	f.Fuzz(func(t *testing.T, entry []byte) {
		first, isUDP := parseFlow(slices.Clip(entry))
		if again, ok := parseFlow(dumped(first, state.UDP)); isUDP && (again != first || !ok) {
			t.Errorf("%v became %v, %t", first, again, ok)
		}
	})
}
