//go:build integration

package conformance

import (
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// otherPort is served by pods and by the upstream, beside their usual ports.
const otherPort = 9090

var (
	tcpPort     = objects.Port(lab.TCP, objects.ServicePort, objects.PodPort)
	udpPort     = objects.Port(lab.UDP, objects.ServicePort, objects.PodPort)
	clusterCIDR = "--cluster-cidr=" + lab.PodRange.String()
)

// stage is the network that a group plays on. Only node has a proxy.
//
//	client ---- node ---- upstream
//	           /    \
//	caller, a1, a2   remote -- b1, b2
type stage struct {
	*harness.Cluster
	t *testing.T

	node, remote           *lab.Node
	caller, a1, a2, b1, b2 *lab.Pod
	client, upstream       *lab.Host
	proxy                  *lab.Process

	services int
	objects  []objects.Object // to be applied by the next sync
	checks   []harness.Check  // to be made by the next verify
}

// newStage also lets the test run beside others.
func newStage(t *testing.T) *stage { return newStageWith(t, (*harness.Cluster).AddNode) }

func newStageWith(t *testing.T, addNode func(*harness.Cluster, string) *lab.Node) *stage {
	t.Parallel()
	s := &stage{Cluster: harness.Shared(t, *options), t: t}
	s.node, s.remote = addNode(s.Cluster, "node-a"), s.AddNode("node-b")
	s.caller, s.a1, s.a2 = s.AddPod(s.node, "caller"), s.AddPod(s.node, "a1", otherPort), s.AddPod(s.node, "a2", otherPort)
	s.b1, s.b2 = s.AddPod(s.remote, "b1", otherPort), s.AddPod(s.remote, "b2", otherPort)
	s.client, s.upstream = s.AddClient("client", s.node), s.AddUpstream("upstream", s.node, otherPort)
	s.returnThroughNode(s.client.IP.Alone())
	return s
}

// returnThroughNode routes the remote pods' replies to some clients through the
// node, so that even a connection that should have been masqueraded, and was
// not, shows where it went.
func (s *stage) returnThroughNode(clients lab.Prefixes) {
	s.must(s.remote.Route(clients, s.node.Host))
}

func (s *stage) must(err error) {
	s.t.Helper()
	harness.Must(s.t, err)
}

// start runs the proxy, and syncs.
func (s *stage) start(flags ...string) {
	s.t.Helper()
	s.flush()
	s.proxy = s.StartProxy(s.node, flags...)
	s.AwaitSync()
}

// service returns a new Service with every kind of frontend.
func (s *stage) service(ports ...corev1.ServicePort) *objects.Service {
	s.services++
	return objects.NewService(fmt.Sprint("service-", s.services), ports...).External().LoadBalancer()
}

// put queues objects, which may still be changed until the next sync.
func (s *stage) put(all ...objects.Object) { s.objects = append(s.objects, all...) }

func (s *stage) flush() {
	s.t.Helper()
	s.Apply(s.objects...)
	s.objects = nil
}

// sync applies the queued objects, and waits until they are in the kernel.
func (s *stage) sync() {
	s.t.Helper()
	s.flush()
	s.AwaitSync()
}

// targets returns every port of a frontend, in both families.
func (s *stage) targets(service *objects.Service, frontend objects.Frontend) []lab.Target {
	return slices.Concat(service.Targets(frontend, s.node.IP[lab.IPv4]), service.Targets(frontend, s.node.IP[lab.IPv6]))
}

// want queues a check of each target.
func (s *stage) want(name string, from *lab.Host, want harness.Want, targets ...lab.Target) {
	for _, target := range targets {
		s.checks = append(s.checks, harness.Check{Name: name, From: from, To: target, Want: want})
	}
}

// wantInside queues checks of the ClusterIP from a pod.
func (s *stage) wantInside(name string, service *objects.Service, want harness.Want) {
	s.want(name, s.caller.Host, want, s.targets(service, objects.ClusterIP)...)
}

// wantOutside queues checks of a frontend from the client.
func (s *stage) wantOutside(name string, service *objects.Service, frontend objects.Frontend, want harness.Want) {
	s.want(name, s.client, want, s.targets(service, frontend)...)
}

// verify makes the queued checks, all at once.
func (s *stage) verify() {
	s.t.Helper()
	if len(s.checks) == 0 {
		s.t.Fatal("nothing to check")
	}
	start := time.Now()
	s.ExpectAll(s.checks...)
	s.t.Logf("%d checks passed in %.1fs", len(s.checks), time.Since(start).Seconds())
	s.checks = nil
}

// untouched is the result of a packet that the proxy left to normal routing.
func (s *stage) untouched() harness.Want { return harness.ReachesHost(s.upstream).Kept() }

// spareAddress gives the host one more address of each family.
func (s *stage) spareAddress(host *lab.Host) lab.Addrs {
	s.t.Helper()
	address, err := host.AddAddress()
	s.must(err)
	return address
}

// run runs a program on a host.
func (s *stage) run(host *lab.Host, program string, args ...string) {
	s.t.Helper()
	_, err := host.Run(program, args...)
	s.must(err)
}

// dialledFrom returns the targets with a chosen source.
func dialledFrom(source lab.Addrs, targets []lab.Target) (all []lab.Target) {
	for _, target := range targets {
		all = append(all, target.From(source))
	}
	return all
}

// tcpAt returns a TCP port at both addresses.
func tcpAt(addresses lab.Addrs, port uint16) []lab.Target {
	return []lab.Target{lab.TCP.To(addresses[lab.IPv4], port), lab.TCP.To(addresses[lab.IPv6], port)}
}
