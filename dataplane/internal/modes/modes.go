// Package modes has the table of proxy modes: how each is opened, prepared and
// removed, and how it differs from the others. The rest of the agent goes by this
// table, and never asks which mode it runs in.
package modes

import (
	"context"
	"errors"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/iptables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nftables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/reconcile"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Mode is one row of the table.
type Mode struct {
	Name string
	reconcile.Traits
	// NodePortsOnPrimary says that by default NodePorts answer only on the node's own IPs.
	NodePortsOnPrimary bool
	// AdoptsVirtualServers says that the mode keeps kube-proxy's, where the others drain them.
	AdoptsVirtualServers bool
	// PrepareLoopback, if set, makes the privileged settings for NodePorts on 127.0.0.1.
	PrepareLoopback func(Options) error

	// Entry is a chain by which the mode's rules can be recognised.
	Entry xtables.Chain

	needs needs
	// hostNeeds is logged, because an agent in a pod cannot check the host's programs.
	hostNeeds string

	open   func(context.Context, backend.Settings, Options) (backend.Backend, error)
	remove func(context.Context, removal) error
}

var _ backend.NodePortBinder = (*ipvs.Backend)(nil)

var table = []Mode{{
	Name:            "iptables",
	Entry:           iptables.Entry,
	needs:           iptablesNeeds,
	Traits:          reconcile.Traits{SplitsDurations: true, CostlyWrites: true},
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
	Name:                 "ipvs",
	Entry:                ipvs.Entry,
	needs:                ipvsNeeds,
	AdoptsVirtualServers: true,
	Traits:               reconcile.Traits{StandbyErr: ipvs.ErrKubeProxyRunning},
	open: func(ctx context.Context, settings backend.Settings, o Options) (backend.Backend, error) {
		return ipvs.New(ctx, settings, o.IPVS)
	},
	remove: func(ctx context.Context, r removal) error {
		switch _, inUse := r.spare.(*ipvs.Backend); {
		case inUse:
			return r.describe("ipvs", ipvs.RemoveRoutes(r.family))
		case r.spareVirtualServers:
			return r.describe("ipvs", ipvs.RemoveChains(ctx, r.family))
		case r.drainer != nil:
			if err := r.drainer.DrainOwn(ctx, r.family); err != nil {
				return r.describe("ipvs", err)
			}
		default:
			if err := ipvs.RemoveRoutes(r.family); err != nil {
				return r.describe("ipvs", err)
			}
		}
		return r.describe("ipvs", ipvs.Remove(ctx, r.family))
	},
}, {
	Name:               "nftables",
	Entry:              xtables.Chain{Table: nftables.EntryTable, Name: nftables.EntryChain},
	needs:              nftablesNeeds,
	Traits:             reconcile.Traits{SplitsDurations: true},
	NodePortsOnPrimary: true,
	hostNeeds:          "If this host has the program nft, it must be 1.0.3 or newer: an older one crashes on our table, whichever table it is asked for",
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
	return Mode{}, fmt.Errorf("--proxy-mode is %q, and must be auto, iptables, ipvs or nftables", name)
}

// Choose returns nftables mode if the kernel can run it in that family, and iptables mode if not.
func Choose(family state.Family, log *zap.Logger) Mode {
	name := "nftables"
	if err := nftables.Check(family); err != nil {
		log.Info("Choosing iptables mode, because this host cannot run nftables mode", zap.Error(err))
		name = "iptables"
	}
	mode, _ := Lookup(name) // both are in the table
	return mode
}

// Options are the settings of all modes. dataplane.Config describes them.
type Options struct {
	MasqueradeBit int
	MasqueradeAll bool
	IPTables      iptables.Options
	IPVS          ipvs.Options
	Log           *zap.Logger
	Metrics       prometheus.Registerer
}
