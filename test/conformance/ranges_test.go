//go:build integration

package conformance

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func testSourceRanges(t *testing.T) {
	s := newStage(t)
	friend := s.spareAddress(s.client)
	friends := friend.Alone().Strings()
	admitted := harness.Reaches(s.a1)
	guarded := func(ranges ...string) (*objects.Service, []lab.Target) {
		service := s.service().LoadBalancer(ranges...)
		s.put(service.BackedBy(s.a1)...)
		return service, s.targets(service, objects.LoadBalancerIP)
	}
	wantOnlyFriend := func(name string, targets []lab.Target) {
		s.want(name, s.client, admitted, dialledFrom(friend, targets)...)
		s.want(name, s.client, harness.Dropped, targets...)
	}

	changing, changingTargets := guarded(friends...)
	wantOnlyFriend("one address", changingTargets)
	s.want("pods are not exempt", s.caller.Host, harness.Dropped, changingTargets...)
	s.want("the node is not exempt", s.node.Host, harness.Dropped, changingTargets...)
	for _, frontend := range []objects.Frontend{objects.ClusterIP, objects.NodePort, objects.ExternalIP} {
		s.wantOutside("other frontends stay open", changing, frontend, admitted)
	}

	local, targets := guarded(friends...)
	local.ExternalLocal()
	wantOnlyFriend("under the local policy", targets)
	_, targets = guarded(" "+friends[0]+" ", friends[1]+" ", friends[0], "192.0.2.0/24", "192.0.2.0/25")
	wantOnlyFriend("padded, repeated and overlapping ranges", targets)

	_, targets = guarded(s.caller.IP[lab.IPv4].String()+"/24", s.caller.IP[lab.IPv6].String()+"/64")
	s.want("host bits are masked off", s.a2.Host, admitted, targets...)
	s.want("host bits are masked off", s.client, harness.Dropped, targets...)

	halfOpen, targets := guarded(friends[lab.IPv4])
	wantOnlyFriend("the family with a range", targets[:1])
	s.want("the family without one is open", s.client, admitted, targets[1])

	_, targets = guarded(append([]string{"0.0.0.0/0", "::/0"}, friends...)...)
	s.want("a range of everything", s.client, admitted, targets...)

	annotated, targets := guarded()
	annotated.Annotations = map[string]string{corev1.AnnotationLoadBalancerSourceRangesKey: friends[0]}
	s.want("the annotation is not read", s.client, admitted, targets...)

	proxied, targets := guarded(friends...)
	for i := range proxied.Status.LoadBalancer.Ingress {
		proxied.Status.LoadBalancer.Ingress[i].IPMode = new(corev1.LoadBalancerIPModeProxy)
	}
	s.want("ipMode Proxy leaves ranges to the load balancer", s.client, s.untouched(), targets...)

	// A node that holds the load balancer's address dials it from that address.
	for name, ranges := range map[string][]string{"in": s.node.IP.Alone().Strings(), "outside": friends} {
		service, targets := guarded(ranges...)
		held := service.IP(objects.LoadBalancerIP)
		s.must(s.node.Hold(held.Alone()))
		s.want("a node "+name+" the ranges", s.node.Host, when(name == "in", admitted, harness.Dropped), dialledFrom(held, targets)...)
	}

	empty := s.service().LoadBalancer(friends...)
	s.put(empty.Backed()...)
	targets = s.targets(empty, objects.LoadBalancerIP)
	s.want("no endpoints", s.client, harness.Refused, dialledFrom(friend, targets)...)
	s.want("no endpoints", s.client, when(iptables(), harness.Refused, harness.Dropped), targets...)

	if !hasAPIServer() { // which would not accept these
		_, targets = guarded(slices.Concat([]string{"nonsense", ""}, friends)...)
		wantOnlyFriend("an invalid entry is skipped", targets)
		_, targets = guarded("nonsense")
		s.want("no valid entry", s.client, onPurpose(harness.Dropped, admitted), targets...)
	}
	events := s.watchEvents()
	s.start(clusterCIDR)
	s.verify()
	onPurpose(events.want, events.wantNo)(warningOn(halfOpen.Name))

	s.put(changing.LoadBalancer(s.client.IP.Alone().Strings()...))
	s.sync()
	s.want("newly admitted", s.client, admitted, changingTargets...)
	s.want("no longer admitted", s.client, harness.Dropped, dialledFrom(friend, changingTargets)...)
	s.verify()

	s.put(changing.LoadBalancer())
	s.sync()
	s.want("ranges removed", s.client, admitted, dialledFrom(friend, changingTargets)...)
	s.verify()
}
