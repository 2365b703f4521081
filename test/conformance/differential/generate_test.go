//go:build integration

package differential

import (
	"fmt"
	"math/rand/v2"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// generator draws objects that look the same from both sides: whatever it says
// of one side's pod, node or zone, it says of the other's. It leaves out the
// cases in which Switchyard differs on purpose, and session affinity, under
// which one client cannot see a whole set.
type generator struct {
	*rand.Rand
	*world
}

func (g generator) chance(p float64) bool { return g.Float64() < p }

func pick[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

// newService draws what an API server does not let change, with every option on.
func (g generator) newService(n int) *objects.Service {
	ports := []corev1.ServicePort{
		objects.Port(lab.TCP, objects.ServicePort, objects.PodPort),
		objects.Port(lab.UDP, objects.ServicePort, otherPort),
	}
	families := pick(g, []lab.Family{lab.IPv4}, []lab.Family{lab.IPv6}, []lab.Family{lab.IPv4, lab.IPv6}, []lab.Family{lab.IPv6, lab.IPv4})
	return objects.NewService(fmt.Sprint("service-", n), ports...).Families(families...).External().LoadBalancer().ExternalLocal()
}

// vary returns a variation of a Service from newService, and its slices.
func (g generator) vary(full *objects.Service) []objects.Object {
	service := *full
	service.Service = full.DeepCopy()
	spec := &service.Spec
	spec.Ports = pick(g, spec.Ports[:1], spec.Ports[1:], spec.Ports)
	if g.chance(0.3) {
		service.InternalLocal()
	}
	if g.chance(0.5) {
		spec.ExternalTrafficPolicy, spec.HealthCheckNodePort = corev1.ServiceExternalTrafficPolicyCluster, 0
	}
	if g.chance(0.4) {
		spec.ExternalIPs = nil
	}
	g.varyType(&service)

	var endpoints []objects.Endpoint
	for endpoints = g.endpoints(); g.strandsIPVS(&service, endpoints); {
		endpoints = g.endpoints()
	}
	// The two slices may overlap.
	g.Shuffle(len(endpoints), func(i, j int) { endpoints[i], endpoints[j] = endpoints[j], endpoints[i] })
	cut := g.IntN(len(endpoints) + 1)
	return slices.Concat(service.Backed(endpoints[:cut]...), service.Slices("extra", endpoints[g.IntN(cut+1):]...))
}

func (g generator) varyType(service *objects.Service) {
	spec := &service.Spec
	spec.Type = pick(g, corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeLoadBalancer)
	if spec.Type == corev1.ServiceTypeLoadBalancer {
		for _, sources := range []func(*side) lab.Prefixes{
			func(s *side) lab.Prefixes { return s.client.IP.Alone() },
			func(s *side) lab.Prefixes { return s.node.IP.Alone() },
			func(s *side) lab.Prefixes { return s.node.PodRange },
		} {
			for _, family := range lab.Families {
				if g.chance(0.25) {
					spec.LoadBalancerSourceRanges = append(spec.LoadBalancerSourceRanges,
						sources(g.sides[0])[family].String(), sources(g.sides[1])[family].String())
				}
			}
		}
		service.Status.LoadBalancer.Ingress[g.IntN(2)].IPMode = new(pick(g, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeProxy))
		return
	}
	spec.HealthCheckNodePort, service.Status = 0, corev1.ServiceStatus{}
	if spec.Type == corev1.ServiceTypeClusterIP {
		for i := range spec.Ports {
			spec.Ports[i].NodePort = 0
		}
		if spec.ExternalIPs == nil {
			spec.ExternalTrafficPolicy = ""
		}
	}
}

func (g generator) endpoints() (all []objects.Endpoint) {
	zoneHints, nodeHints := pick(g, 0, 0.8, 1), pick(g, 0, 0, 0.8, 1)
	// draw returns an endpoint's attributes as seen from either side.
	draw := func() func(pod *lab.Pod, near, far *side) objects.Endpoint {
		conditions := pick(g,
			[3]bool{true, true, false}, [3]bool{true, true, false}, [3]bool{true, true, false},
			[3]bool{false, true, true}, [3]bool{false, true, true}, [3]bool{false, false, true},
			[3]bool{false, false, false}, [3]bool{true, true, true},
		)
		hasZone, hasNode, zone, node := g.chance(zoneHints), g.chance(nodeHints), g.IntN(3), g.IntN(3)
		return func(pod *lab.Pod, near, far *side) objects.Endpoint {
			endpoint := objects.Ready(pod).With(conditions[0], conditions[1], conditions[2])
			hinted := func(choice int) []string {
				if pod.Node == g.remote && choice < 2 {
					return []string{near.node.Name, far.node.Name}
				}
				return []string{[]string{near.node.Name, far.node.Name, g.remote.Name}[choice]}
			}
			if hasZone {
				endpoint = endpoint.ForZones(hinted(zone)...) // each node is alone in a zone of its name
			}
			if hasNode {
				endpoint = endpoint.ForNodes(hinted(node)...)
			}
			return endpoint
		}
	}
	left, right := g.sides[0], g.sides[1]
	for i := range left.pods {
		if endpoint := draw(); g.chance(0.5) {
			all = append(all, endpoint(left.pods[i], left, right), endpoint(right.pods[i], right, left))
		}
	}
	for _, pod := range g.remotePods {
		if endpoint := draw(); g.chance(0.5) {
			all = append(all, endpoint(pod, left, right))
		}
	}
	return all
}

// strandsIPVS reports a Local policy with no ready local endpoint in IPVS mode,
// where the two proxies are meant to differ.
func (g generator) strandsIPVS(service *objects.Service, endpoints []objects.Endpoint) bool {
	local := service.Spec.InternalTrafficPolicy != nil || service.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
	return options.Mode == proxy.IPVS && local && !slices.ContainsFunc(endpoints, func(e objects.Endpoint) bool {
		return e.Node != g.remote.Name && *e.Conditions.Ready
	})
}
