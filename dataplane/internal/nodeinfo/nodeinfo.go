// Package nodeinfo works out what rules need to know of this node, from its Node,
// the host's addresses and the settings. It changes nothing on the host.
package nodeinfo

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/reconcile"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

var loopback = [...]netip.Addr{state.IPv4: netip.AddrFrom4([4]byte{127, 0, 0, 1}), state.IPv6: netip.IPv6Loopback()}

// Settings are a reconcile.NodeSource.
type Settings struct {
	// NodeIP, if it is a specific address, replaces the Node's own of its family.
	NodeIP netip.Addr
	// Packets from pods are recognised by at most one of these.
	ClusterCIDRs                     []netip.Prefix
	UseNodeCIDR                      bool
	PodInterface, PodInterfacePrefix string
	// NodePorts answer within NodePortCIDRs, and with NodePortsOnPrimary on the
	// node's own IPs. With neither, they answer on every address.
	NodePortCIDRs      []netip.Prefix
	NodePortsOnPrimary bool
	// Unsupported says why the host cannot forward a family.
	Unsupported map[state.Family]error
}

// Describe implements reconcile.NodeSource.
func (s Settings) Describe(family state.Family, records state.Stack) (backend.Node, error) {
	record, nodeErr := records.Node()
	serviceCIDRs, clusterErr := records.ServiceCIDRs()
	addrs, hostErr := host.Addresses()
	if err := errors.Join(nodeErr, clusterErr, hostErr); err != nil {
		return backend.Node{}, err
	}
	if len(record.Addrs) > 0 && !specific(s.NodeIP) {
		primary := state.FamilyOf(record.Addrs[0])
		if err := s.Unsupported[primary]; err != nil {
			return backend.Node{}, reconcile.FatalError{Err: fmt.Errorf("cannot forward %s, the node's primary family: %w", primary, err)}
		}
	}
	return s.describe(family, record, serviceCIDRs, addrs), nil
}

// NodePortsOnLoopback reports whether NodePorts will answer on 127.0.0.1 once the Node is known.
func (s Settings) NodePortsOnLoopback() bool {
	// Any address will do for the Node's, as long as it is not loopback.
	anyNode := state.Node{Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}
	return s.describe(state.IPv4, anyNode, nil, nil).NodePortsOnLoopback
}

func specific(addr netip.Addr) bool { return addr.IsValid() && !addr.IsUnspecified() }

func (s Settings) describe(family state.Family, record state.Node, serviceCIDRs []netip.Prefix, addrs []netip.Addr) backend.Node {
	ofFamily := func(prefixes []netip.Prefix) []netip.Prefix {
		return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return state.FamilyOf(p.Addr()) != family })
	}
	first := func(prefixes []netip.Prefix) (p netip.Prefix) {
		if prefixes = ofFamily(prefixes); len(prefixes) > 0 {
			p = prefixes[0].Masked()
		}
		return p
	}
	node := backend.Node{
		Addr: loopback[family], PodCIDR: first(record.PodCIDRs), ServiceCIDRs: ofFamily(serviceCIDRs),
		Pods: backend.PodDetector{CIDR: first(s.ClusterCIDRs), Interface: s.PodInterface, InterfacePrefix: s.PodInterfacePrefix},
	}
	if s.UseNodeCIDR {
		node.Pods.CIDR = node.PodCIDR
	}
	for _, addr := range append(slices.Clone(record.Addrs), s.NodeIP) {
		if specific(addr) && state.FamilyOf(addr) == family {
			node.Addr = addr
		}
	}

	ranges := ofFamily(s.NodePortCIDRs)
	if s.NodePortsOnPrimary && node.Addr != loopback[family] {
		ranges = append(ranges, netip.PrefixFrom(node.Addr, node.Addr.BitLen()))
	}
	node.NodePortsEverywhere = len(ranges) == 0 || slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Bits() == 0 })
	covered := func(addr netip.Addr) bool {
		return state.FamilyOf(addr) == family &&
			(node.NodePortsEverywhere || slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) }))
	}
	node.NodePortsOnLoopback = covered(loopback[state.IPv4])
	node.NodePortAddrs = slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return !covered(addr) })
	return node
}
