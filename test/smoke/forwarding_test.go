//go:build integration

package smoke

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestEveryoneFollowsAServiceThroughItsLife(t *testing.T) {
	s := newStage(t, harness.APIServer)
	late := s.AddPod(s.nodeB, "late")
	client, upstream := s.AddHost("client"), s.AddUpstream("upstream", s.nodeA)
	s.startBoth()

	service := objects.NewService("web",
		objects.Port(lab.TCP, objects.ServicePort, objects.PodPort), objects.Port(lab.UDP, objects.ServicePort, objects.PodPort)).NodePort()
	checks := func(step string, frontend objects.Frontend, want harness.Want, sources ...*lab.Host) (all []harness.Check) {
		var targets []lab.Target
		for _, node := range s.nodes() {
			targets = append(targets, service.Targets(frontend, node.IP[lab.IPv4])...)
		}
		for _, from := range sources {
			for i, target := range targets {
				if slices.Index(targets, target) == i {
					all = append(all, harness.Check{Name: step, From: from, To: target, Want: want})
				}
			}
		}
		return all
	}
	inside := []*lab.Host{s.a.Host, s.b.Host, s.nodeA.Host, s.nodeB.Host}
	for _, step := range []struct {
		name string
		pods []*lab.Pod
	}{{"added", []*lab.Pod{s.a, s.b}}, {"changed", []*lab.Pod{s.b, late}}, {"emptied", nil}, {"refilled", []*lab.Pod{s.a}}} {
		s.Apply(service.BackedBy(step.pods...)...)
		want := harness.Reaches(step.pods...)
		s.ExpectAll(slices.Concat(
			checks(step.name, objects.ClusterIP, want, inside...),
			checks(step.name, objects.NodePort, want, append(inside, client)...))...)
	}

	s.Delete(service.Backed()...)
	s.ExpectAll(slices.Concat(
		checks("deleted", objects.ClusterIP, harness.ReachesHost(upstream), s.nodeA.Host),
		checks("deleted", objects.ClusterIP, harness.Dropped, s.b.Host, s.nodeB.Host),
		checks("deleted", objects.NodePort, harness.Refused, client))...)
}

// A large Service is picked from in two steps, which must not skew the odds.
func TestEndpointsGetEvenShares(t *testing.T) {
	s := newStage(t, harness.Manifests)
	groups := []*harness.FakePods{s.AddFakePods("x", s.nodes()...), s.AddFakePods("y", s.nodes()...), s.AddFakePods("z", s.nodes()...)}
	services := map[[3]int]*objects.Service{{1, 1, 1}: nil, {100, 50, 250}: nil}
	for sizes := range services {
		var endpoints []objects.Endpoint
		for i, fakes := range groups {
			endpoints = append(endpoints, fakes.Endpoints(0, sizes[i])...)
		}
		services[sizes] = objects.NewService(fmt.Sprint("of-", len(endpoints)))
		s.Apply(services[sizes].Backed(endpoints...)...)
	}
	s.startBoth()

	const probes = 1500
	for sizes, service := range services {
		for _, from := range []*lab.Pod{s.a, s.b} {
			reached := map[string]float64{}
			for range probes {
				result := from.Probe(service.Target(lab.IPv4), lab.AnswerTimeout)
				s.must(result.Err)
				reached[result.Server]++
			}
			for i, fakes := range groups {
				share := float64(sizes[i]) / float64(sizes[0]+sizes[1]+sizes[2])
				if sixDeviations := 6 * math.Sqrt(probes*share*(1-share)); math.Abs(reached[fakes.Name]-probes*share) > sixDeviations {
					t.Errorf("on %s, connections went %v to endpoints that lie %v", from.Node, reached, sizes)
				}
			}
		}
	}
}

func TestANewServiceWorksAmongAThousand(t *testing.T) {
	s := newStage(t, harness.Manifests)
	fakes := s.AddFakePods("fake-pods", s.nodes()...)
	var loaded []objects.Object
	var samples []harness.Check
	for i := range 1000 {
		service := objects.NewService(fmt.Sprint("loaded-", i)).Families(lab.IPv4)
		loaded = append(loaded, service.Backed(fakes.Endpoints(10*i, 10)...)...)
		for _, node := range s.nodes() {
			if i%37 == 0 {
				samples = append(samples, harness.Check{From: node.Host, To: service.Target(lab.IPv4), Want: harness.ReachesHost(fakes.Host)})
			}
		}
	}
	s.Apply(loaded...)
	s.startBoth()
	harness.ReplicaMetrics(t, s.replica).AwaitAtLeast(1000, "switchyard_services")

	service := objects.NewService("new")
	s.Apply(service.BackedBy(s.a, s.b)...)
	for _, from := range []*lab.Pod{s.a, s.b} {
		s.Expect(from.Host, service.Target(lab.IPv4), harness.Reaches(s.a, s.b))
	}
	s.ExpectAll(samples...)
}
