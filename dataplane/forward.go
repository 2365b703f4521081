package dataplane

import (
	"context"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/checkpoint"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/conntrack"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/drain"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/health"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/httpserver"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nodeinfo"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/probe"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/reconcile"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/report"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/stream"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/program"
)

// family is the parts that each IP family has to itself.
type family struct {
	modes.Family
	reconciler *reconcile.Reconciler
	flows      *conntrack.Cleaner
}

// forward builds the parts of a running agent, and runs them.
func (a *agent) forward(ctx context.Context) error {
	streamOptions, err := a.streamOptions()
	if err != nil {
		return err
	}
	a.Logger.Info("Starting", zap.String("version", program.Version()), zap.String("node", a.Node), zap.String("mode", a.mode.Name))
	if a.Insecure {
		a.Logger.Warn("Running with --insecure: whoever answers at the control plane's address decides where this node's connections go")
	}
	backends, err := a.mode.Open(ctx, a.modeOptions(), a.requiredFamily())
	if err != nil {
		return err
	}
	defer backends.Close()
	// Forwarding with the kernel's own settings is better than not forwarding.
	if err := host.Conntrack(a.Conntrack).Apply(); err != nil {
		a.Logger.Error("Cannot apply the conntrack settings", zap.Error(err))
	}

	keeper := checkpoint.NewKeeper(checkpoint.NewStore(a.StateDir, a.Node), checkpoint.LoopbackAlias{}, a.mode.Name, a.Logger, a.registry)
	desiredState := desired.New(keeper.Restore(func() bool { return backends.HaveRules(ctx) }), desired.Options{
		Started: a.started, WriteAhead: keeper.WriteAhead, ReportDue: a.reportDue.Raise, Metrics: a.registry,
	})
	checker := health.Checker{Desired: desiredState, Timeout: 2 * a.SyncPeriod}
	drainer := a.drainer(desiredState)
	reporter := &report.Reporter{Mode: a.mode.Name, MasqueradeAll: a.MasqueradeAll, Desired: desiredState, Health: checker, KubeProxy: a.kubeProxy, Drainer: drainer}

	var families []family
	var takenOver []takeover.Family
	for _, f := range backends.Families {
		flows := conntrack.NewCleaner(f.Settings)
		ports := health.NewPorts(f.Family, checker.Healthy, a.reportDue.Raise)
		defer ports.Close()
		reconciler := reconcile.New(desiredState, reconcile.Options{
			Family: f.Family, Backend: f.Backend, Traits: a.mode.Traits, IgnoreExternalIPs: a.IgnoreExternalIPs,
			NodeSource: nodeinfo.NewSource(a.nodeSettings(backends.Unsupported), f.Log), Flows: flows, HealthPorts: ports, KubeProxyRunning: a.kubeProxy.Running,
			SyncPeriod: a.SyncPeriod, MinSyncPeriod: a.MinSyncPeriod, RepairDrift: a.RepairDrift, DrainPort: a.DrainPort, Log: f.Log, Metrics: f.Metrics,
		})
		families = append(families, family{f, reconciler, flows})
		takenOver = append(takenOver, takeover.Family{Family: f.Family, BetweenSyncs: reconciler.BetweenSyncs, RulesRemoved: flows.SuspectAll})
		reporter.Reconcilers, reporter.HealthPorts = append(reporter.Reconcilers, reconciler), append(reporter.HealthPorts, ports)
	}
	var hook *drain.Hook
	if a.DrainPort != 0 {
		hook = drain.NewHook(drain.Options{
			Port: a.DrainPort, Timeout: a.DrainTimeout, IsHost: host.IsLocal, FaultChanged: a.reportDue.Raise, Log: a.Logger, Metrics: a.registry,
		})
		streamOptions.Drains, reporter.Hook = hook, hook
	}
	client := stream.New(desiredState, reporter, streamOptions)
	reporter.Examiner, reporter.Prober = a.examiner(desiredState, client), probe.New(desiredState.Stack, a.IgnoreExternalIPs)
	reporter.Servers = httpserver.New(&httpserver.Options{
		HealthzAddress: a.HealthzAddress, MetricsAddress: a.MetricsAddress, StatusAddress: a.StatusAddress, BindHardFail: a.BindHardFail,
		OtherPages: a.Pages, Node: a.Node, Mode: a.mode, Desired: desiredState, Health: checker, KubeProxy: a.kubeProxy,
		Stale: client.Stale, FaultChanged: a.reportDue.Raise, Log: a.Logger, Registry: a.registry,
	})
	if !a.mode.AdoptsVirtualServers {
		a.kubeProxy.Drainer = drainer
	}
	a.kubeProxy.Init(ctx, desiredState, takenOver)

	group, ctx := errgroup.WithContext(ctx)
	start := func(run func()) { group.Go(func() error { run(); return nil }) }
	for _, server := range reporter.Servers {
		group.Go(func() error { return server.Run(ctx) })
	}
	for _, f := range families {
		group.Go(func() error { return f.reconciler.Run(ctx) })
		group.Go(func() error { return f.flows.Run(ctx) })
		if hook != nil {
			start(func() { hook.Serve(ctx, f.Settings.Family) })
		}
		start(func() {
			select {
			case <-f.reconciler.FirstWrite():
				// Until the old rules are gone, they can send a flow to an endpoint that no longer exists.
				f.RemoveOthers(ctx, a.kubeProxy, drainer, f.flows.SuspectAll)
			case <-ctx.Done():
			}
		})
	}
	start(func() { host.WatchAddresses(ctx, desiredState.AddressesChanged) })
	start(func() { a.kubeProxy.Run(ctx) })
	// The keeper outlasts the stream, so that the last checkpoint has the last update.
	streaming, streamEnded := context.WithCancel(context.WithoutCancel(ctx))
	start(func() { keeper.Run(streaming, desiredState) })
	start(func() {
		defer streamEnded()
		client.Run(ctx)
	})
	return group.Wait()
}
