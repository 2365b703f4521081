// Package nodeinfo works out what rules need to know of this node, from its Node,
// the host's addresses and the settings. It changes nothing on the host.
package nodeinfo

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/reconcile"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Settings are what the user has said of the node.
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
	// PrimaryByDefault narrows "neither" to the node's own IP, in each family that has one.
	PrimaryByDefault bool
	// Unsupported says why the host cannot forward a family.
	Unsupported map[state.Family]error
}

// Source is the reconcile.NodeSource of one family.
type Source struct {
	Settings
	log    *zap.Logger
	warned string // the warning that still applies
}

func NewSource(settings Settings, log *zap.Logger) *Source {
	return &Source{Settings: settings, log: log}
}

// Describe implements reconcile.NodeSource.
func (s *Source) Describe(family state.Family, records state.Stack) (backend.Node, error) {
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
	node := s.describe(family, record, serviceCIDRs, addrs)
	warning := s.warning(family, record, node)
	if warning != "" && warning != s.warned {
		s.log.Warn(warning)
	}
	s.warned = warning
	return node, nil
}

// warning says how the rules may surprise the user for lack of a fact, or returns "".
func (s Settings) warning(family state.Family, record state.Node, node backend.Node) string {
	ofFamily := func(addr netip.Addr) bool { return state.FamilyOf(addr) == family }
	// Most clusters have one family, and the other is not worth a warning.
	inUse := len(node.ServiceCIDRs) > 0 || slices.ContainsFunc(record.Addrs, ofFamily) || (len(record.Addrs) == 0 && family == state.IPv4)
	switch {
	case !inUse:
		return ""
	case s.wantsPrimary() && !s.NodePortsOnPrimary && node.NodePortsEverywhere:
		return "NodePorts answer on every address of this family, because the Node gives none and --nodeport-addresses is not set"
	case s.NodePortsOnPrimary && !s.primary(family, record).IsValid() && !node.NodePortsEverywhere:
		return "NodePorts do not answer on the node's primary address, because its Node gives none in this family. " +
			"If none is going to come, set --nodeport-addresses to a CIDR or to all"
	case len(s.NodePortCIDRs) > 0 && !s.NodePortsOnPrimary && !slices.ContainsFunc(s.NodePortCIDRs, func(p netip.Prefix) bool { return ofFamily(p.Addr()) }):
		return "NodePorts answer on every address of this family, because --nodeport-addresses has no CIDR of it"
	}
	return ""
}

func (s Settings) wantsPrimary() bool {
	return s.NodePortsOnPrimary || (s.PrimaryByDefault && len(s.NodePortCIDRs) == 0)
}

// primary returns the address that "primary" stands for, which is invalid if it is not known.
func (s Settings) primary(family state.Family, record state.Node) netip.Addr {
	for _, addr := range append([]netip.Addr{s.NodeIP}, record.Addrs...) {
		if specific(addr) && state.FamilyOf(addr) == family && addr != family.Loopback() {
			return addr
		}
	}
	return netip.Addr{}
}

// NodePortsOnLoopback reports whether NodePorts answer on 127.0.0.1.
func (s Settings) NodePortsOnLoopback() bool {
	return s.describe(state.IPv4, state.Node{}, nil, nil).NodePortsOnLoopback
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
		Addr: family.Loopback(), PodCIDR: first(record.PodCIDRs), ServiceCIDRs: ofFamily(serviceCIDRs),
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
	if primary := s.primary(family, record); s.wantsPrimary() && primary.IsValid() {
		ranges = append(ranges, netip.PrefixFrom(primary, primary.BitLen()))
	}
	// If the user asked for primary, an address that is not known stands for none, and never for all.
	unrestricted := len(ranges) == 0 && !s.NodePortsOnPrimary
	node.NodePortsEverywhere = unrestricted || slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Bits() == 0 })
	covered := func(addr netip.Addr) bool {
		return state.FamilyOf(addr) == family &&
			(node.NodePortsEverywhere || slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) }))
	}
	node.NodePortsOnLoopback = covered(state.IPv4.Loopback())
	node.NodePortAddrs = slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return !covered(addr) })
	return node
}
