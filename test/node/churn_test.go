//go:build integration

package node

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestNoConnectionFailsWhileEndpointsChange(t *testing.T) {
	s, random := newStage(t), rand.New(rand.NewPCG(*seed, 0))
	candidates := append(s.AddFakePods("fake-pods", s.node).Endpoints(0, 38), objects.Ready(s.a), objects.Ready(s.b))
	service, current := objects.NewService("web").NodePort(), candidates[:2]
	s.Apply(service.Backed(current...)...)
	s.start()
	load := s.startLoad(service)

	for changes := 0; changes < size.changes; {
		// Mostly one endpoint comes or goes; now and then all are drawn afresh.
		next, other := slices.Clone(current), candidates[random.IntN(len(candidates))]
		switch at := slices.IndexFunc(next, func(e objects.Endpoint) bool { return e.IP == other.IP }); {
		case random.IntN(4) == 0:
			next = nil
			for _, i := range random.Perm(len(candidates))[:1+random.IntN(1+random.IntN(len(candidates)))] {
				next = append(next, candidates[i])
			}
		case at < 0:
			next = append(next, other)
		case len(next) > 1:
			next = slices.Delete(next, at, at+1)
		}
		if maps.Equal(addresses(next), addresses(current)) {
			continue
		}
		current, changes = next, changes+1
		s.Apply(service.Backed(current...)...)
		// Each change gets a write of its own.
		if waited, err := s.fleet.Wait(t.Context(), &pb.WaitRequest{Service: service.Namespace + "/" + service.Name}); !waited.GetDone() {
			t.Fatalf("change %d did not reach the kernel: %v, %v", changes, waited, err)
		}
	}
	s.AwaitSync()
	load.finish()
	// TCP would hide a lost first packet by sending it again.
	for _, host := range []*lab.Host{s.caller.Host, s.client} {
		if resent := s.resentSYNs(host); resent != "0" {
			t.Errorf("%s had to send %s first packets again", host, resent)
		}
	}
}

func addresses(endpoints []objects.Endpoint) map[lab.Addrs]bool {
	set := map[lab.Addrs]bool{}
	for _, endpoint := range endpoints {
		set[endpoint.IP] = true
	}
	return set
}

func (s *stage) resentSYNs(host *lab.Host) string {
	s.t.Helper()
	table, err := host.Run("grep", "^TcpExt:", "/proc/net/netstat")
	s.must(err)
	names, values, _ := strings.Cut(table, "\n")
	return strings.Fields(values)[slices.Index(strings.Fields(names), "TCPSynRetrans")]
}

func TestAfterRandomEditsTheKernelIsAsOnAFreshNode(t *testing.T) {
	s, random := newStage(t), rand.New(rand.NewPCG(*seed, 1))
	remote := s.AddNode("remote")
	pods := []*lab.Pod{s.a, s.b, s.AddPod(remote, "c"), s.AddPod(remote, "d")}
	var models []*model
	for i := range 12 {
		models = append(models, newModel(i))
	}
	blank := s.readKernel()
	agent := s.start("--repair-drift=false")
	s.must(s.node.IPTables().SlowRestore(50 * time.Millisecond))

	// The agent is also halted at random, which is slow in every mode. The pace
	// keeps the replica from merging the edits before the agent has to.
	pace := time.NewTicker(15 * time.Millisecond)
	defer pace.Stop()
	for edits := 0; edits < size.edits; <-pace.C {
		var batch []objects.Object
		for range 1 + random.IntN(4) {
			m := models[random.IntN(len(models))]
			if m.edit(random, pods); m.absent {
				s.Delete(m.service())
				batch = slices.DeleteFunc(batch, func(o objects.Object) bool { return o.GetName() == m.full.Name })
			}
			batch, edits = append(batch, m.objects()...), edits+1
		}
		s.Apply(batch...)
		switch draw := random.IntN(24); {
		case draw < 2:
			s.must(syscall.Kill(agent.PID(), syscall.SIGSTOP))
		case draw < 8:
			s.must(agent.Thaw())
		case draw < 9: // so that even a slow machine goes through many states
			s.must(agent.Thaw())
			s.AwaitSync()
		}
	}
	s.must(agent.Thaw())
	s.AwaitSync()
	s.fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
	t.Logf("%d edits came to %v revisions and %v syncs", size.edits, harness.ReplicaMetrics(t, s.ControlPlanes[0]).Value("switchyard_revisions_total"),
		s.metrics.Value("kubeproxy_sync_proxy_rules_duration_seconds", "ip_family=IPv4"))
	if failures := s.metrics.Value(syncFailures); failures > 0 {
		t.Errorf("%v syncs failed", failures)
	}
	churned := s.readKernel()
	var checks []harness.Check
	for _, m := range models {
		checks = append(checks, m.checks(s)...)
	}
	s.ExpectAll(checks...)

	s.must(agent.Stop())
	s.must(s.node.IPTables().Heal())
	s.cleanUp()
	s.must(os.RemoveAll(proxy.StateDir(s.node)))
	s.awaitKernel("once cleaned", blank)
	s.launch(s.Mode, s.node)
	s.awaitKernel("once started afresh", churned)
}

// model is a Service as a few plain facts, from which both its objects and the
// fate of packets follow.
type model struct {
	full *objects.Service // with every option that takes an address or a port

	absent, udp, external, balanced, guarded, internalLocal, externalLocal, affinity bool

	ready, draining []*lab.Pod
}

func newModel(n int) *model {
	return &model{absent: true, full: objects.NewService(fmt.Sprint("service-", n), tcpPort, udpPort).External().LoadBalancer().ExternalLocal()}
}

func (m *model) edit(random *rand.Rand, pods []*lab.Pod) {
	facts := []*bool{&m.udp, &m.external, &m.balanced, &m.guarded, &m.internalLocal, &m.externalLocal, &m.affinity}
	switch draw := random.IntN(2*len(facts) + 1); {
	case m.absent || draw == 2*len(facts):
		m.absent = !m.absent
	case draw < len(facts):
		*facts[draw] = !*facts[draw]
	default:
		m.ready, m.draining = nil, nil
		for _, pod := range pods {
			switch random.IntN(5) {
			case 0, 1:
				m.ready = append(m.ready, pod)
			case 2:
				m.draining = append(m.draining, pod)
			}
		}
	}
}

func (m *model) service() *objects.Service {
	service := *m.full
	service.Service = m.full.DeepCopy()
	spec := &service.Spec
	if !m.udp {
		spec.Ports = spec.Ports[:1]
	}
	if !m.external {
		spec.ExternalIPs = nil
	}
	if !m.externalLocal {
		spec.ExternalTrafficPolicy, spec.HealthCheckNodePort = corev1.ServiceExternalTrafficPolicyCluster, 0
	}
	if !m.balanced {
		spec.Type, spec.HealthCheckNodePort, service.Status = corev1.ServiceTypeNodePort, 0, corev1.ServiceStatus{}
	} else if m.guarded {
		spec.LoadBalancerSourceRanges = lab.PodRange.Strings()
	}
	if m.internalLocal {
		service.InternalLocal()
	}
	if m.affinity {
		service.Affinity(3600)
	}
	return &service
}

// objects has the slices even of an absent Service.
func (m *model) objects() []objects.Object {
	var endpoints []objects.Endpoint
	for _, pod := range m.ready {
		endpoints = append(endpoints, objects.Ready(pod))
	}
	for _, pod := range m.draining {
		endpoints = append(endpoints, objects.Draining(pod))
	}
	if m.absent {
		return m.service().Slices("main", endpoints...)
	}
	return m.service().Backed(endpoints...)
}

// choose returns the pods that serve, of all or of one node's.
func (m *model) choose(node *lab.Node, local bool) (pods []*lab.Pod) {
	for _, candidates := range [][]*lab.Pod{m.ready, m.draining} {
		if len(pods) == 0 {
			pods = slices.DeleteFunc(slices.Clone(candidates), func(pod *lab.Pod) bool { return local && pod.Node != node })
		}
	}
	return pods
}

// checks leaves out what the modes do differently: dropping or refusing where
// there is no endpoint, and the ClusterIPs of no Service.
func (m *model) checks(s *stage) (checks []harness.Check) {
	service := m.service()
	expect := func(from *lab.Host, frontend objects.Frontend, want harness.Want) {
		checks = append(checks, s.checks(from, service, frontend, want)...)
	}
	served := func(from *lab.Host, frontend objects.Frontend, local bool) {
		switch pods := m.choose(s.node, local); {
		case len(m.ready)+len(m.draining) == 0:
			expect(from, frontend, harness.Refused)
		case len(pods) > 0 && m.affinity:
			expect(from, frontend, harness.ReachesAny(pods...))
		case len(pods) > 0:
			expect(from, frontend, harness.Reaches(pods...))
		}
	}
	if m.absent {
		expect(s.client, objects.NodePort, harness.Refused)
	} else {
		served(s.caller.Host, objects.ClusterIP, m.internalLocal)
		served(s.client, objects.NodePort, m.externalLocal)
	}
	for frontend, exists := range map[objects.Frontend]bool{objects.ExternalIP: m.external, objects.LoadBalancerIP: m.balanced} {
		switch {
		case m.absent || !exists:
			expect(s.client, frontend, harness.ReachesHost(s.upstream))
		case frontend == objects.ExternalIP || !m.guarded:
			served(s.client, frontend, m.externalLocal)
		case len(m.ready)+len(m.draining) > 0:
			expect(s.client, frontend, harness.Dropped)
		}
	}
	return checks
}
