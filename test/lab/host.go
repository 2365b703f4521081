package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// Host is a network namespace with one uplink: a plain machine, or the machine
// part of a [Node] or a [Pod].
type Host struct {
	Name string
	IP   Addrs
	Net  *netns.Namespace
	// Dir is a folder in memory for the host's files.
	Dir string
	// Env is added to the environment of the host's programs.
	Env []string

	lab  *Lab
	port netlink.Link // the far end of the uplink

	mu        sync.Mutex
	undo      []func() error
	processes []*Process
	iptables  *IPTables
}

// AddHost puts a plain host on the fabric: an outside client, or a machine for
// an API server or a control plane. Names are unique within a lab, and must be
// usable as file names.
func (l *Lab) AddHost(name string) (*Host, error) {
	n, err := l.nextAddress()
	if err != nil {
		return nil, err
	}
	h, err := l.newHost(name, l.Fabric.Nth(n))
	if err != nil {
		return nil, fmt.Errorf("adding host %s: %w", name, err)
	}
	if err = h.plug(fmt.Sprintf("port%d-%d", l.bridge.Attrs().Index, n), l.bridge, h.IP.within(l.Fabric)); err == nil {
		h.onRemove(func() error { return netlink.LinkDel(h.port) })
		err = h.route(everywhere, l.Fabric.Nth(1))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adding host %s: %w", name, err), h.Remove())
	}
	return h, nil
}

// AddUpstream adds the world beyond a node: a host that becomes the node's
// default route, and owns every Service, external and load-balancer address.
// With servers on it, a packet that the node left alone gets an answer, and so
// can be told from one that it dropped.
func (l *Lab) AddUpstream(name string, node *Node) (*Host, error) {
	h, err := l.AddHost(name)
	if err != nil {
		return nil, err
	}
	// Replies return through the node, or its conntrack would see half a connection.
	err = h.onUplink(func(uplink netlink.Link) error {
		errs := []error{
			setSysctls([][2]string{{"ipv6/ip_nonlocal_bind", "1"}}),
			setRoutes(uplink, node.IP.Alone(), Addrs{}),
			setRoutes(uplink, everywhere, node.IP),
		}
		for _, subnet := range l.Fabric {
			errs = append(errs, netlink.RouteDel(&netlink.Route{LinkIndex: uplink.Attrs().Index, Dst: ipNet(subnet), Scope: netlink.SCOPE_NOWHERE}))
		}
		return errors.Join(errs...)
	})
	err = errors.Join(err, h.Own(ServiceRange), h.Own(ExternalRange), h.Own(LoadBalancerRange), node.RouteVia(h))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adding upstream %s: %w", name, err), h.Remove())
	}
	return h, nil
}

func (h *Host) String() string { return h.Name }

// Remove kills the host's processes, closes its servers and unplugs it. A
// node's pods go with it. Removing a host again does nothing.
func (h *Host) Remove() error {
	h.mu.Lock()
	undo := h.undo
	h.undo = nil
	h.mu.Unlock()
	var errs []error
	for _, step := range slices.Backward(undo) {
		errs = append(errs, step())
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("removing %s: %w", h, err)
	}
	return nil
}

func (h *Host) onRemove(step func() error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.undo = append(h.undo, step)
}

// RouteVia makes gateway the host's default route, so that Service, external
// and load-balancer addresses enter the cluster there.
func (h *Host) RouteVia(gateway *Host) error { return h.route(everywhere, gateway.IP) }

// Route sends the ranges through a gateway on the fabric.
func (h *Host) Route(ranges Prefixes, gateway *Host) error { return h.route(ranges, gateway.IP) }

// AddAddress gives a host on the fabric one more address of each family, which
// is a source only when a [Target] asks for it.
func (h *Host) AddAddress() (Addrs, error) {
	n, err := h.lab.nextAddress()
	if err != nil {
		return Addrs{}, err
	}
	added := h.lab.Fabric.Nth(n)
	return added, h.Hold(added.within(h.lab.Fabric))
}

// Hold is [Host.AddAddress] for addresses of the caller's choice.
func (h *Host) Hold(addresses Prefixes) error {
	return h.onUplink(func(uplink netlink.Link) error {
		if err := addAddresses(uplink, addresses, true); err != nil {
			return err
		}
		return awaitLink(uplink)
	})
}

// Own makes the host accept packets for whole ranges, without giving any link
// an address. It adds no route to them elsewhere.
func (h *Host) Own(ranges Prefixes) error {
	const loopback = 1
	return h.Net.Do(func() error {
		for _, prefix := range ranges {
			route := &netlink.Route{
				LinkIndex: loopback, Dst: ipNet(prefix),
				Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST,
			}
			if err := netlink.RouteReplace(route); err != nil {
				return fmt.Errorf("making %s own %s: %w", h, prefix, err)
			}
		}
		return nil
	})
}

// Addr returns the host's IPv4 address with a port.
func (h *Host) Addr(port uint16) netip.AddrPort { return netip.AddrPortFrom(h.IP[IPv4], port) }

// BytesReceived counts all that has come in over the uplink, headers included.
func (h *Host) BytesReceived() (n uint64, err error) {
	err = h.onUplink(func(uplink netlink.Link) error {
		n = uplink.Attrs().Statistics.RxBytes
		return nil
	})
	return n, err
}

func (h *Host) route(ranges Prefixes, gateway Addrs) error {
	return h.onUplink(func(uplink netlink.Link) error { return setRoutes(uplink, ranges, gateway) })
}

// onUplink calls f inside the host.
func (h *Host) onUplink(f func(uplink netlink.Link) error) error {
	return h.Net.Do(func() error {
		uplink, err := netlink.LinkByName(Uplink)
		if err != nil {
			return err
		}
		return f(uplink)
	})
}
