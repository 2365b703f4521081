//go:build integration

package smoke

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/switchyard-proxy/switchyard/controlplane"
	"github.com/switchyard-proxy/switchyard/dataplane"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// embedAgent, as the first argument, makes the test binary a program that embeds
// the agent. It needs a process of its own, to be wholly inside its node.
const embedAgent = "embed-agent"

func runEmbeddedAgent(node, replica, stateDir string) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	config := dataplane.DefaultConfig()
	config.Node, config.ControlPlane, config.StateDir, config.Insecure = node, []string{replica}, stateDir, true
	config.Conntrack, config.Logger = dataplane.ConntrackConfig{}, zap.NewExample()
	if err := dataplane.Run(ctx, config); err != nil {
		fmt.Println(err)
		return 1
	}
	return 0
}

// embedReplica runs a replica in this process until the test ends.
func (s *stage) embedReplica(config controlplane.Config) *proxy.ControlPlane {
	s.t.Helper()
	host := s.AddHost("embedded")
	listen := func(port uint16) net.Listener {
		listener, err := host.Net.Listen("tcp", host.Addr(port).String())
		s.must(err)
		return listener
	}
	config.Listener, config.HTTPListener = listen(proxy.GRPCPort), listen(proxy.HTTPPort)
	config.Insecure, config.Logger = true, zaptest.NewLogger(s.t, zaptest.Level(zap.ErrorLevel))
	ended := make(chan error)
	go func() { ended <- controlplane.Run(s.t.Context(), config) }()
	s.t.Cleanup(func() { s.must(<-ended) })
	return &proxy.ControlPlane{
		Process: &lab.Process{Host: host}, Address: config.Listener.Addr().String(), URL: "http://" + config.HTTPListener.Addr().String(),
	}
}

// spy is a client's transport. It counts lasting watches, and can hold back one resource.
type spy struct {
	next    http.RoundTripper
	delayed string
	release chan struct{}

	mu      sync.Mutex
	watches map[string]int
}

func (s *stage) spiedClient(delayed string) (kubernetes.Interface, *spy) {
	s.t.Helper()
	transport := &spy{delayed: delayed, release: make(chan struct{}), watches: map[string]int{}}
	config := rest.CopyConfig(s.API.Config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		transport.next = next
		return transport
	})
	client, err := kubernetes.NewForConfig(config)
	s.must(err)
	return client, transport
}

func (s *spy) RoundTrip(request *http.Request) (*http.Response, error) {
	resource := path.Base(request.URL.Path)
	if resource == s.delayed {
		select {
		case <-s.release:
		case <-request.Context().Done():
		}
	}
	response, err := s.next.RoundTrip(request)
	// The watches that only check delivery last a few seconds.
	seconds, _ := strconv.Atoi(request.URL.Query().Get("timeoutSeconds"))
	if err == nil && response.StatusCode == http.StatusOK && request.URL.Query().Has("watch") && seconds > 60 {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.watches[resource]++
	}
	return response, err
}

// watched returns an error unless each resource has been watched so many times.
func (s *spy) watched(times int, resources ...string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, resource := range resources {
		if s.watches[resource] != times {
			return fmt.Errorf("want %d watches of %s, and there have been %v", times, resource, s.watches)
		}
	}
	return nil
}

// wantEmbeddedPlanesToWork takes a Service through its life on an embedded agent.
func (s *stage) wantEmbeddedPlanesToWork(replica *proxy.ControlPlane) {
	s.t.Helper()
	self, err := os.Executable()
	s.must(err)
	agent, err := s.nodeA.Start(s.nodeA.Command(self, embedAgent, s.nodeA.Name, replica.Address, proxy.StateDir(s.nodeA)))
	s.must(err)
	service := objects.NewService("web")
	for _, pod := range []*lab.Pod{s.a, s.b} {
		s.Apply(service.BackedBy(pod)...)
		s.expect(service, harness.Reaches(pod))
	}
	s.Delete(service.Slices("main")...)
	s.expect(service, harness.Refused)
	s.awaitProbe("/healthz", http.StatusOK)
	s.must(agent.Stop())
}

func TestAProgramCanEmbedBothPlanesWithItsOwnClient(t *testing.T) {
	s := newStage(t, harness.APIServer)
	config := controlplane.DefaultConfig()
	client, spy := s.spiedClient("")
	config.Client = client
	s.wantEmbeddedPlanesToWork(s.embedReplica(config))
	s.must(spy.watched(1, "services", "endpointslices", "nodes"))
}

func TestSharedInformersTakeThePlaceOfWatches(t *testing.T) {
	s := newStage(t, harness.APIServer)
	config, factory := controlplane.DefaultConfig(), informers.NewSharedInformerFactory(s.API.Client, 0)
	client, spy := s.spiedClient("")
	config.Client = client
	config.ServiceInformer = factory.Core().V1().Services().Informer()
	config.EndpointSliceInformer = factory.Discovery().V1().EndpointSlices().Informer()
	config.NodeInformer = factory.Core().V1().Nodes().Informer()
	factory.Start(t.Context().Done())
	t.Cleanup(factory.Shutdown)
	s.wantEmbeddedPlanesToWork(s.embedReplica(config))
	s.must(spy.watched(0, "services", "endpointslices", "nodes"))
}

// With Services listed and slices not, every Service would look empty.
func TestNothingIsServedBeforeTheFirstFullListing(t *testing.T) {
	s := newStage(t, harness.APIServer)
	service := objects.NewService("web")
	s.Apply(service.BackedBy(s.a)...)
	s.must(s.start().Stop())
	s.Apply(service.BackedBy(s.b)...)

	config := controlplane.DefaultConfig()
	client, spy := s.spiedClient("endpointslices")
	config.Client = client
	replica := s.embedReplica(config)
	harness.Eventually(t, func() error { return spy.watched(1, "services", "nodes") })
	s.follow(replica)
	s.wantNothingServed(replica)
	s.expectNow(service, harness.Reaches(s.a))

	close(spy.release)
	s.expect(service, harness.Reaches(s.b))
	s.must(s.answers(replica.URL+"/readyz", http.StatusOK))
}

// wantNothingServed waits for a replica to turn an agent away, and tries its other doors.
func (s *stage) wantNothingServed(replica *proxy.ControlPlane) {
	s.t.Helper()
	harness.ReplicaMetrics(s.t, replica).AwaitAtLeast(1, "switchyard_refused_streams_total", "reason=not_ready")
	s.must(s.answers(replica.URL+"/livez", http.StatusOK))
	s.must(s.answers(replica.URL+"/readyz", http.StatusServiceUnavailable))

	inspector := harness.Inspect(s.t, replica.Address)
	health, err := healthpb.NewHealthClient(inspector.Conn).Check(s.t.Context(), &healthpb.HealthCheckRequest{})
	if health.GetStatus() != healthpb.HealthCheckResponse_NOT_SERVING {
		s.t.Errorf("the health service says %v, %v", health, err)
	}
	snapshot, err := inspector.GetSnapshot(s.t.Context(), &pb.GetSnapshotRequest{Node: s.nodeA.Name})
	s.must(err)
	if message, err := snapshot.Recv(); status.Code(err) != codes.Unavailable {
		s.t.Errorf("GetSnapshot gives %v, %v", message, err)
	}
}
