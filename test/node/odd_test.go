//go:build integration

package node

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestOddServicesWorkAndOpenNoAllowList(t *testing.T) {
	s := newStageOn(t, options.Source)
	friend, err := s.client.AddAddress()
	s.must(err)
	friends := friend.Alone().Strings()
	var checks []harness.Check
	// offer applies a Service that admits only the friend, and has every option that names a kernel object.
	offer := func(name string, pod *lab.Pod, edit func(*objects.Service)) {
		service := objects.NewService(name).LoadBalancer(friends...).ExternalLocal().Affinity(60)
		edit(service)
		s.Apply(service.BackedBy(pod)...)
		for _, family := range lab.Families {
			if !slices.Contains(service.Spec.IPFamilies, corev1.IPFamily(family.String())) {
				continue
			}
			inside, outside := service.Targets(objects.ClusterIP, friend[family]), service.Targets(objects.LoadBalancerIP, friend[family])
			for _, i := range slices.Compact([]int{0, len(inside) - 1}) {
				checks = append(checks,
					harness.Check{Name: name, From: s.caller.Host, To: inside[i], Want: harness.Reaches(pod)},
					harness.Check{Name: name, From: s.client, To: outside[i].From(friend), Want: harness.Reaches(pod)},
					harness.Check{Name: name, From: s.client, To: outside[i], Want: harness.Dropped})
			}
		}
	}

	// These two differ only in the last character of the longest names.
	longest := strings.Repeat("n", 62)
	for _, pod := range []*lab.Pod{s.a, s.b} {
		offer(longest+pod.Name, pod, func(v *objects.Service) { v.Namespace, v.Spec.Ports[0].Name = longest+"s", longest+"p" })
	}
	// And these two only in where one name ends and the next begins.
	offer("b-c", s.a, func(v *objects.Service) { v.Namespace = "a" })
	offer("c", s.b, func(v *objects.Service) { v.Namespace = "a-b" })
	for name, edit := range oddities(friends) {
		offer(name, s.a, edit)
	}
	agent := s.start()
	s.ExpectAll(checks...)

	s.AwaitSync() // others still change
	if status := s.fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC); status.GetFaultCount() > 0 {
		t.Errorf("the node has faults: %v", status)
	}
	if mishaps := s.metrics.Value("switchyard_agent_drift_repairs_total") + s.metrics.Value(syncFailures); mishaps > 0 {
		t.Errorf("there were %v repairs and failures:\n%s", mishaps, agent.Log())
	}
}

// oddities are all accepted by an API server, and none changes who is admitted.
func oddities(friends []string) map[string]func(*objects.Service) {
	ranges := func(more ...string) func(*objects.Service) {
		return func(v *objects.Service) { v.LoadBalancer(slices.Concat(more, friends)...) }
	}
	var scattered []string
	for i := range 200 {
		scattered = append(scattered, fmt.Sprintf("100.64.%d.1/32", i), fmt.Sprintf("2001:db8:%x::1/128", 0x100+i))
	}
	return map[string]func(*objects.Service){
		"padded-and-repeated": ranges(" "+friends[0]+"\t", friends[1]+" ", friends[0], friends[1]),
		"nested-and-adjacent": ranges("100.64.0.0/10", "100.64.0.0/24", "100.128.0.0/9", "100.64.0.7/32", "2001:db8::/33", "2001:db8:8000::/33"),
		"ends-of-the-space":   ranges("0.0.0.0/32", "0.0.0.0/8", "255.255.255.255/32", "::/128", "ffff::/16"),
		"half-of-the-space":   ranges("0.0.0.0/1", "::/1"),
		"odd-spellings":       ranges("100.064.000.001/24", "2001:0DB8:0:0:0:0:0:1/64", "::ffff:100.65.0.0/112"),
		"many-ranges":         ranges(scattered...),
		"balancer-ip-as-external-ip": func(v *objects.Service) {
			v.Spec.ExternalIPs = slices.Concat(v.IP(objects.LoadBalancerIP).Strings(), v.IP(objects.ClusterIP).Strings())
		},
		"repeated-addresses": func(v *objects.Service) {
			v.Spec.ExternalIPs = slices.Repeat(v.IP(objects.ExternalIP).Strings(), 2)
			v.Status.LoadBalancer.Ingress = append(slices.Repeat(v.Status.LoadBalancer.Ingress, 2), corev1.LoadBalancerIngress{Hostname: "example.com"})
		},
		"ipv4-with-ipv6-addresses": func(v *objects.Service) { v.Families(lab.IPv4).External() },
		"ipv6-with-ipv4-addresses": func(v *objects.Service) { v.Families(lab.IPv6).External() },
		"ipv6-first":               func(v *objects.Service) { v.Families(lab.IPv6, lab.IPv4) },
		"shortest-affinity":        func(v *objects.Service) { v.Affinity(1) },
		"longest-affinity":         func(v *objects.Service) { v.Affinity(86400) },
		"no-node-ports": func(v *objects.Service) {
			v.Spec.AllocateLoadBalancerNodePorts, v.Spec.Ports[0].NodePort = new(false), 0
		},
		"first-and-last-port": func(v *objects.Service) {
			v.Spec.Ports = []corev1.ServicePort{objects.Port(lab.TCP, 1, objects.PodPort), objects.Port(lab.UDP, 65535, objects.PodPort)}
			v.LoadBalancer(friends...)
		},
		"many-ports": func(v *objects.Service) {
			for port := range uint16(99) {
				v.Spec.Ports = append(v.Spec.Ports, objects.Port(lab.UDP, 1000+port, objects.PodPort))
			}
			v.LoadBalancer(friends...)
		},
	}
}
