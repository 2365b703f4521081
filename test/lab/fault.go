package lab

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
)

// nobody is a MAC address that no link has.
var nobody = net.HardwareAddr{2, 0xff, 0, 0, 0, 0}

// Cut makes packets between two hosts on the fabric vanish, their pods'
// included, until restore is called. Neither side gets an error, and no rule
// is involved that a flush could remove: each is told a wrong MAC address for
// the other.
func Cut(a, b *Host) (restore func() error, err error) {
	apply := func(change func(*netlink.Neigh) error) error {
		return errors.Join(a.misdirect(b, change), b.misdirect(a, change))
	}
	if err := apply(netlink.NeighSet); err != nil {
		return nil, fmt.Errorf("cutting %s from %s: %w", a, b, err)
	}
	return func() error { return apply(netlink.NeighDel) }, nil
}

func (h *Host) misdirect(peer *Host, change func(*netlink.Neigh) error) error {
	return h.onUplink(func(uplink netlink.Link) error {
		var errs []error
		for _, ip := range peer.IP {
			errs = append(errs, change(&netlink.Neigh{
				LinkIndex: uplink.Attrs().Index, State: netlink.NUD_PERMANENT, IP: ip.AsSlice(), HardwareAddr: nobody,
			}))
		}
		return errors.Join(errs...)
	})
}

// Throttle limits what a host on the fabric receives, until restore is called.
func (h *Host) Throttle(bytesPerSecond uint64) (restore func() error, err error) {
	const burst = 4 << 10
	if bytesPerSecond == 0 {
		return nil, fmt.Errorf("throttling %s: the rate must be positive", h)
	}
	bucket := &netlink.Tbf{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: h.port.Attrs().Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
		Rate:       bytesPerSecond,
		Buffer:     netlink.Xmittime(bytesPerSecond, burst),
		Limit:      16 * burst,
	}
	if err := netlink.QdiscReplace(bucket); err != nil {
		return nil, fmt.Errorf("throttling %s: %w", h, err)
	}
	return func() error { return netlink.QdiscDel(bucket) }, nil
}
