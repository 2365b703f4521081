// Package objects builds the Services, EndpointSlices and Nodes of a lab, and
// defines the [Store] that they are applied to. Builders fill in what an API
// server would allocate, so that the same objects serve as manifests. It has no
// API client.
package objects

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// The ports of a Service for which none are given.
const (
	ServicePort = 80
	PodPort     = 8080
)

// pool hands out numbers in turn, and starts again when it has run out.
type pool struct {
	first, size uint32
	taken       atomic.Uint32
}

func (p *pool) next() uint16 { return uint16(p.first + (p.taken.Add(1)-1)%p.size) }

// The pools span the process, so that no builder needs to be told of another.
var (
	serviceNumbers = pool{first: 257, size: 65000}
	nodePorts      = pool{first: 30000, size: 2768}
)

// Service builds a Service. Its methods change it in place and return it; for
// anything else, set the fields.
type Service struct {
	*corev1.Service
	number uint16 // its place in each range of addresses
}

// Port returns a Service port, named for its protocol and number.
func Port(protocol lab.Protocol, port, podPort uint16) corev1.ServicePort {
	return corev1.ServicePort{
		Name:     fmt.Sprintf("%s-%d", strings.ToLower(string(protocol)), port),
		Protocol: corev1.Protocol(protocol), Port: int32(port), TargetPort: intstr.FromInt32(int32(podPort)),
	}
}

// NewService returns a dual-stack ClusterIP Service in the default namespace,
// with addresses of its own. With no ports it has TCP port 80, to 8080.
func NewService(name string, ports ...corev1.ServicePort) *Service {
	if len(ports) == 0 {
		ports = append(ports, Port(lab.TCP, ServicePort, PodPort))
	}
	s := &Service{number: serviceNumbers.next(), Service: &corev1.Service{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Service"},
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeClusterIP, Ports: slices.Clone(ports)},
	}}
	return s.Families(lab.IPv4, lab.IPv6)
}

// Families sets the Service's families, the primary first.
func (s *Service) Families(families ...lab.Family) *Service {
	s.Spec.IPFamilies, s.Spec.ClusterIPs = nil, nil
	for _, family := range families {
		s.Spec.IPFamilies = append(s.Spec.IPFamilies, corev1.IPFamily(family.String()))
		s.Spec.ClusterIPs = append(s.Spec.ClusterIPs, s.IP(ClusterIP)[family].String())
	}
	s.Spec.ClusterIP = s.Spec.ClusterIPs[0]
	s.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicySingleStack)
	if len(families) > 1 {
		s.Spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
	}
	return s
}

// NodePort makes it a NodePort Service, with a number for each port that has none.
func (s *Service) NodePort() *Service {
	s.Spec.Type = corev1.ServiceTypeNodePort
	for i := range s.Spec.Ports {
		if port := &s.Spec.Ports[i]; port.NodePort == 0 {
			port.NodePort = int32(nodePorts.next())
		}
	}
	return s
}

// External gives the Service an external IP of each family.
func (s *Service) External() *Service {
	s.Spec.ExternalIPs = s.IP(ExternalIP).Strings()
	return s
}

// LoadBalancer makes it a LoadBalancer Service, with NodePorts and an ingress
// IP of each family, which admits only the source ranges if there are any.
func (s *Service) LoadBalancer(sourceRanges ...string) *Service {
	s.NodePort().Spec.Type = corev1.ServiceTypeLoadBalancer
	s.Spec.LoadBalancerSourceRanges = sourceRanges
	s.Status.LoadBalancer.Ingress = nil
	for _, ip := range s.IP(LoadBalancerIP).Strings() {
		s.Status.LoadBalancer.Ingress = append(s.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: ip})
	}
	return s.allocateHealthPort()
}

// InternalLocal sets the internal traffic policy to Local.
func (s *Service) InternalLocal() *Service {
	s.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	return s
}

// ExternalLocal sets the external traffic policy to Local. A LoadBalancer
// Service gets a health-check node port with it.
func (s *Service) ExternalLocal() *Service {
	s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	return s.allocateHealthPort()
}

func (s *Service) allocateHealthPort() *Service {
	if s.Spec.Type == corev1.ServiceTypeLoadBalancer && s.Spec.HealthCheckNodePort == 0 &&
		s.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
		s.Spec.HealthCheckNodePort = int32(nodePorts.next())
	}
	return s
}

// Affinity turns on ClientIP session affinity.
func (s *Service) Affinity(timeoutSeconds int32) *Service {
	s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	s.Spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: &timeoutSeconds}}
	return s
}

// Label sets a label on the Service.
func (s *Service) Label(key, value string) *Service {
	metav1.SetMetaDataLabel(&s.ObjectMeta, key, value)
	return s
}

// Frontend is a way of dialling a Service.
type Frontend string

// The kinds of frontend.
const (
	ClusterIP      Frontend = "ClusterIP"
	NodePort       Frontend = "NodePort"
	ExternalIP     Frontend = "ExternalIP"
	LoadBalancerIP Frontend = "LoadBalancerIP"
)

// Frontends lists every kind, for ranging over.
var Frontends = []Frontend{ClusterIP, NodePort, ExternalIP, LoadBalancerIP}

// IP returns the addresses set aside for a frontend, whether or not the Service
// uses them. A NodePort has none.
func (s *Service) IP(frontend Frontend) lab.Addrs {
	switch frontend {
	case ClusterIP:
		return lab.ServiceRange.Nth(s.number)
	case ExternalIP:
		return lab.ExternalRange.Nth(s.number)
	case LoadBalancerIP:
		return lab.LoadBalancerRange.Nth(s.number)
	default:
		return lab.Addrs{}
	}
}

// Target returns the first port at the ClusterIP.
func (s *Service) Target(family lab.Family) lab.Target {
	return s.Targets(ClusterIP, s.IP(ClusterIP)[family])[0]
}

// Targets returns each port, in order, at one frontend. The address of a node
// picks the family, and is what a NodePort is dialled on.
func (s *Service) Targets(frontend Frontend, node netip.Addr) []lab.Target {
	var targets []lab.Target
	for _, port := range s.Spec.Ports {
		address, number := s.IP(frontend)[lab.FamilyOf(node)], port.Port
		if frontend == NodePort {
			address, number = node, port.NodePort
		}
		targets = append(targets, lab.Protocol(port.Protocol).To(address, uint16(number)))
	}
	return targets
}
