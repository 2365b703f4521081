//go:build integration

package node

import (
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"testing"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestMain(m *testing.M) { netns.Main(m) }

type sizes struct{ unrelatedFlows, replacements, edits, changes int }

var (
	options = harness.Flags()
	seed    = flag.Uint64("seed", 1, "the seed of random edits")
	size    = sizes{unrelatedFlows: 50_000, replacements: 5, edits: 600, changes: 150}
	// modes are those that the kernel is known to have.
	modes = []proxy.Mode{proxy.IPTablesNFT, proxy.IPTablesLegacy, proxy.NFTables}

	tcpPort = objects.Port(lab.TCP, objects.ServicePort, objects.PodPort)
	udpPort = objects.Port(lab.UDP, objects.ServicePort, objects.PodPort)
)

// stage is a node and its surroundings. What the node's rules let by is
// answered by the upstream.
//
//	client ---- node ---- upstream
//	              |
//	        caller, a, b
type stage struct {
	*harness.Cluster
	t *testing.T

	node             *lab.Node
	caller, a, b     *lab.Pod
	client, upstream *lab.Host
	fleet            *harness.Inspector
	metrics          harness.Metrics
}

// newStage uses manifests, which are quicker.
func newStage(t *testing.T) *stage { return newStageOn(t, harness.Manifests) }

func newStageOn(t *testing.T, source harness.Source) *stage {
	s := &stage{Cluster: harness.Shared(t, harness.Options{Mode: options.Mode, Source: source}), t: t}
	s.node = s.AddNode("node")
	s.caller, s.a, s.b = s.AddPod(s.node, "caller"), s.AddPod(s.node, "a"), s.AddPod(s.node, "b")
	s.client, s.upstream = s.AddClient("client", s.node), s.AddUpstream("upstream", s.node)
	s.fleet, s.metrics = harness.Inspect(t, s.ControlPlanes[0].Address), harness.AgentMetrics(t, s.node)
	return s
}

func (s *stage) must(err error) {
	s.t.Helper()
	harness.Must(s.t, err)
}

// start runs the node's agent, and waits until it has what has been applied.
func (s *stage) start(flags ...string) *lab.Process {
	s.t.Helper()
	agent := s.launch(s.Mode, s.node, flags...)
	s.AwaitSync()
	return agent
}

// launch runs an agent, and waits until it reports a sync. It changes no object.
func (s *stage) launch(mode proxy.Mode, node *lab.Node, flags ...string) *lab.Process {
	s.t.Helper()
	began := time.Now()
	agent := s.StartProxyAs(harness.Switchyard, mode, node, append(flags, "--cluster-cidr="+lab.PodRange.String())...)
	s.fleet.AwaitNode(node.Name, func(status *pb.NodeStatus) bool {
		return status.GetState() == pb.NodeState_NODE_STATE_IN_SYNC && status.GetLastSync().AsTime().After(began)
	})
	return agent
}

func (s *stage) run(program string, args ...string) string {
	s.t.Helper()
	output, err := s.node.Run(program, args...)
	s.must(err)
	return output
}

// checks covers every port of a frontend, in both families.
func (s *stage) checks(from *lab.Host, service *objects.Service, frontend objects.Frontend, want harness.Want) (checks []harness.Check) {
	for _, ip := range s.node.IP {
		for _, target := range service.Targets(frontend, ip) {
			checks = append(checks, harness.Check{Name: service.Name, From: from, To: target, Want: want})
		}
	}
	return checks
}

// expect waits until a pod gets what is wanted at a Service's ClusterIPs.
func (s *stage) expect(service *objects.Service, want harness.Want) {
	s.t.Helper()
	s.ExpectAll(s.checks(s.caller.Host, service, objects.ClusterIP, want)...)
}

// tcpAt returns a check of a TCP port at both addresses.
func tcpAt(from *lab.Host, to lab.Addrs, port uint16, want harness.Want) (checks []harness.Check) {
	for _, ip := range to {
		checks = append(checks, harness.Check{From: from, To: lab.TCP.To(ip, port), Want: want})
	}
	return checks
}

// httpStatus returns an error unless the client gets the status from a port of the node.
func (s *stage) httpStatus(port int32, want int) error {
	url := fmt.Sprintf("http://%s/healthz", netip.AddrPortFrom(s.node.IP[lab.IPv4], uint16(port)))
	response, err := s.client.Request(s.t.Context(), http.MethodGet, url)
	if err == nil && response.Status != want {
		err = fmt.Errorf("%s gives %d, want %d: %s", url, response.Status, want, response.Body)
	}
	return err
}

// loadInterval leaves an emulated processor, which IPVS may need, time for the agent.
func loadInterval() time.Duration {
	if options.Mode == proxy.IPVS {
		return 250 * time.Millisecond
	}
	return 8 * time.Millisecond
}

// load is traffic to several targets.
type load struct {
	s       *stage
	traffic map[lab.Target]*lab.Traffic
}

// startLoad opens connections without pause, from a pod and from outside.
func (s *stage) startLoad(service *objects.Service) load {
	l := load{s, map[lab.Target]*lab.Traffic{}}
	for _, check := range s.routesTo(service) {
		l.traffic[check.To] = check.From.StartTraffic(check.To, loadInterval())
	}
	return l
}

// startFlows is startLoad with one lasting socket for each target.
func (s *stage) startFlows(service *objects.Service) load {
	s.t.Helper()
	l := load{s, map[lab.Target]*lab.Traffic{}}
	for _, check := range s.routesTo(service) {
		var err error
		l.traffic[check.To], err = check.From.StartFlow(check.To, max(loadInterval(), 20*time.Millisecond))
		s.must(err)
	}
	return l
}

func (s *stage) routesTo(service *objects.Service) []harness.Check {
	return slices.Concat(s.checks(s.caller.Host, service, objects.ClusterIP, harness.Want{}), s.checks(s.client, service, objects.NodePort, harness.Want{}))
}

// await waits until each target has had some more probes, the last of them to its liking.
func (l load) await(probes int, good func(lab.Result) bool) {
	l.s.t.Helper()
	enough := map[lab.Target]int{}
	for target, traffic := range l.traffic {
		enough[target] = traffic.Tally().Sent + probes
	}
	harness.Eventually(l.s.t, func() error {
		var errs []error
		for target, traffic := range l.traffic {
			if tally := traffic.Tally(); tally.Sent < enough[target] || !good(tally.Last) {
				errs = append(errs, fmt.Errorf("%s: probe %d %s", target, tally.Sent, tally.Last))
			}
		}
		return errors.Join(errs...)
	})
}

// reaches waits until a probe sent after the call has reached the pod, for each target.
func (l load) reaches(pod *lab.Pod) {
	l.s.t.Helper()
	l.await(2, func(result lab.Result) bool { return result.Server == pod.Name })
}

// finish wants every connection to have reached an endpoint.
func (l load) finish() {
	l.s.t.Helper()
	l.await(5, func(lab.Result) bool { return true })
	sent := 0
	for target, traffic := range l.traffic {
		tally := traffic.Stop()
		if sent += tally.Sent; tally.Failed > 0 || tally.Reached[l.s.upstream.Name] > 0 {
			l.s.t.Errorf("%s: %s", target, tally)
		}
	}
	l.s.t.Logf("%d connections", sent)
}
