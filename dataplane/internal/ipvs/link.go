package ipvs

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/internal/pause"
)

const (
	// linkName is kube-proxy's, because other network components look for it.
	linkName = "kube-ipvs0"
	// linkAlias marks the link as ours.
	linkAlias = "switchyard"
)

// link is the dummy link. It stays down: its addresses are local all the same.
type link struct {
	handle *netlink.Handle
	// index and ours are as last seen; index is zero if there was no link.
	index int
	ours  bool
}

func (l *link) device() netlink.Link {
	return &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Index: l.index, Name: linkName}}
}

// find looks the link up again.
func (l *link) find() error {
	found, err := l.handle.LinkByName(linkName)
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		l.index, l.ours = 0, false
		return nil
	} else if err != nil {
		return fmt.Errorf("looking for %s: %w", linkName, err)
	}
	l.index, l.ours = found.Attrs().Index, found.Attrs().Alias == linkAlias
	return nil
}

// claim makes the link, or adopts the one that there is.
func (l *link) claim() error {
	attributes := netlink.NewLinkAttrs()
	attributes.Name = linkName
	if err := l.handle.LinkAdd(&netlink.Dummy{LinkAttrs: attributes}); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("creating %s: %w", linkName, err)
	}
	if err := l.find(); err != nil || l.ours {
		return err
	}
	if err := l.handle.LinkSetAlias(l.device(), linkAlias); err != nil {
		return fmt.Errorf("marking %s as ours: %w", linkName, err)
	}
	l.ours = true
	return nil
}

// list returns the addresses on the link, and those on all others.
func (l *link) list(family int) (linkAddrs, otherAddrs set[netip.Addr], err error) {
	all, err := host.ListAddresses(l.handle, family)
	linkAddrs, otherAddrs = set[netip.Addr]{}, set[netip.Addr]{}
	for _, a := range all {
		addr, _ := netip.AddrFromSlice(a.IP)
		addr = addr.Unmap()
		switch {
		case !bindable(addr):
		case a.LinkIndex == l.index:
			linkAddrs.add(addr)
		default:
			otherAddrs.add(addr)
		}
	}
	return linkAddrs, otherAddrs, err
}

func hostAddr(addr netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(addr.BitLen(), addr.BitLen())}}
}

// bind succeeds if the link has the address already.
func (l *link) bind(addr netip.Addr) error {
	if err := l.handle.AddrAdd(l.device(), hostAddr(addr)); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("adding %s to %s: %w", addr, linkName, err)
	}
	return nil
}

// unbind succeeds if the link lacks the address.
func (l *link) unbind(addr netip.Addr) error {
	if err := l.handle.AddrDel(l.device(), hostAddr(addr)); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("removing %s from %s: %w", addr, linkName, err)
	}
	return nil
}

// local reports whether packets for an address are delivered to this node. The
// kernel answers with an error if it has no route at all, which here means no.
func (l *link) local(addr netip.Addr) bool {
	routes, err := l.handle.RouteGet(addr.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// awaitLocal waits for an address that was just bound. The kernel routes an
// IPv6 address only later, from a work queue.
func (l *link) awaitLocal(ctx context.Context, addr netip.Addr) error {
	if !eventually(ctx, func() bool { return l.local(addr) }) {
		return fmt.Errorf("%s is on %s, but the kernel does not route it to this node", addr, linkName)
	}
	return nil
}

// deleteIfEmpty removes the link unless it has an address of either family.
func (l *link) deleteIfEmpty() error {
	linkAddrs, _, err := l.list(netlink.FAMILY_ALL)
	if err != nil || l.index == 0 || len(linkAddrs) > 0 {
		return err
	}
	if err := l.handle.LinkDel(l.device()); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("deleting %s: %w", linkName, err)
	}
	return nil
}

// eventually polls for work that the kernel has put off, and reports whether it was done.
func eventually(ctx context.Context, done func() bool) bool {
	const longestPause = 4 * time.Second
	for gap := 100 * time.Microsecond; !done(); gap *= 2 {
		if gap > longestPause || !pause.For(ctx, gap) {
			return false
		}
	}
	return true
}
