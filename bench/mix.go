package main

import (
	"fmt"
	"math"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// A Service's number of endpoints is log-normal. This spread gives a mean of about 5.8,
// which is that of the largest cluster reported in public.
const (
	medianEndpoints = 3
	endpointSpread  = 1.15
	mostEndpoints   = 200
)

// mix is Services of every usual kind, in about the shares that real clusters have.
func mix(services int) workload {
	return workload{name: fmt.Sprint("mix of ", services), build: func(b *builder) (all []objects.Object) {
		for i := range services {
			all = append(all, b.anyService(fmt.Sprint("service-", i))...)
		}
		return all
	}}
}

func (b *builder) anyService(name string) []objects.Object {
	percent := func(share int) bool { return b.random.IntN(100) < share }
	ports := []corev1.ServicePort{objects.Port(lab.TCP, objects.ServicePort, objects.PodPort)}
	if percent(40) {
		ports = append(ports, objects.Port(lab.TCP, 443, 8443), objects.Port(lab.TCP, 9090, 9090))
	}
	if percent(10) {
		ports[len(ports)-1] = objects.Port(lab.UDP, 53, 5353)
	}
	service := objects.NewService(name, ports...)
	if percent(50) {
		service.Families(lab.IPv4)
	}
	if percent(12) {
		if b.balance(service); percent(50) {
			service.Spec.LoadBalancerSourceRanges = b.sourceRanges()
		} else {
			service.Spec.HealthCheckNodePort = b.nodePort()
			service.ExternalLocal()
		}
	}
	if percent(5) {
		service.Affinity(corev1.DefaultClientIPServiceAffinitySeconds)
	}
	endpoints := math.Round(medianEndpoints * math.Exp(endpointSpread*b.random.NormFloat64()))
	all := b.back(service, min(max(int(endpoints), 1), mostEndpoints))
	if percent(30) {
		hintAtOwnZones(all)
	}
	return all
}

// balance makes a Service a LoadBalancer, with an IP in each of its families.
func (b *builder) balance(service *objects.Service) *objects.Service {
	for i := range service.Spec.Ports {
		service.Spec.Ports[i].NodePort = b.nodePort()
	}
	ingress := &service.LoadBalancer().Status.LoadBalancer.Ingress
	*ingress = (*ingress)[:len(service.Spec.IPFamilies)]
	return service
}

func (b *builder) sourceRanges() (ranges []string) {
	for i, length := range []int{16, 24, 24, 28, 32} {
		ranges = append(ranges, fmt.Sprintf("%d.%d.0.0/%d", 20+i, b.random.IntN(256), length))
	}
	return ranges
}

func hintAtOwnZones(all []objects.Object) []objects.Object {
	for _, slice := range slicesIn(all) {
		for i := range slice.Endpoints {
			endpoint := &slice.Endpoints[i]
			endpoint.Hints = &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: *endpoint.Zone}}}
		}
	}
	return all
}

// atTheLimits has a Service with as many endpoints as a replica serves, counted once for each frontend.
func atTheLimits(ports, endpoints int) workload {
	const name = "at-the-limits"
	return workload{name: fmt.Sprintf("a Service of %d ports and %d endpoints", ports, endpoints), explained: name, build: func(b *builder) []objects.Object {
		var all []corev1.ServicePort
		for i := range uint16(ports) {
			all = append(all, objects.Port(lab.TCP, 1000+i, 1000+i))
		}
		// Churn goes to the workload's slices, so those of this Service are kept out of it.
		b.still = b.back(objects.NewService(name, all...).Families(lab.IPv4), endpoints)
		return mix(100).build(b)
	}}
}
