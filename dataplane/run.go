package dataplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/checkpoint"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/stream"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// agent is the parts of a running agent. It implements stream.Agent and takeover.Agent.
type agent struct {
	config   Config
	log      *zap.Logger
	registry *prometheus.Registry
	started  time.Time

	client  *stream.Client
	inbox   *inbox
	syncers []*syncer
	// unsupported says why a family has no syncer.
	unsupported map[state.Family]error
	store       *checkpoint.Store
	servers     []*httpServer
	reportDue   signal
	kubeProxy   *takeover.Monitor

	// rulesOfUnknownAge says that an earlier run left rules, and no note of their versions.
	rulesOfUnknownAge bool

	saveDue            signal
	saving             sync.Mutex
	checkpointFailures prometheus.Counter
}

// signal wakes one goroutine, and merges the wake-ups that it has not yet seen.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Run runs an agent until ctx ends, and leaves its rules in place. No fault of
// the control plane, and no failed write, makes it return.
func Run(ctx context.Context, config Config) error {
	if err := config.Check(); err != nil {
		return err
	}
	a := newAgent(config)
	defer a.close()
	switch config.Task {
	case Cleanup:
		return a.cleanup(ctx)
	case InitOnly:
		return a.initOnly(ctx)
	}
	return a.forward(ctx)
}

func newAgent(config Config) *agent {
	a := &agent{
		config: config, log: cmp.Or(config.Logger, zap.NewNop()), registry: program.NewRegistry("agent"), started: time.Now(),
		unsupported: map[state.Family]error{}, reportDue: newSignal(), saveDue: newSignal(),
	}
	a.inbox = newInbox(a.registry)
	a.kubeProxy = takeover.NewMonitor(config.kubeProxyAddresses(), a, a.log)
	a.checkpointFailures = newFactory(a.registry).counter("switchyard_agent_checkpoint_failures_total", "Checkpoints that could not be saved.")
	promauto.With(a.registry).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "switchyard_agent_kube_proxy_running", Help: "1 while the agent waits for kube-proxy to stop on its node.",
	}, func() float64 { return map[bool]float64{true: 1}[a.kubeProxy.Running()] })
	return a
}

func (a *agent) forward(ctx context.Context) error {
	config := &a.config
	options, err := config.streamOptions()
	if err != nil {
		return err
	}
	a.log.Info("Starting", zap.String("version", program.Version()), zap.String("node", config.Node), zap.String("mode", string(config.Mode)))
	if config.Insecure {
		a.log.Warn("Running with --insecure: whoever answers at the control plane's address decides where this node's connections go")
	}
	if err := a.openFamilies(ctx); err != nil {
		return err
	}
	// Forwarding with the kernel's own settings is better than not forwarding.
	if err := host.Conntrack(config.Conntrack).Apply(); err != nil {
		a.log.Error("Cannot apply the conntrack settings", zap.Error(err))
	}
	a.store = checkpoint.Open(config.StateDir, config.Node)
	a.restore(ctx)
	options.Log, options.Metrics = a.log, a.registry
	a.client = stream.New(a, options)
	a.servers = a.httpServers()
	a.kubeProxy.Init(ctx, a.families())

	group, ctx := errgroup.WithContext(ctx)
	for _, server := range a.servers {
		group.Go(func() error { return a.serve(ctx, server) })
	}
	for _, s := range a.syncers {
		group.Go(func() error { return s.run(ctx) })
		group.Go(func() error { return s.flows.Run(ctx) })
	}
	group.Go(func() error {
		host.WatchAddresses(ctx, a.inbox.addressesChanged)
		return nil
	})
	group.Go(func() error {
		a.kubeProxy.Run(ctx)
		return nil
	})
	group.Go(func() error { return a.keepCheckpoint(ctx) })
	group.Go(func() error {
		a.client.Run(ctx)
		a.save()
		return nil
	})
	return group.Wait()
}

// openFamilies makes a syncer for each family that the host supports.
func (a *agent) openFamilies(ctx context.Context) error {
	needed := state.IPv4
	if a.config.NodeIP.Is6() {
		needed = state.IPv6
	}
	for _, family := range state.Families {
		s, err := a.newSyncer(ctx, family)
		switch {
		case err == nil:
			a.syncers = append(a.syncers, s)
		// Going without the family would freeze its rules, so a passing fault must not cause that.
		case family == needed || errors.Is(err, xtables.ErrBusy):
			return fmt.Errorf("cannot use %s mode: %w", a.config.Mode, err)
		default:
			a.log.Warn("Not forwarding one IP family", zap.Stringer("family", family), zap.Error(err))
			a.unsupported[family] = err
		}
	}
	return nil
}

func (a *agent) close() {
	for _, s := range a.syncers {
		s.healthPorts.Close()
		_ = s.backend.Close()
	}
	if a.store != nil {
		_ = a.store.Close()
	}
}
