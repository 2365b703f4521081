package dataplane

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/checkpoint"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/wake"
)

// agent is a Config, and the parts that every Task needs.
type agent struct {
	Config
	mode      modes.Mode
	started   time.Time
	registry  *prometheus.Registry
	reportDue wake.Signal
	kubeProxy *takeover.Monitor
}

// Run runs an agent until ctx ends, and leaves its rules in place. No fault of
// the control plane, and no failed write, makes it return. When it does return,
// the goroutines that it started have ended, except one that a hung disk holds.
func Run(ctx context.Context, config Config) error {
	if err := config.Check(); err != nil {
		return err
	}
	a := &agent{Config: config, started: time.Now(), registry: program.NewRegistry("agent"), reportDue: wake.New()}
	a.Logger = cmp.Or(a.Logger, zap.NewNop())
	a.mode, _ = modes.Lookup(string(a.Mode)) // Check has found it
	switch {
	case a.Mode != Auto || a.Task == Cleanup:
	case a.Task == Shadow:
		a.mode = modes.Foresee(ctx)
	default:
		a.mode = modes.Choose(a.requiredFamily(), a.Logger)
	}
	if a.Task == Shadow {
		return a.shadow(ctx)
	}
	a.kubeProxy = takeover.NewMonitor(takeover.Options{
		Addresses: a.kubeProxyAddresses(), ExcludeCIDRs: a.IPVS.ExcludeCIDRs, StatusChanged: a.reportDue.Raise, Log: a.Logger, Metrics: a.registry,
	})
	switch a.Task {
	case Cleanup:
		return a.cleanup(ctx)
	case InitOnly:
		return a.initOnly(ctx)
	}
	return a.forward(ctx)
}

// cleanup removes all that an agent in any mode can have left.
func (a *agent) cleanup(ctx context.Context) error {
	if a.AwaitKubeProxy {
		if err := a.kubeProxy.AwaitSynced(ctx); err != nil {
			return err
		}
	}
	// The checkpoint goes too, or an agent installed much later would start from it.
	err := errors.Join(checkpoint.Remove(a.StateDir), modes.RemoveAll(ctx))
	if err == nil {
		a.Logger.Info("Nothing of Switchyard's is left on this node")
	}
	return err
}

// initOnly does what needs full privileges, much of which is done by opening the back ends.
func (a *agent) initOnly(ctx context.Context) error {
	backends, err := a.mode.Open(ctx, a.modeOptions(), a.requiredFamily())
	if err != nil {
		return err
	}
	defer backends.Close()
	err = host.Conntrack(a.Conntrack).Apply()
	if err == nil && a.mode.PrepareLoopback != nil && a.nodeSettings(backends.Unsupported).NodePortsOnLoopback() {
		err = a.mode.PrepareLoopback(a.modeOptions())
	}
	if err == nil {
		a.Logger.Info("The host is ready for the agent")
	}
	return err
}
