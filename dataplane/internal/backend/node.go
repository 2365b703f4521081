package backend

import (
	"net/netip"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Node is what rules need to know of this node, in one family. It can change
// while the agent runs.
type Node struct {
	// Addr is the node's own IP; loopback if none is known.
	Addr netip.Addr
	// PodCIDR is the range that the Node gives its pods; invalid if it has none.
	PodCIDR netip.Prefix
	// Pods tells which packets come from pods.
	Pods PodDetector
	// NodePortsEverywhere says that NodePorts answer on every local address.
	NodePortsEverywhere bool
	// NodePortAddrs are the addresses on which NodePorts answer, sorted. They are
	// listed even with NodePortsEverywhere. Loopback and link-local addresses and
	// those of kube-ipvs0 are never among them.
	NodePortAddrs []netip.Addr
	// NodePortsOnLoopback says that the user's choice of addresses covers 127.0.0.1.
	NodePortsOnLoopback bool
	// ServiceCIDRs are the ranges that ClusterIPs come from, sorted and without overlaps.
	ServiceCIDRs []netip.Prefix
	Drain        Drain
}

// Drain says which connections are calls of the drain hook. Those that the node itself
// makes to Port at one of Pods go to the same port on loopback, where the agent listens.
type Drain struct {
	// Port is 0 if there is no hook. It holds for the life of a Backend.
	Port uint16
	// Pods are sorted and without overlaps.
	Pods []netip.Prefix
}

func (d Drain) Equal(other Drain) bool {
	return d.Port == other.Port && slices.Equal(d.Pods, other.Pods)
}

// A hook that is refused lets its pod go at once. So while no agent listens, the kernel drops
// the refusals for a pod's IP for DrainFallback, and the kubelet keeps trying. It then lets them
// through, and does not start over until DrainRefusalMemory has passed since the first.
const (
	DrainFallback      = 5 * time.Second
	DrainRefusalMemory = 30 * time.Second
)

// PodDetector recognises packets from pods. At most one field is set. With
// none there is no detector, and pods are treated like any other source.
type PodDetector struct {
	// CIDR matches the source address.
	CIDR netip.Prefix
	// Interface matches the whole name of the interface that a packet came in on.
	Interface string
	// InterfacePrefix matches the start of that name.
	InterfacePrefix string
}

func (d PodDetector) Exists() bool { return d != PodDetector{} }

// Equal reports whether both give the same rules.
func (n Node) Equal(other Node) bool {
	return n.Addr == other.Addr && n.PodCIDR == other.PodCIDR && n.Pods == other.Pods &&
		n.NodePortsEverywhere == other.NodePortsEverywhere && n.NodePortsOnLoopback == other.NodePortsOnLoopback &&
		slices.Equal(n.NodePortAddrs, other.NodePortAddrs) && slices.Equal(n.ServiceCIDRs, other.ServiceCIDRs) && n.Drain.Equal(other.Drain)
}

// Affects reports whether a Service's own objects may differ from those under an earlier Node.
func (n Node) Affects(before Node, service *state.Service) bool {
	return n.PodCIDR != before.PodCIDR || n.Pods != before.Pods || n.admitsItself(service) != before.admitsItself(service)
}

// Hairpins reports whether an endpoint of the port may run on this node, and so needs
// SNAT when it is sent to itself. An older replica does not say which are unplaced.
func (n Node) Hairpins(port *state.Port, endpoint netip.AddrPort) bool {
	return n.PodCIDR.Contains(endpoint.Addr()) || port.Local.Has(endpoint) || port.Unplaced.Has(endpoint)
}

// Admitted returns the sources that may reach the load-balancer IPs of a
// restricted Service, sorted and without overlaps. None has a length of zero.
func (n Node) Admitted(service *state.Service) []netip.Prefix {
	admitted := slices.Clone(service.SourceRanges)
	// A node that holds a load-balancer IP uses it as the source of its own connections
	// to it. So if the node is admitted, those IPs must be too.
	if n.admitsItself(service) {
		for _, addr := range service.LoadBalancerIPs {
			admitted = append(admitted, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	return state.MergePrefixes(admitted)
}

// admitsItself reports whether the node is within a Service's source ranges. Loopback stands for an unknown address.
func (n Node) admitsItself(service *state.Service) bool {
	return !n.Addr.IsLoopback() && slices.ContainsFunc(service.SourceRanges, func(p netip.Prefix) bool { return p.Contains(n.Addr) })
}
