package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/pause"
)

// serviceLink is the interface on which IPVS mode holds Services' addresses.
const serviceLink = "kube-ipvs0"

// ListAddresses is handle.AddrList, tried again while changes interrupt it.
func ListAddresses(handle *netlink.Handle, family int) (all []netlink.Addr, err error) {
	for range 10 {
		if all, err = handle.AddrList(nil, family); err == nil {
			return all, nil
		} else if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return nil, fmt.Errorf("listing the host's addresses: %w", err)
}

// Addresses returns the machine's own addresses, sorted: all but loopback,
// IPv6 link-local and Services' addresses.
func Addresses() ([]netip.Addr, error) {
	all, err := ListAddresses(&netlink.Handle{}, netlink.FAMILY_ALL)
	var own []netip.Addr
	skipped := serviceLinkIndex()
	for _, a := range all {
		// Nothing can listen on an IPv6 address until it has been found to be unique.
		usable := a.LinkIndex != skipped && a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == 0
		if addr, _ := netip.AddrFromSlice(a.IP); usable && counts(addr.Unmap()) {
			own = append(own, addr.Unmap())
		}
	}
	slices.SortFunc(own, netip.Addr.Compare)
	return slices.Compact(own), err
}

// IsLocal reports whether the kernel delivers an address to this machine. A route
// of the type local does that for addresses that no link has.
func IsLocal(addr netip.Addr) bool {
	routes, _ := netlink.RouteGet(addr.AsSlice()) // an address without a route is an error
	return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

func counts(addr netip.Addr) bool {
	return addr.IsValid() && !addr.IsLoopback() && (addr.Is4() || !addr.IsLinkLocalUnicast())
}

func serviceLinkIndex() int {
	link, err := netlink.LinkByName(serviceLink)
	if err != nil {
		return -1
	}
	return link.Attrs().Index
}

// WatchAddresses calls changed whenever Addresses may give something new,
// until ctx ends.
func WatchAddresses(ctx context.Context, changed func()) {
	for ctx.Err() == nil {
		// A subscription ends when its buffer overflows, and changes are then lost.
		watchAddresses(ctx, changed)
		pause.For(ctx, time.Second)
	}
}

func watchAddresses(ctx context.Context, changed func()) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	updates := make(chan netlink.AddrUpdate, 64)
	err := netlink.AddrSubscribe(updates, ctx.Done())
	changed() // for whatever happened while there was no subscription
	if err != nil {
		return
	}
	skipped := -1
	for update := range updates {
		if addr, _ := netip.AddrFromSlice(update.LinkAddress.IP); update.LinkIndex == skipped || !counts(addr.Unmap()) {
			continue
		}
		if skipped = serviceLinkIndex(); update.LinkIndex != skipped {
			changed()
		}
	}
}
