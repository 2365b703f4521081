package checkpoint

import (
	"fmt"
	"strings"

	"github.com/vishvananda/netlink"
)

// VoidNotice says, somewhere other than on the disk, that the marker is void.
type VoidNotice interface {
	// Read returns the mode of the agent that posted the notice, or "" if there is none.
	Read() (mode string)
	// Post replaces the notice. An empty mode withdraws it.
	Post(mode string) error
}

// LoopbackAlias is a VoidNotice at the end of the description of the interface lo.
// That affects no packet, needs no module, survives a firewall's reload, and like
// the rules lasts until a reboot.
type LoopbackAlias struct{}

const noticePrefix = "switchyard-marker-void="

// Read implements VoidNotice.
func (LoopbackAlias) Read() (mode string) {
	if link, err := netlink.LinkByName("lo"); err == nil {
		_, mode, _ = strings.Cut(link.Attrs().Alias, noticePrefix)
	}
	return mode
}

// Post implements VoidNotice. It keeps any description that lo had before.
func (LoopbackAlias) Post(mode string) error {
	link, err := netlink.LinkByName("lo")
	if err != nil {
		return fmt.Errorf("finding the interface lo: %w", err)
	}
	alias, _, posted := strings.Cut(link.Attrs().Alias, noticePrefix)
	if mode != "" {
		alias = strings.TrimSpace(alias) + " " + noticePrefix + mode
	} else if !posted {
		return nil
	}
	if err := netlink.LinkSetAlias(link, strings.TrimSpace(alias)); err != nil {
		return fmt.Errorf("setting the alias of the interface lo: %w", err)
	}
	return nil
}
