//go:build integration

package conformance

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

type (
	endpoints = []objects.Endpoint
	pods      = []*lab.Pod
)

var ready, draining, unready = objects.Ready, objects.Draining, objects.Unready

// selection is a set of endpoints, and those that the node should use for
// cluster-wide and for local traffic.
type selection struct {
	name           string
	endpoints      endpoints
	cluster, local pods
}

// offer queues a Service with the endpoints, dealt over two slices.
func (s *stage) offer(all endpoints) *objects.Service {
	service := s.service().ExternalLocal()
	s.put(service.Backed(all[:len(all)/2]...)...)
	s.put(service.Slices("extra", all[len(all)/2:]...)...)
	return service
}

func (s *stage) wantSelection(service *objects.Service, c selection) {
	s.wantInside(c.name, service, harness.Reaches(c.cluster...))
	local := harness.Reaches(c.local...)
	if len(c.local) == 0 && len(c.cluster) > 0 {
		local = when(ipvs(), harness.Reaches(c.cluster...), harness.Dropped)
	}
	s.wantOutside(c.name+", local policy", service, objects.LoadBalancerIP, local)
}

func testSelection(t *testing.T) {
	s := newStage(t)
	a1, a2, b1, b2 := s.a1, s.a2, s.b1, s.b2
	gone := func(pod *lab.Pod) objects.Endpoint { return ready(pod).With(false, false, true) }
	for _, c := range []selection{
		{"all ready", endpoints{ready(a1), ready(a2), ready(b1), ready(b2)}, pods{a1, a2, b1, b2}, pods{a1, a2}},
		{"some unready", endpoints{ready(a1), unready(a2), ready(b1), unready(b2)}, pods{a1, b1}, pods{a1}},
		{"ready beats draining", endpoints{ready(a1), draining(a2), draining(b1)}, pods{a1}, pods{a1}},
		{"draining here, ready elsewhere", endpoints{draining(a1), gone(a2), ready(b1)}, pods{b1}, pods{a1}},
		{"all draining", endpoints{draining(a1), draining(b1), gone(b2)}, pods{a1, b1}, pods{a1}},
		{"draining only elsewhere", endpoints{unready(a1), draining(b1)}, pods{b1}, nil},
		{"none usable", endpoints{unready(a1), gone(a2), gone(b1)}, nil, nil},
		{"serving but neither ready nor terminating", endpoints{ready(a1).With(false, true, false)}, nil, nil},
		{"ready whatever else", endpoints{ready(a1).With(true, false, true), draining(a2), ready(b1)}, pods{a1, b1}, pods{a1}},
	} {
		s.wantSelection(s.offer(c.endpoints), c)
	}
	s.start(clusterCIDR)
	s.verify()
}

func testHints(t *testing.T) {
	const east, west, north = "east", "west", "north"
	s := newStage(t)
	a1, a2, b1, b2 := s.a1, s.a2, s.b1, s.b2
	here, there := s.node.Name, s.remote.Name
	zoned := func(pod *lab.Pod, zones ...string) objects.Endpoint { return ready(pod).ForZones(zones...) }
	s.put(objects.Node(s.node, east))

	for _, c := range []selection{
		{"zone hints", endpoints{zoned(a1, west), zoned(b1, east), zoned(b2, west, east)}, pods{b1, b2}, pods{a1}},
		{"one lacks a zone", endpoints{ready(a1), zoned(b1, east), zoned(b2, west)}, pods{a1, b1, b2}, pods{a1}},
		{"none for this zone", endpoints{zoned(a1, west), zoned(b1, north)}, pods{a1, b1}, pods{a1}},
		{"an unready one lacks a zone", endpoints{unready(a2), zoned(a1, west), zoned(b1, east)}, pods{b1}, pods{a1}},
		{"only an unready one for this zone", endpoints{unready(a2).ForZones(east), zoned(a1, west), zoned(b1, west)}, pods{a1, b1}, pods{a1}},
		{"hints on draining ones", endpoints{draining(a1).ForZones(west), draining(b1).ForZones(east)}, pods{a1, b1}, pods{a1}},
		{"node hints", endpoints{ready(a1).ForNodes(there), ready(b1).ForNodes(here), ready(b2).ForNodes(there, here)}, pods{b1, b2}, pods{a1}},
		{"node hints beat zone hints", endpoints{zoned(a1, west).ForNodes(here), zoned(b1, east).ForNodes(there)}, pods{a1}, pods{a1}},
		{"one lacks a node", endpoints{zoned(a1, west).ForNodes(here), zoned(b1, east)}, pods{b1}, pods{a1}},
		{"none for this node", endpoints{zoned(a1, west).ForNodes(there), zoned(b1, east).ForNodes(there)}, pods{b1}, pods{a1}},
		{"neither kind applies", endpoints{ready(a1).ForNodes(here), zoned(b1, east)}, pods{a1, b1}, pods{a1}},
	} {
		s.wantSelection(s.offer(c.endpoints), c)
	}
	unhinted := s.offer(endpoints{ready(a1), ready(b1)})
	unhinted.Annotations = map[string]string{corev1.AnnotationTopologyMode: "Auto"}
	unhinted.Spec.TrafficDistribution = new(corev1.ServiceTrafficDistributionPreferSameNode)
	s.wantInside("a wish for hints is not a hint", unhinted, harness.Reaches(a1, b1))

	moving := s.offer(endpoints{zoned(a1, north), zoned(b1, east), zoned(b2, west)})
	s.wantInside("the first zone", moving, harness.Reaches(b1))
	s.start(clusterCIDR)
	s.verify()

	for _, move := range []struct {
		zone string
		want pods
	}{{west, pods{b2}}, {"", pods{a1, b1, b2}}, {north, pods{a1}}} {
		s.Apply(objects.Node(s.node, move.zone))
		s.wantInside("the node moved to zone "+move.zone, moving, harness.Reaches(move.want...))
		s.verify()
	}
}

func testBalancing(t *testing.T) {
	s := newStage(t)
	// Copies of an endpoint give it no more weight.
	service := s.offer(endpoints{ready(s.a1), ready(s.a1), ready(s.a2), ready(s.b1), ready(s.b2), ready(s.a1)})
	s.wantInside("four endpoints", service, harness.Reaches(s.a1, s.a2, s.b1, s.b2))
	s.start(clusterCIDR)
	s.verify()

	// The margin is six standard deviations of a fair draw.
	const probes, share, margin = 1200, 300, 90
	for _, target := range s.targets(service, objects.ClusterIP) {
		reached := map[string]int{}
		for range probes {
			reached[s.caller.Probe(target, lab.AnswerTimeout).Server]++
		}
		for _, count := range reached {
			if count < share-margin || count > share+margin {
				t.Errorf("%s is uneven: %v", target, reached)
				break
			}
		}
	}
}
