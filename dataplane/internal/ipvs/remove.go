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

// RemoveChains is the part of Remove that is safe while a kube-proxy in IPVS mode
// runs. That takes over our virtual servers, and records them only at the end of its sync.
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
	servers, addrs, err := k.ourRecord()
	if err != nil {
		return err
	}
	kubeProxy, err := k.kubeProxyRecord()
	if err != nil {
		return err
	}
	here, elsewhere, err := k.link.addresses()
	if err != nil {
		return err
	}
	var sockets []state.Socket
	for socket := range servers {
		if !kubeProxy.hasServer(socket, elsewhere) {
			sockets = append(sockets, socket)
		}
	}
	if err := k.takeDown(ctx, sockets, here, func(addr netip.Addr) bool { return addrs.has(addr) && !kubeProxy.addrs.has(addr) }); err != nil {
		return err
	}
	if err := removeChains(ctx, k.family, variant); err != nil {
		return err
	}
	return k.destroy(ctx, sets)
}

// removeChains looks in the other variant too, in case the host has changed
// over. Having no iptables matters only if rules remain, and then the sets will not go.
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

// withLoadedKernel calls f, unless the kernel lacks what any leftover would need.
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

// ourRecord returns the servers and addresses that our ipsets record.
func (k *kernel) ourRecord() (servers set[state.Socket], addrs set[netip.Addr], _ error) {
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

// takeDown unbinds those of the link's addresses that are doomed, and then
// deletes virtual servers.
func (k *kernel) takeDown(ctx context.Context, sockets []state.Socket, here set[netip.Addr], doomed func(netip.Addr) bool) error {
	for addr := range here {
		if doomed(addr) {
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

// destroy removes ipsets. nf_tables lets go of one a little after its rule is deleted.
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
