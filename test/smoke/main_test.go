//go:build integration

package smoke

import (
	"fmt"
	"os"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == embedAgent {
		os.Exit(runEmbeddedAgent(os.Args[2], os.Args[3], os.Args[4]))
	}
	netns.Main(m)
}

var clusterCIDR = "--cluster-cidr=" + lab.PodRange.String()

// stage is two nodes, one for each variant of iptables, and a pod on each.
type stage struct {
	*harness.Cluster
	t            *testing.T
	nodeA, nodeB *lab.Node
	a, b         *lab.Pod
	replica      *proxy.ControlPlane
	fleet        *harness.Inspector
}

func newStage(t *testing.T, source harness.Source) *stage {
	s := &stage{Cluster: harness.Shared(t, harness.Options{Source: source}), t: t}
	s.nodeA, s.nodeB = s.AddNode("node-a"), s.AddNode("node-b")
	s.a, s.b = s.AddPod(s.nodeA, "a"), s.AddPod(s.nodeB, "b")
	s.replica = s.ControlPlanes[0]
	s.fleet = harness.Inspect(t, s.replica.Address)
	return s
}

func (s *stage) nodes() []*lab.Node { return []*lab.Node{s.nodeA, s.nodeB} }

// startBoth returns once both nodes have what has been applied.
func (s *stage) startBoth() {
	s.t.Helper()
	s.StartProxyAs(harness.Switchyard, proxy.IPTablesNFT, s.nodeA, clusterCIDR)
	s.StartProxyAs(harness.Switchyard, proxy.IPTablesLegacy, s.nodeB, clusterCIDR)
	s.AwaitSync()
}

// start is startBoth for node-a alone.
func (s *stage) start(flags ...string) *lab.Process {
	s.t.Helper()
	agent := s.StartProxy(s.nodeA, append(flags, clusterCIDR)...)
	s.AwaitSync()
	return agent
}

// follow runs node-a's agent against a replica of the test's own. It does not wait.
func (s *stage) follow(replica *proxy.ControlPlane) *lab.Process {
	s.t.Helper()
	agent, err := proxy.StartAgent(s.nodeA, s.Mode, []*proxy.ControlPlane{replica}, clusterCIDR)
	s.must(err)
	return agent
}

// expect waits until node-a's pod gets what is wanted of a Service.
func (s *stage) expect(service *objects.Service, want harness.Want) {
	s.t.Helper()
	s.Expect(s.a.Host, service.Target(lab.IPv4), want)
}

// expectNow is expect with no second chance.
func (s *stage) expectNow(service *objects.Service, want harness.Want) {
	s.t.Helper()
	s.must(harness.Check{From: s.a.Host, To: service.Target(lab.IPv4), Want: want}.Try())
}

// answers returns an error unless a URL, fetched from node-a, has the status.
func (s *stage) answers(url string, status int) error {
	response, err := s.nodeA.Request(s.t.Context(), "GET", url)
	if err == nil && response.Status != status {
		err = fmt.Errorf("%s gives %d, want %d: %s", url, response.Status, status, response.Body)
	}
	return err
}

// awaitProbe waits until one of node-a's health pages has the status.
func (s *stage) awaitProbe(path string, status int) {
	s.t.Helper()
	harness.Eventually(s.t, func() error { return s.answers("http://"+s.nodeA.Addr(proxy.HealthPort).String()+path, status) })
}

func (s *stage) must(err error) {
	s.t.Helper()
	harness.Must(s.t, err)
}
