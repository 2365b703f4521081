package controlplane

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/labels"
	eventsclient "k8s.io/client-go/kubernetes/typed/events/v1"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/barrier"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/drain"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/events"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/guard"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/history"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/inspect"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/manifests"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/membership"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/server"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/startup"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/streams"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/watch"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// replica is the parts of a running control plane.
type replica struct {
	config   Config
	log      *zap.Logger
	registry *prometheus.Registry
	problems *prometheus.GaugeVec

	api        watch.Options // zero with --manifests
	apiAddress string        // empty if it is not known
	store      *store.Store
	source     store.Source
	guard      *guard.Guard
	// publishing guards the view, and is held until what it has changed is in the feed.
	publishing sync.Mutex
	view       *view.View
	versions   state.Versions // of the last batch
	feed       *feed.Feed
	fleet      *fleet.Fleet
	peers      *fleet.Peers
	history    *history.History
	events     *events.Recorder
	taints     *startup.Taints // nil without --startup-taint
	streams    *streams.Service
	inspect    *inspect.Service
	server     *server.Server
	security   security
}

// Run runs a replica until ctx ends. It then lets its agents go, and returns nil
// once its goroutines have ended. No fault of the API server makes it return.
func Run(ctx context.Context, config Config) error {
	defer func() {
		for _, listener := range []net.Listener{config.Listener, config.HTTPListener} {
			if listener != nil {
				_ = listener.Close()
			}
		}
	}()
	config.EndpointGuard = cmp.Or(config.EndpointGuard, GuardReport)
	if err := config.check(); err != nil {
		return err
	}
	if err := cmp.Or(listen(&config.Listener, config.Listen, "--listen"), listen(&config.HTTPListener, config.HTTPListen, "--http-listen")); err != nil {
		return err
	}
	config.Name = cmp.Or(config.Name, defaultName(config.Listener.Addr()))

	group, ctx := errgroup.WithContext(ctx)
	// Agents that have not been let go yet still need their changes, so most
	// parts run until the gRPC server has stopped.
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	start := func(ctx context.Context, task func(context.Context)) {
		group.Go(func() error {
			task(ctx)
			return nil
		})
	}
	r, err := newReplica(config, func(task func(context.Context)) { start(serving, task) })
	if err != nil {
		return err
	}
	r.log.Info("Starting", zap.String("version", program.Version()), zap.String("replica", config.Name),
		zap.Stringer("grpc", config.Listener.Addr()), zap.Stringer("http", config.HTTPListener.Addr()))
	if config.Insecure {
		r.log.Warn("Running with --insecure: anyone who can reach this replica can read every view, and report as any node")
	}

	group.Go(func() error {
		defer stop()
		return r.server.Serve(ctx, config.Listener)
	})
	group.Go(func() error {
		return program.ServeHTTP(serving, r.security.httpListener(config.HTTPListener), r.routes())
	})
	start(ctx, r.streams.Pace)
	start(ctx, r.peers.Rebalance)
	start(ctx, func(ctx context.Context) { r.history.Watch(ctx, r.inspect.HistoryFleet) })
	if config.EndpointGuard != GuardOff {
		start(ctx, r.shareHolds)
	}
	start(serving, r.source.Run)
	start(serving, r.publish)
	start(serving, r.events.Run)
	if r.api.Client != nil {
		start(ctx, func(ctx context.Context) {
			membership.FollowScale(ctx, r.api.Client.AppsV1(), state.Name(config.Service), r.peers.SetWanted)
		})
		start(ctx, r.bootstrap)
	}
	if r.taints != nil {
		start(ctx, r.taints.Run)
	}
	if r.security.certificates != nil {
		start(serving, r.security.certificates.Run)
	}
	if r.api.CloseConnections != nil {
		defer r.api.CloseConnections()
	}
	return group.Wait()
}

func listen(listener *net.Listener, address, flag string) (err error) {
	if *listener == nil {
		if *listener, err = net.Listen("tcp", address); err != nil {
			return fmt.Errorf("%s: %w", flag, err)
		}
	}
	return nil
}

func newReplica(config Config, spawn fleet.Spawn) (*replica, error) {
	agents, err := labels.Parse(config.AgentNodeSelector)
	if err != nil {
		return nil, fmt.Errorf("--agent-node-selector: %w", err)
	}
	r := &replica{
		config: config, log: cmp.Or(config.Logger, zap.NewNop()), registry: program.NewRegistry("controlplane"),
		store: store.New(), feed: feed.New(feed.DefaultLogBytes),
	}
	servers := append(slices.Clone(config.Peers), config.Listener.Addr().String())
	var eventsClient eventsclient.EventsV1Interface
	if config.Manifests != "" {
		if r.source, err = manifests.New(r.store, config.Manifests, agents, r.log); err != nil {
			return nil, err
		}
	} else {
		if r.api, r.apiAddress, err = config.connect(); err != nil {
			return nil, err
		}
		r.api.Agents = agents
		r.source, eventsClient, servers = watch.New(r.store, r.api, r.log), r.api.Client.EventsV1(), append(servers, r.apiAddress)
		if r.security, err = r.newSecurity(spawn); err != nil {
			return nil, err
		}
	}
	r.view = view.New(config.viewOptions(servers))
	r.events = events.NewRecorder(eventsClient, config.Name, r.log)
	r.fleet = fleet.New(config.Name, func() bool { return r.source.ContactAge() > store.StaleAfter }, r.registry)
	r.peers = fleet.NewPeers(r.fleet, r.status, r.security.peerDialOptions, spawn)
	r.guard = guard.New(guard.Mode(config.EndpointGuard), r.peers.LastHeard)
	r.history = history.New(history.DefaultBytes)
	drains := drain.New(drain.Options{
		WithView: r.withView, Fleet: r.fleet, Peers: r.peers, Round: func() time.Duration { return r.streams.Round() }, Spawn: spawn,
	})
	r.streams = streams.New(streams.Options{
		Replica: config.Name, Source: r.source, Store: r.store, Feed: r.feed, Fleet: r.fleet, Drains: drains, Events: r.events, History: r.history,
		Guard: r.security.guard, Spawn: spawn, MaxStreams: config.MaxStreams, MaxStreamAge: config.MaxStreamAge, Cores: config.Cores, Log: r.log, Metrics: r.registry,
	})
	if config.StartupTaint != "" {
		r.taints = startup.NewTaints(config.StartupTaint, r.api.Client.CoreV1().Nodes(), r.fleet, r.streams.Stale, r.log)
	}
	r.inspect = &inspect.Service{
		Replica: config.Name, Store: r.store, Feed: r.feed, Fleet: r.fleet, Peers: r.peers, Streams: r.streams, Drains: drains, Guard: r.guard, Past: r.history,
		Problems: r.problemsOf,
		Barrier:  &barrier.Service{Source: r.source, Store: r.store, Fleet: r.fleet, Peers: r.peers, Drains: drains, Held: r.enforcedHold, CheckReady: r.streams.CheckReady},
	}
	r.server = server.New(r.streams, r.inspect, r.security.guard, r.security.serverOptions...)
	r.registerMetrics()
	r.registerGuardMetrics()
	return r, nil
}

func (r *replica) status() *pb.ReplicaStatus {
	status := r.streams.Status()
	status.Guard = r.guard.Status(time.Now())
	return status
}

// bootstrap lets agents find this replica while its pod has no IP, until ctx ends.
func (r *replica) bootstrap(ctx context.Context) {
	c, service := &r.config, state.Name(r.config.Service)
	self := membership.Self{
		GRPC: membership.Socket(c.Listener.Addr()), HTTPPort: membership.Socket(c.HTTPListener.Addr()).Port(),
		Pod: c.PodName, Node: c.NodeName, APIServer: r.apiAddress,
	}
	membership.NewBootstrap(self, service, r.store, r.api.Client.DiscoveryV1(), r.log).Run(ctx)
}
