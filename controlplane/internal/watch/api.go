// Package watch fills the store from the API server, and knows how fresh the
// store is. It only reads the API, and knows nothing of views or streams.
//
// Freshness has three parts. The first is contact: a small consistent read must
// succeed every few seconds (contact.go). The second is delivery: a dead watch looks
// like a quiet cluster, so each one must be shown to have reached the API server's
// version (delivery.go). The third is order: an agent says which versions it has
// seen, and is held back until this replica has reached them or has listed afresh
// (catchup.go).
package watch

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	typednetworkingv1 "k8s.io/client-go/kubernetes/typed/networking/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/objects"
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
	nodes := func(string) typedcorev1.NodeInterface { return client.CoreV1().Nodes() }
	cidrs := func(string) typednetworkingv1.ServiceCIDRInterface { return client.NetworkingV1().ServiceCIDRs() }
	s := &Source{
		store: into, options: options, log: log,
		services: newReflector("services", objects.ProxiedSelector, client.CoreV1().Services, newSink(&into.ServiceTable, objects.NewService), log),
		slices:   newReflector("endpointslices", objects.ProxiedSelector, client.DiscoveryV1().EndpointSlices, newSink(&into.SliceTable, objects.NewSlice), log),
		nodes:    newReflector("nodes", "", nodes, newSink(&into.NodeTable, newNode), log),
		cidrs:    newReflector("servicecidrs", "", cidrs, newSink(&into.CIDRTable, objects.NewServiceCIDR), log),
	}
	// client-go's fake is the one client that has no REST client.
	if restClient, ok := client.CoreV1().RESTClient().(*rest.RESTClient); ok && restClient == nil {
		for _, r := range s.all() {
			r.unversioned = true
		}
	}
	s.services.informer, s.slices.informer, s.nodes.informer = options.Services, options.Slices, options.Nodes
	s.cidrs.optional = true
	s.contact.Store(new(time.Now()))
	s.catchUp.wanted = make(chan struct{}, 1)
	s.catchUp.perNode = flowcontrol.NewBackOff(catchUpPause, maxNodePause)
	return s
}

// Run follows the API server until ctx ends. No fault of the API server ends it.
func (s *Source) Run(ctx context.Context) {
	var running sync.WaitGroup
	s.keepClustersApart(ctx, &running)
	for _, r := range s.all() {
		running.Go(func() { r.run(ctx) })
	}
	for _, r := range s.versioned() {
		running.Go(func() { r.verifyDelivery(ctx) })
	}
	running.Go(func() { s.serveCatchUps(ctx) })
	s.keepContact(ctx, &running)
	running.Wait()
}

// versioned returns the reflectors whose versions a view carries.
func (s *Source) versioned() []*reflector { return []*reflector{s.services, s.slices, s.nodes} }

func (s *Source) all() []*reflector { return append(s.versioned(), s.cidrs) }

// ContactAge returns how long ago the objects were last known to be current.
func (s *Source) ContactAge() time.Duration { return time.Since(*s.contact.Load()) }
