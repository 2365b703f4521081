// Package modes has the table of proxy modes: how each is opened, prepared and
// removed, and how it differs from the others. The rest of the agent goes by this
// table, and never asks which mode it runs in.
package modes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/iptables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nftables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/reconcile"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Mode is one row of the table.
type Mode struct {
	Name string
	reconcile.Traits
	// NodePortsOnPrimary says that by default NodePorts answer only on the node's own IPs.
	NodePortsOnPrimary bool
	// PrepareLoopback, if set, makes the privileged settings for NodePorts on 127.0.0.1.
	PrepareLoopback func(Options) error

	open   func(context.Context, backend.Settings, Options) (backend.Backend, error)
	remove func(context.Context, removal) error
}

var _ reconcile.AddressBinder = (*ipvs.Backend)(nil)

var table = []Mode{{
	Name:            "iptables",
	Traits:          reconcile.Traits{SplitsDurations: true},
	PrepareLoopback: func(o Options) error { return iptables.Prepare(o.IPTables) },
	open: func(ctx context.Context, settings backend.Settings, o Options) (backend.Backend, error) {
		return iptables.New(ctx, settings, o.IPTables)
	},
	remove: func(ctx context.Context, r removal) (err error) {
		for _, variant := range []xtables.Variant{xtables.NFT, xtables.Legacy} {
			if b, inUse := r.spare.(*iptables.Backend); !inUse || b.Variant() != variant {
				err = errors.Join(err, r.describe("iptables-"+string(variant), iptables.Remove(ctx, r.family, variant)))
			}
		}
		return err
	},
}, {
	Name:   "ipvs",
	Traits: reconcile.Traits{StandbyErr: ipvs.ErrKubeProxyRunning},
	open: func(ctx context.Context, settings backend.Settings, o Options) (backend.Backend, error) {
		return ipvs.New(ctx, settings, o.IPVS)
	},
	remove: func(ctx context.Context, r removal) error {
		if _, inUse := r.spare.(*ipvs.Backend); inUse {
			return nil
		} else if r.spareVirtualServers {
			return r.describe("ipvs", ipvs.RemoveChains(ctx, r.family, r.variant))
		}
		return r.describe("ipvs", ipvs.Remove(ctx, r.family, r.variant))
	},
}, {
	Name:               "nftables",
	Traits:             reconcile.Traits{SplitsDurations: true},
	NodePortsOnPrimary: true,
	open: func(_ context.Context, settings backend.Settings, _ Options) (backend.Backend, error) {
		return nftables.New(settings)
	},
	remove: func(ctx context.Context, r removal) error {
		if _, inUse := r.spare.(*nftables.Backend); inUse {
			return nil
		}
		return r.describe("nftables", nftables.Remove(ctx, r.family))
	},
}}

// Lookup returns the mode that --proxy-mode names.
func Lookup(name string) (Mode, error) {
	for _, mode := range table {
		if mode.Name == name {
			return mode, nil
		}
	}
	return Mode{}, fmt.Errorf("--proxy-mode is %q, and must be iptables, ipvs or nftables", name)
}

// Options are the settings of all modes. dataplane.Config describes them.
type Options struct {
	MasqueradeBit int
	MasqueradeAll bool
	IPTables      iptables.Options
	IPVS          ipvs.Options
	KubeProxy     *takeover.Monitor
	Log           *zap.Logger
	Metrics       prometheus.Registerer
}

// Family is the open back end of one IP family.
type Family struct {
	backend.Settings
	Backend backend.Backend
}

// Backends are a mode's back ends on this host.
type Backends struct {
	Families []Family
	// Unsupported says why a family has none.
	Unsupported map[state.Family]error
}

// Open checks the host, and opens a back end for each family that it supports.
// That loads the kernel's modules, and in IPVS mode sets its sysctls.
func (m Mode) Open(ctx context.Context, options Options, required state.Family) (Backends, error) {
	opened := Backends{Unsupported: map[state.Family]error{}}
	for _, family := range state.Families {
		f := Family{Settings: backend.Settings{
			Family: family, MasqueradeMark: 1 << options.MasqueradeBit, MasqueradeAll: options.MasqueradeAll,
			Log:     options.Log.With(zap.Stringer("family", family)),
			Metrics: prometheus.WrapRegistererWith(prometheus.Labels{"ip_family": family.String()}, options.Metrics),
		}}
		err := checkKernel(family)
		if err == nil {
			f.Backend, err = m.open(ctx, f.Settings, options)
		}
		switch {
		case err == nil:
			opened.Families = append(opened.Families, f)
		// Going without the family would freeze its rules, so a passing fault must not cause that.
		case family == required || errors.Is(err, xtables.ErrBusy):
			opened.Close()
			return Backends{}, fmt.Errorf("cannot use %s mode: %w", m.Name, err)
		default:
			f.Log.Warn("Not forwarding one IP family", zap.Error(err))
			opened.Unsupported[family] = err
		}
	}
	return opened, nil
}

func checkKernel(family state.Family) error {
	if _, err := os.Stat("/proc/net/if_inet6"); family == state.IPv6 && err != nil {
		return errors.New("this kernel has no IPv6")
	}
	return nil
}

// HaveRules reports whether an earlier run has left rules in any family.
func (b Backends) HaveRules(ctx context.Context) bool {
	return slices.ContainsFunc(b.Families, func(f Family) bool {
		intact, _ := f.Backend.Intact(ctx)
		return intact
	})
}

// Close leaves the kernel as it is.
func (b Backends) Close() {
	for _, f := range b.Families {
		_ = f.Backend.Close()
	}
}
