package ipvs

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Remove deletes what the mode owns in one family, and succeeds if there is
// nothing. Servers and addresses that kube-proxy's ipsets also record are left
// to it, so a node that has gone back to kube-proxy keeps serving. The link goes
// once it is empty and no proxy needs it.
func Remove(ctx context.Context, family state.Family, variant xtables.Variant) error {
	return withLoadedKernel(family, func(k *kernel) error {
		names, err := k.sets.Names()
		if err != nil {
			return err
		}
		// The sets are made first and destroyed last, so without them there are no
		// servers, addresses or chains.
		if ours := slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, setPrefixes[family]) }); len(ours) > 0 {
			if err := k.removeOurs(ctx, variant, ours); err != nil {
				return err
			}
		}
		if err := k.link.find(); err != nil || !k.link.ours {
			return err
		}
		return k.releaseLink()
	})
}

// RemoveChains is the part of Remove that is safe while a kube-proxy in IPVS mode runs.
// It takes over our virtual servers, but adds them to its ipsets only when its sync ends.
func RemoveChains(ctx context.Context, family state.Family, variant xtables.Variant) error {
	return withLoadedKernel(family, func(k *kernel) error {
		names, err := k.sets.Names()
		if err != nil || !slices.Contains(names, ownServers.in(family).Name) {
			return err
		}
		return removeChains(ctx, family, variant)
	})
}

// releaseLink deletes the link if it is empty, and no ipset shows that we or
// kube-proxy use it in either family.
func (k *kernel) releaseLink() error {
	names, err := k.sets.Names()
	if err != nil {
		return err
	}
	for _, family := range state.Families {
		if slices.Contains(names, ownAddresses.in(family).Name) || slices.Contains(names, kubeProxySetName(family, "CLUSTER-IP")) {
			return nil
		}
	}
	return k.link.deleteIfEmpty()
}

func (k *kernel) removeOurs(ctx context.Context, variant xtables.Variant, sets []string) error {
	servers, addrs, err := k.ourInventory()
	if err != nil {
		return err
	}
	kubeProxy, err := k.kubeProxyInventory()
	if err != nil {
		return err
	}
	linkAddrs, otherAddrs, err := k.link.addresses()
	if err != nil {
		return err
	}
	var sockets []state.Socket
	for socket := range servers {
		if !kubeProxy.hasServer(socket, otherAddrs) {
			sockets = append(sockets, socket)
		}
	}
	if err := k.unbindAndDelete(ctx, sockets, linkAddrs, func(addr netip.Addr) bool { return addrs.has(addr) && !kubeProxy.addrs.has(addr) }); err != nil {
		return err
	}
	if err := removeChains(ctx, k.family, variant); err != nil {
		return err
	}
	return k.destroy(ctx, sets)
}

// removeChains also tries the other variant, in case the host has switched. Missing
// iptables programs are no error here: if rules remain, destroying their ipsets fails.
func removeChains(ctx context.Context, family state.Family, likely xtables.Variant) error {
	for _, variant := range []xtables.Variant{likely, xtables.NFT, xtables.Legacy} {
		program, err := xtables.Open(ctx, family, variant)
		if errors.Is(err, xtables.ErrMissing) {
			continue
		} else if err != nil {
			return err
		}
		if removed, err := program.Remove(ctx, xtables.HasPrefix(chainPrefix)); err != nil || len(removed) > 0 {
			return err
		}
	}
	return nil
}

// withLoadedKernel calls f, unless the kernel lacks IPVS or ipset and so has nothing to remove.
func withLoadedKernel(family state.Family, f func(*kernel) error) error {
	if !loaded() {
		return nil
	}
	k, err := openKernel(family)
	if errors.Is(err, ipset.ErrUnsupported) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(f(k), k.close())
}

// ourInventory returns the servers and addresses that our ipsets record.
func (k *kernel) ourInventory() (servers set[state.Socket], addrs set[netip.Addr], _ error) {
	servers, addrs = set[state.Socket]{}, set[netip.Addr]{}
	serverEntries, serversErr := k.entries(ownServers.in(k.family).Name)
	for entry := range serverEntries {
		servers.add(entry.Socket)
	}
	addrEntries, addrsErr := k.entries(ownAddresses.in(k.family).Name)
	for entry := range addrEntries {
		addrs.add(entry.Addr)
	}
	return servers, addrs, errors.Join(serversErr, addrsErr)
}

// unbindAndDelete unbinds the link's unwanted addresses, and then deletes virtual servers.
func (k *kernel) unbindAndDelete(ctx context.Context, sockets []state.Socket, linkAddrs set[netip.Addr], unwanted func(netip.Addr) bool) error {
	for addr := range linkAddrs {
		if unwanted(addr) {
			if err := errors.Join(ctx.Err(), k.link.unbind(addr)); err != nil {
				return err
			}
		}
	}
	for _, socket := range sockets {
		if err := errors.Join(ctx.Err(), k.table.delete(socket)); err != nil {
			return err
		}
	}
	return nil
}

// destroy removes ipsets. It retries, because nf_tables releases a set only a moment
// after the last rule that uses it is deleted.
func (k *kernel) destroy(ctx context.Context, names []string) (err error) {
	for _, name := range names {
		eventually(ctx, func() bool {
			err = k.sets.Destroy(name)
			return !errors.Is(err, ipset.ErrInUse)
		})
		if err != nil {
			return err
		}
	}
	return nil
}
