package dataplane

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/iptables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nftables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

func (c *Config) iptablesOptions() iptables.Options {
	return iptables.Options{
		Variant: xtables.Variant(c.IPTables.Variant), LocalhostNodePorts: c.IPTables.LocalhostNodePorts, TCPBeLiberal: c.Conntrack.TCPBeLiberal,
	}
}

func (c *Config) ipvsOptions() ipvs.Options {
	return ipvs.Options{
		Variant: xtables.Variant(c.IPTables.Variant), Scheduler: c.IPVS.Scheduler, StrictARP: c.IPVS.StrictARP, ExcludeCIDRs: c.IPVS.ExcludeCIDRs,
		TCPTimeout: c.IPVS.TCPTimeout, TCPFinTimeout: c.IPVS.TCPFinTimeout, UDPTimeout: c.IPVS.UDPTimeout,
	}
}

func (a *agent) newBackend(ctx context.Context, settings backend.Settings) (backend.Backend, error) {
	c := &a.config
	if err := kernelHas(settings.Family); err != nil {
		return nil, err
	}
	switch c.Mode {
	case IPVS:
		options := c.ipvsOptions()
		options.KubeProxyRunning, options.KubeProxyAbsent = a.kubeProxy.Running, a.kubeProxy.Absent
		return ipvs.New(ctx, settings, options)
	case NFTables:
		return nftables.New(settings)
	}
	return iptables.New(ctx, settings, c.iptablesOptions())
}

func kernelHas(family state.Family) error {
	if _, err := os.Stat("/proc/net/if_inet6"); family == state.IPv6 && err != nil {
		return errors.New("this kernel has no IPv6")
	}
	return nil
}

// removeModes deletes Switchyard's objects in one family, except those of the
// back end in use, which may be nil. With keepServers, IPVS mode loses only its chains.
func (c *Config) removeModes(ctx context.Context, family state.Family, inUse backend.Backend, keepServers bool) error {
	var errs []error
	remove := func(what string, err error) {
		if err != nil {
			errs = append(errs, fmt.Errorf("removing the %s objects of %s mode: %w", family, what, err))
		}
	}
	for _, variant := range []xtables.Variant{xtables.NFT, xtables.Legacy} {
		if b, ok := inUse.(*iptables.Backend); !ok || b.Variant() != variant {
			remove("iptables-"+string(variant), iptables.Remove(ctx, family, variant))
		}
	}
	if _, ok := inUse.(*ipvs.Backend); !ok && keepServers {
		remove("ipvs", ipvs.RemoveChains(ctx, family, xtables.Variant(c.IPTables.Variant)))
	} else if !ok {
		remove("ipvs", ipvs.Remove(ctx, family, xtables.Variant(c.IPTables.Variant)))
	}
	if _, ok := inUse.(*nftables.Backend); !ok {
		remove("nftables", nftables.Remove(ctx, family))
	}
	return errors.Join(errs...)
}
