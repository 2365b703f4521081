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
func Remove(ctx context.Context, family state.Family) error {
	return withLoadedKernel(family, func(k *kernel) error {
		names, err := k.sets.Names()
		if err != nil {
			return err
		}
		// The sets are made first and destroyed last, so without them there are no
		// servers, addresses or chains.
		ours := slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, setPrefixes[family]) })
		if len(ours) > 0 {
			if err := k.removeOurs(ctx, ours); err != nil {
				return err
			}
		}
		if err := k.link.find(); err != nil || !k.link.ours {
			return err
		}
		return k.releaseLink()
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

func (k *kernel) removeOurs(ctx context.Context, sets []string) error {
	ours, err := k.ourInventory()
	if err != nil {
		return err
	}
	kubeProxy, err := k.kubeProxyInventory()
	if err != nil {
		return err
	}
	if err := k.deleteListed(ctx, ours, kubeProxy, nil); err != nil {
		return err
	}
	if err := RemoveChains(ctx, k.family); err != nil {
		return err
	}
	return k.destroy(ctx, sets)
}

// RemoveChains is the part of Remove that is safe while a kube-proxy in IPVS mode runs.
// It takes over our virtual servers, but adds them to its ipsets only when its sync ends.
func RemoveChains(ctx context.Context, family state.Family) error {
	for _, variant := range []xtables.Variant{xtables.NFT, xtables.Legacy} {
		if _, err := xtables.RemoveIfUsed(ctx, family, variant, xtables.HasPrefix(chainPrefix)); err != nil {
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

// deleteListed unbinds the addresses of one inventory and then deletes its virtual
// servers. It spares what keep also lists, and servers in the excluded ranges.
func (k *kernel) deleteListed(ctx context.Context, remove, keep inventory, exclude []netip.Prefix) error {
	findErr := k.link.find()
	linkAddrs, otherAddrs, err := k.link.list(addressFamily(k.family))
	if err := errors.Join(findErr, err); err != nil {
		return err
	}
	for addr := range linkAddrs {
		if remove.addrs.has(addr) && !keep.addrs.has(addr) {
			if err := errors.Join(ctx.Err(), k.link.unbind(addr)); err != nil {
				return err
			}
		}
	}
	// The kernel's own listing would skip servers while the other family's are being deleted.
	for _, socket := range remove.sockets(otherAddrs) {
		if !keep.hasServer(socket, otherAddrs) && !covers(exclude, socket.Addr) {
			if err := errors.Join(ctx.Err(), k.table.delete(socket)); err != nil {
				return err
			}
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
