package nftables

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
)

const drainInputChain = "drain-input"

// These have the IPs of pods whose hooks were refused of late, and those whose refusals are still dropped.
var (
	drainRefused  = &set{name: "drain-refused", key: []field{sourceAddr}, timed: true}
	drainRetrying = &set{name: "drain-retrying", key: []field{sourceAddr}, timed: true}
	drainSets     = []*set{drainRefused, drainRetrying}
)

// The places of fields in a TCP header.
const (
	tcpSourcePort, tcpDestPort, tcpFlags = 0, 2, 13
	tcpReset                             = 1 << 2
)

// drainChains returns nothing if there is no hook.
func drainChains(drain backend.Drain) []chain {
	if drain.Port == 0 {
		return nil
	}
	return []chain{
		{name: "drain-output", hook: hook{unix.NF_INET_LOCAL_OUT, drainPriority}, render: func(r *rules) {
			r.rule().tcpPort(tcpDestPort, drain.Port).jump("drain")
		}},
		{name: "drain", render: func(r *rules) {
			for _, pods := range drain.Pods {
				r.rule().address(destAddr, is, pods).toLoopback()
			}
		}},
		// By the input hook, a refusal has the pod's IP as its source again.
		{name: drainInputChain, hook: hook{unix.NF_INET_LOCAL_IN, firewallPriority}, render: func(r *rules) {
			refusal := func() *rules {
				return r.rule().arrivedOn(is, linkName("lo")).tcpPort(tcpSourcePort, drain.Port).isReset()
			}
			refusal().notIn(drainRefused).update(drainRefused, backend.DrainRefusalMemory).update(drainRetrying, backend.DrainFallback)
			refusal().in(drainRetrying).drop()
		}},
	}
}

// tcpPort: tcp dport port
func (r *rules) tcpPort(offset uint32, port uint16) *rules {
	return r.load(protocol, unix.NFT_REG_1).compare(is, []byte{unix.IPPROTO_TCP}).
		payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, offset, 2, unix.NFT_REG_1).compare(is, binary.BigEndian.AppendUint16(nil, port))
}

// isReset: tcp flags & rst != 0
func (r *rules) isReset() *rules {
	return r.payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, tcpFlags, 1, unix.NFT_REG_1).bitwise([]byte{tcpReset}, []byte{0}).compare(isNot, []byte{0})
}

// toLoopback: dnat to 127.0.0.1
func (r *rules) toLoopback() {
	r.expression("immediate").arg(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_1).data(unix.NFTA_IMMEDIATE_DATA, r.family.Loopback().AsSlice()).end()
	r.expression("nat").arg(unix.NFTA_NAT_TYPE, unix.NFT_NAT_DNAT).arg(unix.NFTA_NAT_FAMILY, uint32(nfnetlink.Family(r.family))).
		arg(unix.NFTA_NAT_REG_ADDR_MIN, unix.NFT_REG_1).end()
}
