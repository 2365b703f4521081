package dataplane

import (
	"context"
	"errors"
	"net/netip"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/checkpoint"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/iptables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// cleanup removes all that an agent in any mode can have left.
func (a *agent) cleanup(ctx context.Context) error {
	if a.config.AwaitKubeProxy {
		if err := a.awaitKubeProxy(ctx); err != nil {
			return err
		}
	}
	// The checkpoint goes too, or an agent installed much later would start from it.
	errs := []error{checkpoint.Remove(a.config.StateDir)}
	for _, family := range state.Families {
		if kernelHas(family) == nil {
			errs = append(errs, a.config.removeModes(ctx, family, nil, false))
		}
	}
	err := errors.Join(errs...)
	if err == nil {
		a.log.Info("Nothing of Switchyard's is left on this node")
	}
	return err
}

// initOnly does what needs full privileges. Opening a back end checks the host,
// which loads the kernel's modules, and in IPVS mode sets its sysctls.
func (a *agent) initOnly(ctx context.Context) error {
	if err := a.openFamilies(ctx); err != nil {
		return err
	}
	err := host.Conntrack(a.config.Conntrack).Apply()
	// The Node's IP is not known yet, and all that matters is that it is not loopback.
	anyNode := state.Node{Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}
	if err == nil && a.config.Mode == IPTables && a.config.describeNode(state.IPv4, anyNode, nil, nil).NodePortsOnLoopback {
		err = iptables.Prepare(a.config.iptablesOptions())
	}
	if err == nil {
		a.log.Info("The host is ready for the agent")
	}
	return err
}
