package ipvs

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const drainCheckPeriod = time.Second

// Drainer lets connections end in IPVS, on a node whose new connections take another
// mode's rules. Those rules translate a first packet before IPVS sees it, and never see a later one.
type Drainer struct {
	// Timeout is how long the connections get. Zero gives them no time.
	Timeout time.Duration
	// Exclude are ranges whose virtual servers are left alone.
	Exclude []netip.Prefix
	// NodeAddrs returns the Node's own addresses.
	NodeAddrs func() []netip.Addr
	// Changed is called when Draining may have changed. It must not block.
	Changed func()
	Log     *zap.Logger

	active atomic.Int32
}

// Draining reports whether connections are being waited for.
func (d *Drainer) Draining() bool { return d.active.Load() > 0 }

// DrainOwn returns once the virtual servers of an earlier run in IPVS mode can be removed.
func (d *Drainer) DrainOwn(ctx context.Context, family state.Family) error {
	return d.drain(ctx, family, (*kernel).ourInventory, xtables.HasPrefix(chainPrefix))
}

// DrainKubeProxy returns once a stopped kube-proxy's virtual servers can be removed.
// owns and shared say which chains are kube-proxy's, as for xtables.Remove.
func (d *Drainer) DrainKubeProxy(ctx context.Context, family state.Family, owns func(xtables.Chain) bool, shared xtables.Chain) error {
	return d.drain(ctx, family, (*kernel).kubeProxyInventory, owns, shared)
}

// drain leaves its routes in place if ctx ends, so that the connections outlast a restart of the agent.
func (d *Drainer) drain(ctx context.Context, family state.Family, list func(*kernel) (inventory, error), owns func(xtables.Chain) bool, shared ...xtables.Chain) error {
	return withLoadedKernel(family, func(k *kernel) error {
		old, err := list(k)
		if err != nil || len(old.servers) == 0 {
			return err
		}
		if d.Timeout > 0 {
			err = d.stepAside(ctx, k, old, owns, shared)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		// Outdated rules do more harm than broken connections, so the removal goes on.
		if err != nil {
			d.Log.Warn("Cannot wait for the connections in IPVS to end", zap.Error(err))
		}
		return k.removeRoutes(nil)
	})
}

func (d *Drainer) stepAside(ctx context.Context, k *kernel, old inventory, owns func(xtables.Chain) bool, shared []xtables.Chain) error {
	// The nat and mangle chains could still claim or drop a new connection. The filter
	// chains stay, because they keep the host's daemons from answering on Services' addresses.
	deciding := func(chain xtables.Chain) bool { return owns(chain) && chain.Table != xtables.Filter }
	for _, variant := range []xtables.Variant{xtables.NFT, xtables.Legacy} {
		if _, err := xtables.RemoveIfUsed(ctx, k.family, variant, deciding, shared...); err != nil {
			return err
		}
	}
	busy, err := d.quiesce(ctx, k, old)
	if err != nil {
		return err
	}
	return d.await(ctx, k, busy)
}

// quiesce keeps new connections from the virtual servers, and returns those that may have old ones.
func (d *Drainer) quiesce(ctx context.Context, k *kernel, old inventory) (busy []state.Socket, _ error) {
	findErr := k.link.find()
	linkAddrs, otherAddrs, err := k.link.list(addressFamily(k.family))
	if err := errors.Join(findErr, err); err != nil {
		return nil, err
	}
	for _, socket := range old.sockets(otherAddrs) {
		if covers(d.Exclude, socket.Addr) {
			continue
		}
		held, err := k.table.destinationsIfAny(socket)
		for _, destination := range held {
			// A UDP flow has no end to wait for. Without its destination it is forgotten, and takes the new rules.
			if socket.Protocol == state.UDP {
				err = errors.Join(err, k.table.deleteDestination(socket, destination.target))
			} else {
				err = errors.Join(err, k.table.setWeight(socket, destination.target, 0))
			}
		}
		if err := errors.Join(err, ctx.Err()); err != nil {
			return nil, err
		}
		busy = append(busy, socket)
	}
	var source netip.Addr
	if own := slices.DeleteFunc(slices.Clone(d.NodeAddrs()), func(addr netip.Addr) bool { return !otherAddrs.has(addr) }); len(own) > 0 {
		source = own[0]
	}
	for addr := range linkAddrs {
		if old.addrs.has(addr) {
			if err := errors.Join(ctx.Err(), k.routeInstead(addr, source)); err != nil {
				return nil, err
			}
		}
	}
	return busy, nil
}

// await gives up each address once nothing uses it, and returns when none is left or the time is up.
func (d *Drainer) await(ctx context.Context, k *kernel, busy []state.Socket) error {
	log, deadline := d.Log.With(zap.Stringer("family", k.family)), time.Now().Add(d.Timeout)
	for first := true; ; first = false {
		var connections int
		var err error
		if busy, connections, err = k.stillInUse(busy); err != nil || connections == 0 {
			return err
		}
		if first {
			log.Info("New connections take the new rules; waiting for the others to end in IPVS", zap.Int("connections", connections), zap.Duration("atMost", d.Timeout))
			d.active.Add(1)
			d.Changed()
			defer d.Changed()
			defer d.active.Add(-1)
		}
		if time.Now().After(deadline) {
			log.Warn("Breaking the connections that are still in IPVS, because --ipvs-drain-timeout is up", zap.Int("connections", connections))
			return nil
		}
		if !pause.For(ctx, drainCheckPeriod) {
			return ctx.Err()
		}
	}
}

// stillInUse returns the virtual servers that have connections, and removes the routes that
// nothing needs. It also counts the node's own connections from a routed address.
func (k *kernel) stillInUse(servers []state.Socket) (busy []state.Socket, connections int, _ error) {
	routed, routesErr := k.routes()
	sources, err := connectionSources(k.family)
	if err := errors.Join(routesErr, err); err != nil {
		return nil, 0, err
	}
	needed := set[netip.Addr]{}
	for addr := range routed {
		if connections += sources[addr]; sources[addr] > 0 {
			needed.add(addr)
		}
	}
	for _, socket := range servers {
		held, err := k.table.destinationsIfAny(socket)
		if err != nil {
			return nil, 0, err
		}
		before := connections
		for _, destination := range held {
			connections += destination.connections
		}
		if connections > before {
			busy = append(busy, socket)
			needed.add(socket.Addr)
		}
	}
	return busy, connections, k.removeRoutes(needed)
}
