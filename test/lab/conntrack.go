package lab

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// forgetEarlyProbes deletes, on every node, the conntrack entries of TCP probes
// that came before the target's rules. Each lasts two minutes, and would fail a
// later connection that happens on the same source port. kube-proxy never deletes
// them. The agent does, but some seconds later, and traffic may start before that.
func (l *Lab) forgetEarlyProbes(target Target) error {
	if target.Protocol != TCP {
		return nil
	}
	family := [...]netlink.InetFamily{IPv4: unix.AF_INET, IPv6: unix.AF_INET6}[target.Family()]
	l.routing.Lock()
	defer l.routing.Unlock()
	for _, node := range l.nodes {
		if err := node.Net.Do(func() error {
			_, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, earlyProbes(target.Address))
			return err
		}); err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return fmt.Errorf("deleting conntrack entries on %s: %w", node, err)
		}
	}
	return nil
}

// earlyProbes matches connections to an address that were neither translated nor answered.
type earlyProbes netip.AddrPort

// MatchConntrackFlow implements [netlink.CustomConntrackFilter].
func (to earlyProbes) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	tcp, isTCP := flow.ProtoInfo.(*netlink.ProtoInfoTCP)
	dialled, _ := netip.AddrFromSlice(flow.Forward.DstIP)
	return isTCP && tcp.State == nl.TCP_CONNTRACK_SYN_SENT && flow.Reverse.SrcIP.Equal(flow.Forward.DstIP) &&
		netip.AddrPortFrom(dialled.Unmap(), flow.Forward.DstPort) == netip.AddrPort(to)
}
