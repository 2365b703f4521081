package lab

// The functions in this file act on the calling thread's namespace.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Uplink is the name of every host's link to the fabric, and of every pod's to its node.
const Uplink = "eth0"

// hostSysctls undo what a new namespace inherits from the machine, and whatever
// would make a probe's outcome depend on timing or on earlier probes.
var hostSysctls = [][2]string{
	{"ipv4/ip_forward", "0"},
	{"ipv4/conf/all/rp_filter", "0"},
	{"ipv4/conf/default/rp_filter", "0"},
	{"ipv4/conf/all/route_localnet", "0"},
	{"ipv4/conf/default/route_localnet", "0"},
	{"ipv4/conf/all/send_redirects", "0"},
	{"ipv4/conf/default/send_redirects", "0"},
	{"ipv6/conf/default/accept_redirects", "0"},
	{"ipv6/conf/default/accept_dad", "0"},
	{"ipv6/conf/default/router_solicitations", "0"},
	// A rate-limited ICMP error would turn a refusal into a drop.
	{"ipv4/icmp_ratemask", "0"},
	{"ipv6/icmp/ratemask", "\n"},
}

var routerSysctls = [][2]string{{"ipv4/ip_forward", "1"}, {"ipv6/conf/all/forwarding", "1"}}

func setSysctls(settings [][2]string) error {
	for _, s := range settings {
		if err := os.WriteFile("/proc/sys/net/"+s[0], []byte(s[1]), 0); err != nil {
			return err
		}
	}
	return nil
}

// filterBridges sets whether bridged packets pass through the IP rules.
func filterBridges(on bool) error {
	value := "0"
	if on {
		value = "1"
	}
	err := setSysctls([][2]string{{"bridge/bridge-nf-call-iptables", value}, {"bridge/bridge-nf-call-ip6tables", value}})
	if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if on {
		return errors.New("bridged pods need the kernel module br_netfilter")
	}
	return nil
}

func addBridge(name string, addresses Prefixes) (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	// Left alone, a bridge's MAC address changes as ports come and go.
	attrs.HardwareAddr = append(net.HardwareAddr{2, 0}, addresses[IPv4].Addr().AsSlice()...)
	bridge := &netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)}
	if err := netlink.LinkAdd(bridge); err != nil {
		return nil, fmt.Errorf("adding bridge %s: %w", name, err)
	}
	return bridge, errors.Join(addAddresses(bridge, addresses, false), netlink.LinkSetUp(bridge))
}

// plug joins the host's uplink to a new port in this namespace, which is put on
// the bridge unless that is nil. It returns once both ends carry packets.
func (h *Host) plug(portName string, bridge netlink.Link, addresses Prefixes) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = portName
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = Uplink, netlink.NsFd(h.Net.Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("adding link %s: %w", portName, err)
	}
	h.port = veth
	if bridge != nil {
		if err := netlink.LinkSetMaster(veth, bridge); err != nil {
			return err
		}
	}
	if err := netlink.LinkSetUp(veth); err != nil {
		return err
	}
	err := h.onUplink(func(uplink netlink.Link) error {
		if err := errors.Join(netlink.LinkSetUp(uplink), addAddresses(uplink, addresses, false)); err != nil {
			return err
		}
		return awaitLink(uplink)
	})
	if err != nil {
		return err
	}
	if err := awaitLink(veth); err != nil || bridge == nil {
		return err
	}
	return awaitLink(bridge)
}

// awaitLink waits for the link-local address, which the kernel adds some time
// after the carrier comes up. Until then neighbour discovery loses a second.
func awaitLink(link netlink.Link) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	return Poll(ctx, func() error {
		// Asking for a link makes the kernel act on its carrier now.
		if _, err := netlink.LinkByIndex(link.Attrs().Index); err != nil {
			return err
		}
		addresses, err := netlink.AddrList(link, netlink.FAMILY_V6)
		if err != nil {
			return err
		}
		linkLocal := func(a netlink.Addr) bool { return a.IP.IsLinkLocalUnicast() }
		tentative := func(a netlink.Addr) bool { return a.Flags&unix.IFA_F_TENTATIVE != 0 }
		if !slices.ContainsFunc(addresses, linkLocal) || slices.ContainsFunc(addresses, tentative) {
			return fmt.Errorf("link %s is not up", link.Attrs().Name)
		}
		return nil
	})
}

// addAddresses gives the link addresses. Spare ones are never picked as a source.
func addAddresses(link netlink.Link, addresses Prefixes, spare bool) error {
	for _, prefix := range addresses {
		address := &netlink.Addr{IPNet: ipNet(prefix), Flags: unix.IFA_F_NODAD}
		if spare {
			address.ValidLft = math.MaxInt32 // with no preferred lifetime: deprecated
		}
		if err := netlink.AddrAdd(link, address); err != nil {
			return fmt.Errorf("adding address %s: %w", prefix, err)
		}
	}
	return nil
}

// setRoutes sends the ranges out of the link, through a gateway unless that is zero.
func setRoutes(link netlink.Link, ranges Prefixes, gateway Addrs) error {
	for family, prefix := range ranges {
		route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(prefix), Gw: gateway[family].AsSlice()}
		if route.Gw == nil {
			route.Scope = netlink.SCOPE_LINK
		}
		if err := netlink.RouteReplace(route); err != nil {
			return fmt.Errorf("routing %s: %w", prefix, err)
		}
	}
	return nil
}
