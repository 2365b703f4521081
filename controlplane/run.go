package controlplane

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/labels"
	eventsclient "k8s.io/client-go/kubernetes/typed/events/v1"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/events"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/server"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/source"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/view"
	"github.com/switchyard-proxy/switchyard/internal/program"
)

// replica is the parts of a running control plane.
type replica struct {
	config   Config
	log      *zap.Logger
	registry *prometheus.Registry
	problems *prometheus.GaugeVec

	api      apiAccess
	store    *source.Store
	source   runningSource
	view     *view.View
	feed     *feed.Feed
	fleet    *fleet.Fleet
	events   *events.Recorder
	server   *server.Server
	security security
}

type runningSource interface {
	server.Source
	Run(context.Context) error
}

// Run runs a replica until ctx ends, and then returns nil once its agents have
// been let go. No fault of the API server makes it return.
func Run(ctx context.Context, config Config) error {
	defer func() {
		for _, listener := range []net.Listener{config.Listener, config.HTTPListener} {
			if listener != nil {
				_ = listener.Close()
			}
		}
	}()
	if err := config.check(); err != nil {
		return err
	}
	if err := cmp.Or(listen(&config.Listener, config.Listen, "--listen"), listen(&config.HTTPListener, config.HTTPListen, "--http-listen")); err != nil {
		return err
	}
	config.Name = cmp.Or(config.Name, defaultName(config.Listener.Addr()))
	r, err := newReplica(config)
	if err != nil {
		return err
	}
	r.log.Info("Starting", zap.String("version", program.Version()), zap.String("replica", config.Name),
		zap.Stringer("grpc", config.Listener.Addr()), zap.Stringer("http", config.HTTPListener.Addr()))
	if config.Insecure {
		r.log.Warn("Running with --insecure: anyone who can reach this replica can read every view, and report as any node")
	}

	group, ctx := errgroup.WithContext(ctx)
	// Agents that have not been let go yet still need their changes.
	serving, stopped := context.WithCancel(context.WithoutCancel(ctx))
	defer stopped()
	group.Go(func() error {
		defer stopped()
		return r.server.Serve(ctx, config.Listener)
	})
	group.Go(func() error { return r.runMembership(ctx) })
	group.Go(func() error { return r.source.Run(serving) })
	group.Go(func() error { return r.publish(serving) })
	group.Go(func() error { return r.events.Run(serving) })
	group.Go(func() error {
		return program.ServeHTTP(serving, r.security.httpListener(config.HTTPListener), r.routes())
	})
	group.Go(func() error { return r.security.run(serving) })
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

func newReplica(config Config) (*replica, error) {
	agents, err := labels.Parse(config.AgentNodeSelector)
	if err != nil {
		return nil, fmt.Errorf("--agent-node-selector: %w", err)
	}
	r := &replica{
		config: config, log: cmp.Or(config.Logger, zap.NewNop()), registry: program.NewRegistry("controlplane"),
		store: source.NewStore(agents), feed: feed.New(feed.DefaultLogBytes),
	}
	servers := append(slices.Clone(config.Peers), config.Listener.Addr().String())
	var eventsClient eventsclient.EventsV1Interface
	if config.Manifests != "" {
		if r.source, err = source.NewManifests(r.store, config.Manifests, r.log); err != nil {
			return nil, err
		}
	} else {
		api, address, err := config.connect()
		if err != nil {
			return nil, err
		}
		r.api = apiAccess{api.Client, address}
		r.source, eventsClient, servers = source.NewAPI(r.store, api, r.log), api.Client.EventsV1(), append(servers, address)
		if r.security, err = r.newSecurity(api.Client); err != nil {
			return nil, err
		}
	}
	r.view = view.New(config.viewOptions(servers))
	r.events = events.NewRecorder(eventsClient, config.Name, r.log)
	r.fleet = fleet.New(config.Name, func() bool { return r.source.ContactAge() > source.StaleAfter }, r.registry)
	r.server = server.New(server.Options{
		Replica: config.Name, Source: r.source, Store: r.store, Feed: r.feed, Fleet: r.fleet, Events: r.events,
		MaxStreams: config.MaxStreams, MaxStreamAge: config.MaxStreamAge, Log: r.log, Metrics: r.registry,
		Guard: r.security.guard, PeerDialOptions: r.security.peerDialOptions,
	}, r.security.serverOptions()...)
	r.registerMetrics()
	return r, nil
}
