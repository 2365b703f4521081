package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Variant is one of the two implementations of the iptables programs.
type Variant string

// The variants of iptables.
const (
	NFT    Variant = "nft"
	Legacy Variant = "legacy"
)

// IPTables is a host's choice of iptables programs. It can make their restore
// programs misbehave, also for a proxy that is running. With no fault set,
// nothing stands between a proxy and the real programs.
type IPTables struct {
	// Dir holds the programs. Code that runs in this process must put it on PATH itself.
	Dir string

	restorers []string
}

// UseIPTables makes iptables, ip6tables and their save and restore programs mean
// one variant, for commands that are prepared for the host from now on.
func (h *Host) UseIPTables(variant Variant) (*IPTables, error) {
	t := &IPTables{Dir: filepath.Join(h.Dir, "iptables-"+string(variant))}
	if err := t.install(variant); err != nil {
		return nil, fmt.Errorf("giving %s iptables-%s: %w", h, variant, err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.iptables = t
	return t, nil
}

// IPTables returns the latest choice of [Host.UseIPTables], or nil.
func (h *Host) IPTables() *IPTables {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.iptables
}

func (t *IPTables) install(variant Variant) error {
	if err := os.MkdirAll(t.path("real"), 0o755); err != nil {
		return err
	}
	for _, base := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			names := []string{base + suffix, base + "-" + string(variant) + suffix}
			program, err := exec.LookPath(names[1])
			if err != nil {
				return fmt.Errorf("%w: install iptables 1.8 or newer", err)
			}
			for _, name := range names {
				if err := errors.Join(t.link("real/"+name, program), t.link(name, "real/"+name)); err != nil {
					return err
				}
			}
			if suffix == "-restore" {
				t.restorers = append(t.restorers, names...)
			}
		}
	}
	return os.WriteFile(t.path("wrapper"), []byte(wrapper), 0o755)
}

// link points name at target, with no moment at which it is missing.
func (t *IPTables) link(name, target string) error {
	if err := os.Symlink(target, t.path("next")); err != nil {
		return err
	}
	return os.Rename(t.path("next"), t.path(name))
}

func (t *IPTables) path(name string) string { return filepath.Join(t.Dir, name) }
