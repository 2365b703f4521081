//go:build integration

package conformance

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

const proxyNameLabel = "service.kubernetes.io/service-proxy-name"

func testInputs(t *testing.T) {
	s := newStage(t)
	serviceInputs(s)
	sliceInputs(s)
	endpointInputs(s)
	familyInputs(s)
	loadBalancerInputs(s)
	s.start(clusterCIDR)
	s.verify()
}

func serviceInputs(s *stage) {
	withoutClusterIP := func(service *objects.Service, kind corev1.ServiceType, clusterIP string) {
		service.Spec = corev1.ServiceSpec{
			Type: kind, ClusterIP: clusterIP, ExternalIPs: service.Spec.ExternalIPs, Ports: []corev1.ServicePort{tcpPort},
		}
		service.Status = corev1.ServiceStatus{}
	}
	for name, edit := range map[string]func(*objects.Service){
		"headless": func(v *objects.Service) { withoutClusterIP(v, corev1.ServiceTypeClusterIP, corev1.ClusterIPNone) },
		"ExternalName": func(v *objects.Service) {
			withoutClusterIP(v, corev1.ServiceTypeExternalName, "")
			v.Spec.ExternalName = "example.com"
		},
		"another proxy's":         func(v *objects.Service) { v.Label(proxyNameLabel, "other") },
		"a nameless proxy's":      func(v *objects.Service) { v.Label(proxyNameLabel, "") },
		"with the headless label": func(v *objects.Service) { v.Label(corev1.IsHeadlessService, "") },
	} {
		service := s.service()
		s.put(service.BackedBy(s.a1)...)
		edit(service)
		s.wantOutside("an ignored Service: "+name, service, objects.ExternalIP, s.untouched())
	}
}

// sliceInputs gives each Service a plain slice with a1, and an edited one with b1.
func sliceInputs(s *stage) {
	type slice = discoveryv1.EndpointSlice
	ignored, used := harness.Reaches(s.a1), harness.Reaches(s.a1, s.b1)
	type sliceCase struct {
		name string
		edit func(*slice)
		want harness.Want
	}
	cases := []sliceCase{
		{"plain", func(*slice) {}, used},
		{"managed by anyone", func(e *slice) { e.Labels[discoveryv1.LabelManagedBy] = "someone" }, used},
		{"with another appProtocol", func(e *slice) { e.Ports[0].AppProtocol = new("example.com/odd") }, used},
		{"with the headless label", func(e *slice) { e.Labels[corev1.IsHeadlessService] = "" }, ignored},
		{"with a proxy's name", func(e *slice) { e.Labels[proxyNameLabel] = "other" }, ignored},
		{"naming no Service", func(e *slice) { e.Labels = nil }, ignored},
		{"naming the empty Service", func(e *slice) { e.Labels[discoveryv1.LabelServiceName] = "" }, ignored},
		{"in another namespace", func(e *slice) { e.Namespace = "elsewhere" }, ignored},
		{"of names", func(e *slice) {
			e.AddressType, e.Endpoints[0].Addresses = discoveryv1.AddressTypeFQDN, []string{"pod.example.com"}
		}, ignored},
		{"without ports", func(e *slice) { e.Ports = nil }, ignored},
		{"without a port number", func(e *slice) { e.Ports[0].Port = nil }, ignored},
		{"with port 0", func(e *slice) { e.Ports[0].Port = new(int32(0)) }, ignored},
		{"with another port name", func(e *slice) { e.Ports[0].Name = new("other") }, ignored},
		{"with another protocol", func(e *slice) { e.Ports[0].Protocol = new(corev1.ProtocolUDP) }, ignored},
		{"with a second address", func(e *slice) {
			for _, family := range lab.Families {
				if family.String() == string(e.AddressType) {
					e.Endpoints[0].Addresses = append(e.Endpoints[0].Addresses, s.b2.IP[family].String())
				}
			}
		}, used},
	}
	for _, c := range cases {
		service := s.service()
		s.put(service.BackedBy(s.a1)...)
		for _, family := range lab.Families {
			extra := service.Slice("extra", family, objects.Ready(s.b1))
			c.edit(extra)
			s.put(extra)
		}
		s.wantInside("a slice "+c.name, service, c.want)
	}

	unnamed := s.service()
	unnamed.Spec.Ports[0].Name = ""
	s.put(unnamed.BackedBy(s.a1)...)
	s.wantInside("a port without a name", unnamed, harness.Reaches(s.a1))

	// Each of the two pods listens only on its own slice's number.
	onlyOther, err := s.remote.AddPod("only-other-port", otherPort)
	s.must(err)
	renumbered := s.service()
	s.put(renumbered.BackedBy(s.caller)...)
	for _, family := range lab.Families {
		extra := renumbered.Slice("extra", family, objects.Ready(onlyOther))
		extra.Ports[0].Port = new(int32(otherPort))
		s.put(extra)
	}
	s.wantInside("two slices with two numbers", renumbered, harness.Reaches(s.caller, onlyOther))

	twoPorts := s.service(tcpPort, objects.Port(lab.TCP, 81, otherPort))
	s.put(twoPorts.BackedBy(s.b1)...)
	for _, frontend := range objects.Frontends {
		for _, ip := range s.node.IP {
			targets := twoPorts.Targets(frontend, ip)
			s.want("the first of two ports", s.client, harness.Reaches(s.b1).OnPort(objects.PodPort), targets[0])
			s.want("the second of two ports", s.client, harness.Reaches(s.b1).OnPort(otherPort), targets[1])
		}
	}
}

func endpointInputs(s *stage) {
	conditions := func(c discoveryv1.EndpointConditions) objects.Endpoint {
		return objects.Endpoint{IP: s.b1.IP, Conditions: c}
	}
	for name, c := range map[string]struct {
		endpoints []objects.Endpoint
		want      harness.Want
	}{
		"unset ready is true": {
			[]objects.Endpoint{objects.Ready(s.a1), conditions(discoveryv1.EndpointConditions{})}, harness.Reaches(s.a1, s.b1),
		},
		"unset serving is true": {
			[]objects.Endpoint{conditions(discoveryv1.EndpointConditions{Ready: new(false), Terminating: new(true)})}, harness.Reaches(s.b1),
		},
		"unset terminating is false": {
			[]objects.Endpoint{conditions(discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true)})}, harness.Refused,
		},
	} {
		service := s.service()
		s.put(service.Backed(c.endpoints...)...)
		s.wantInside(name, service, c.want)
	}

	local := s.service().InternalLocal()
	s.put(local.Backed(
		objects.Endpoint{IP: s.b1.IP, Node: s.node.Name},
		objects.Endpoint{IP: s.a1.IP},
		objects.Endpoint{IP: s.a2.IP, Node: s.remote.Name},
	)...)
	s.wantInside("only nodeName makes an endpoint local", local, harness.Reaches(s.b1))

	// A pod died here, and a live one elsewhere has its address.
	reused := s.service()
	s.put(reused.Backed(objects.Endpoint{IP: s.b1.IP, Node: s.node.Name}.With(false, false, true))...)
	s.put(reused.Slices("extra", objects.Ready(s.b1))...)
	s.wantInside("a live copy of a dead endpoint", reused, onPurpose(harness.Reaches(s.b1), harness.Refused))

	hostNetwork := s.service()
	s.must(s.remote.Serve(objects.PodPort))
	s.put(hostNetwork.Backed(objects.Endpoint{IP: s.remote.IP, Node: s.remote.Name})...)
	s.wantInside("an endpoint on a node's own address", hostNetwork, harness.ReachesHost(s.remote.Host).Kept())
}

func familyInputs(s *stage) {
	for _, families := range [][]lab.Family{{lab.IPv4}, {lab.IPv6}, {lab.IPv6, lab.IPv4}} {
		service := s.service()
		s.put(service.BackedBy(s.b1)...) // slices, external IPs and ingress of both families
		service.Families(families...)
		for _, family := range lab.Families {
			served := len(families) == 2 || family == families[0]
			name, ip := fmt.Sprint("families ", families), s.node.IP[family]
			s.want(name, s.client, when(served, harness.Reaches(s.b1), harness.Refused), service.Targets(objects.NodePort, ip)...)
			for _, frontend := range []objects.Frontend{objects.ExternalIP, objects.LoadBalancerIP} {
				s.want(name, s.client, when(served, harness.Reaches(s.b1), s.untouched()), service.Targets(frontend, ip)...)
			}
			if served {
				s.want(name, s.caller.Host, harness.Reaches(s.b1), service.Target(family))
			}
		}
	}

	halfBacked := s.service()
	s.put(halfBacked, halfBacked.Slice("main", lab.IPv6, objects.Ready(s.b1)))
	s.want("a family without endpoints", s.caller.Host, harness.Refused, halfBacked.Target(lab.IPv4))
	s.want("a family with endpoints", s.caller.Host, harness.Reaches(s.b1), halfBacked.Target(lab.IPv6))

	for name, format := range map[string]string{"leading zeros": "%03d.%03d.%03d.%03d", "IPv4 mapped into IPv6": "::ffff:%d.%d.%d.%d"} {
		service := s.service()
		ip := service.IP(objects.ExternalIP)
		octets := ip[lab.IPv4].As4()
		service.Spec.ExternalIPs = []string{fmt.Sprintf(format, octets[0], octets[1], octets[2], octets[3]), ip[lab.IPv6].StringExpanded()}
		if !hasAPIServer() {
			service.Spec.ExternalIPs = append([]string{"", "nonsense"}, service.Spec.ExternalIPs...)
		}
		s.put(service.BackedBy(s.b1)...)
		s.wantOutside("an external IP with "+name, service, objects.ExternalIP, harness.Reaches(s.b1))
	}
}

func loadBalancerInputs(s *stage) {
	type ingress = corev1.LoadBalancerIngress
	for name, c := range map[string]struct {
		edit func(*ingress)
		want harness.Want
	}{
		"ipMode VIP":        {func(i *ingress) { i.IPMode = new(corev1.LoadBalancerIPModeVIP) }, harness.Reaches(s.b1)},
		"ipMode Proxy":      {func(i *ingress) { i.IPMode = new(corev1.LoadBalancerIPModeProxy) }, s.untouched()},
		"an IP and a name":  {func(i *ingress) { i.Hostname = "lb.example.com" }, harness.Reaches(s.b1)},
		"a name without IP": {func(i *ingress) { *i = ingress{Hostname: "lb.example.com"} }, s.untouched()},
	} {
		service := s.service()
		for i := range service.Status.LoadBalancer.Ingress {
			c.edit(&service.Status.LoadBalancer.Ingress[i])
		}
		s.put(service.BackedBy(s.b1)...)
		s.want("ingress with "+name, s.caller.Host, c.want, s.targets(service, objects.LoadBalancerIP)...)
		s.wantOutside("ingress with "+name, service, objects.NodePort, harness.Reaches(s.b1))
	}

	portless := s.service()
	portless.Spec.AllocateLoadBalancerNodePorts, portless.Spec.Ports[0].NodePort = new(false), 0
	s.put(portless.BackedBy(s.b1)...)
	s.wantOutside("a load balancer without NodePorts", portless, objects.LoadBalancerIP, harness.Reaches(s.b1))

	plain := objects.NewService("cluster-ip-type").External().ExternalLocal()
	s.put(plain.BackedBy(s.a1, s.b1)...)
	s.wantOutside("the external policy of a ClusterIP Service", plain, objects.ExternalIP, harness.Reaches(s.a1).Kept())
}
