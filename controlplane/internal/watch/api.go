// Package watch fills the store from the API server, and knows how fresh the
// store is. It only reads the API, and knows nothing of views or streams.
//
// Freshness has two parts. The first is contact. A watch on a dead connection looks
// like a quiet cluster, so the replica makes a small consistent read every two
// seconds, and is stale after ten seconds without one. After an interruption, or if
// the resource version has fallen, it lists everything again. The second is order.
// An agent says which resource versions it has seen, and CatchUp holds the agent
// back until this replica has reached them or has listed afresh.
package watch

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/objects"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/pause"
)

const (
	probePeriod  = 2 * time.Second
	probeTimeout = 5 * time.Second
)

// Options say how to reach the API server.
type Options struct {
	Client kubernetes.Interface
	// Each informer that is set is used in place of a watch.
	Services, Slices, Nodes cache.SharedInformer
	// Agents selects the Nodes that should run an agent.
	Agents labels.Selector
	// CloseConnections, if set, closes the client's connections.
	CloseConnections func()
}

// Source is the store.Source that reads the API server.
type Source struct {
	store   *store.Store
	options Options
	log     *zap.Logger

	services, slices, nodes, cidrs *reflector

	contact atomic.Pointer[time.Time]
	catchUp catchUp
}

// New returns a source that does nothing until Run.
func New(into *store.Store, options Options, log *zap.Logger) *Source {
	client := options.Client
	newNode := func(node *corev1.Node) *objects.Node { return objects.NewNode(node, options.Agents) }
	s := &Source{
		store: into, options: options, log: log,
		services: newReflector("services", objects.ProxiedSelector, client.CoreV1().Services(""), newSink(&into.ServiceTable, objects.NewService), log),
		slices:   newReflector("endpointslices", objects.ProxiedSelector, client.DiscoveryV1().EndpointSlices(""), newSink(&into.SliceTable, objects.NewSlice), log),
		nodes:    newReflector("nodes", "", client.CoreV1().Nodes(), newSink(&into.NodeTable, newNode), log),
		cidrs:    newReflector("servicecidrs", "", client.NetworkingV1().ServiceCIDRs(), newSink(&into.CIDRTable, objects.NewServiceCIDR), log),
	}
	s.services.informer, s.slices.informer, s.nodes.informer = options.Services, options.Slices, options.Nodes
	s.cidrs.optional = true
	s.contact.Store(new(time.Now()))
	s.catchUp.wanted = make(chan struct{}, 1)
	return s
}

// Run follows the API server until ctx ends. No fault of the API server ends it.
func (s *Source) Run(ctx context.Context) {
	var running sync.WaitGroup
	s.keepClustersApart(ctx, &running)
	for _, r := range append(s.versioned(), s.cidrs) {
		running.Go(func() { r.run(ctx) })
	}
	running.Go(func() { s.serveCatchUps(ctx) })
	s.keepContact(ctx, &running)
	running.Wait()
}

// versioned returns the reflectors whose versions a view carries.
func (s *Source) versioned() []*reflector { return []*reflector{s.services, s.slices, s.nodes} }

// ContactAge returns how long ago the objects were last known to be current.
func (s *Source) ContactAge() time.Duration { return time.Since(*s.contact.Load()) }

func (s *Source) keepContact(ctx context.Context, running *sync.WaitGroup) {
	for interrupted := false; ctx.Err() == nil; pause.For(ctx, probePeriod) {
		fell, err := s.probe(ctx)
		if err != nil {
			if !interrupted && ctx.Err() == nil {
				s.log.Warn("Lost contact with the API server; agents keep their views", zap.Error(err))
			}
			interrupted = true
			continue
		}
		// During an interruption etcd may have been restored and then have passed its
		// old version. The numbers cannot show that, so only a listing is safe.
		if fell || interrupted {
			s.log.Info("Listing everything again", zap.Bool("versionFell", fell))
			// Contact does not depend on ServiceCIDRs, which the API server may not serve.
			running.Go(func() {
				ctx, cancel := context.WithTimeout(ctx, pageTimeout)
				defer cancel()
				_ = s.cidrs.relist(ctx)
			})
			if interrupted = s.relist(ctx, s.versioned()) != nil; interrupted {
				continue
			}
		}
		if !slices.ContainsFunc(s.versioned(), func(r *reflector) bool { return !r.current.Load() }) {
			s.contact.Store(new(time.Now()))
		}
	}
}

// probe makes one consistent read, and reports whether etcd has gone back in time.
func (s *Source) probe(ctx context.Context) (fell bool, _ error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	before, _ := s.store.Progress()
	list, err := s.options.Client.CoreV1().Services(metav1.NamespaceDefault).List(ctx,
		metav1.ListOptions{FieldSelector: "metadata.name=kubernetes"})
	if err != nil {
		// client-go would go on using a dead connection for 45 seconds. One that is
		// merely slow must be left alone while a listing is under way on it.
		listing := slices.ContainsFunc(s.versioned(), func(r *reflector) bool { return r.listing.Load() })
		if ctx.Err() != nil && s.options.CloseConnections != nil && !listing {
			s.options.CloseConnections()
		}
		return false, err
	}
	version := parseVersion(list.ResourceVersion)
	return version != 0 && version < before.Services, nil
}

func (s *Source) relist(ctx context.Context, reflectors []*reflector) error {
	var group errgroup.Group
	for _, r := range reflectors {
		group.Go(func() error {
			if err := r.relist(ctx); err != nil {
				return fmt.Errorf("listing %s: %w", r.resource, err)
			}
			return nil
		})
	}
	return group.Wait()
}
