package objects

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	labelProxyName = "service.kubernetes.io/service-proxy-name"
	// ProxiedSelector has the API server leave out headless Services and those of other proxies.
	ProxiedSelector = "!" + labelProxyName + ",!" + corev1.IsHeadlessService

	// MaxExternalFrontends bounds a Service's ports times its external and
	// load-balancer IPs, which one small object could otherwise raise to millions.
	MaxExternalFrontends = 65536
	// maxProblems bounds the Events that one Service's fields can cause.
	maxProblems = 8
)

// proxied reports whether a Service or slice with these labels is for this proxy.
func proxied(labels map[string]string) bool {
	_, otherProxy := labels[labelProxyName]
	_, headless := labels[corev1.IsHeadlessService]
	return !otherProxy && !headless
}

// NewService converts a Service. It returns nil for one that is not proxied.
func NewService(object *corev1.Service) *Service {
	spec := &object.Spec
	if !proxied(object.Labels) || spec.Type == corev1.ServiceTypeExternalName ||
		spec.ClusterIP == "" || spec.ClusterIP == corev1.ClusterIPNone {
		return nil
	}
	s := &Service{
		Name:    state.NewName(object.Namespace, object.Name),
		UID:     object.UID,
		Created: object.CreationTimestamp.Unix(),

		WantsSlices: len(spec.Selector) > 0 && object.DeletionTimestamp == nil,
		Unguarded:   unguarded(object.Labels),
	}
	s.readPolicies(spec)
	for _, port := range spec.Ports {
		protocol, known := protocols[port.Protocol]
		if !known {
			s.report(UnusableField, "Port %d is not forwarded: its protocol %q is unknown.", port.Port, port.Protocol)
			continue
		}
		s.Spec.Ports = append(s.Spec.Ports, state.PortSpec{
			Name: port.Name, Protocol: protocol, Port: uint16(port.Port), NodePort: uint16(port.NodePort),
		})
	}
	s.readAddresses(object)
	s.readSourceRanges(spec.LoadBalancerSourceRanges)
	return s
}

func (s *Service) report(reason Reason, format string, args ...any) {
	if len(s.Problems) < maxProblems {
		s.Problems = append(s.Problems, Problem{reason, fmt.Sprintf(format, args...)})
	}
}

var protocols = map[corev1.Protocol]state.Protocol{
	"": state.TCP, corev1.ProtocolTCP: state.TCP, corev1.ProtocolUDP: state.UDP, corev1.ProtocolSCTP: state.SCTP,
}

func (s *Service) readPolicies(spec *corev1.ServiceSpec) {
	balanced := spec.Type == corev1.ServiceTypeLoadBalancer
	external := balanced || spec.Type == corev1.ServiceTypeNodePort || len(spec.ExternalIPs) > 0
	s.Spec.ExternalLocal = external && spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
	s.Spec.InternalLocal = spec.InternalTrafficPolicy != nil && *spec.InternalTrafficPolicy == corev1.ServiceInternalTrafficPolicyLocal
	if balanced && s.Spec.ExternalLocal {
		s.Spec.HealthCheckPort = uint16(spec.HealthCheckNodePort)
	}
	if spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		seconds := corev1.DefaultClientIPServiceAffinitySeconds
		if c := spec.SessionAffinityConfig; c != nil && c.ClientIP != nil && c.ClientIP.TimeoutSeconds != nil {
			seconds = *c.ClientIP.TimeoutSeconds
		}
		s.Spec.Affinity = time.Duration(seconds) * time.Second
	}
}

func (s *Service) readAddresses(object *corev1.Service) {
	clusterIPs := object.Spec.ClusterIPs
	if len(clusterIPs) == 0 {
		clusterIPs = []string{object.Spec.ClusterIP}
	}
	var balancerIPs []string
	for _, ingress := range object.Status.LoadBalancer.Ingress {
		if ingress.IP != "" && (ingress.IPMode == nil || *ingress.IPMode == corev1.LoadBalancerIPModeVIP) {
			balancerIPs = append(balancerIPs, ingress.IP)
		}
	}

	// An address keeps the first role in which it is met, so listing a
	// load-balancer IP as an external IP too does not lift its source ranges.
	taken := map[netip.Addr]bool{}
	parse := func(field string, texts []string) (byFamily [len(state.Families)][]netip.Addr, count int) {
		for _, text := range texts {
			if addr, ok := ParseAddr(text); !ok {
				s.report(UnusableField, "%s: %.64q is not a usable IP address, and is ignored.", field, text)
			} else if family := state.FamilyOf(addr); !taken[addr] {
				taken[addr], byFamily[family] = true, append(byFamily[family], addr)
				count++
			}
		}
		for _, addrs := range byFamily {
			slices.SortFunc(addrs, netip.Addr.Compare)
		}
		return byFamily, count
	}
	cluster, _ := parse("spec.clusterIPs", clusterIPs)
	balancer, balancerCount := parse("status.loadBalancer.ingress", balancerIPs)
	external, externalCount := parse("spec.externalIPs", object.Spec.ExternalIPs)
	if frontends := (balancerCount + externalCount) * len(s.Spec.Ports); frontends > MaxExternalFrontends {
		s.report(LimitExceeded, "Its external and load-balancer IPs are not forwarded: with its ports they make %d frontends, and the limit is %d.",
			frontends, MaxExternalFrontends)
		clear(balancer[:])
		clear(external[:])
	}
	for _, family := range state.Families {
		if len(cluster[family]) > 0 {
			s.Spec.Families = append(s.Spec.Families, state.Addresses{
				ClusterIP: cluster[family][0], LoadBalancerIPs: balancer[family], ExternalIPs: external[family],
			})
		}
	}
}

func (s *Service) readSourceRanges(texts []string) {
	var valid []netip.Prefix
	for _, text := range texts {
		if prefix, ok := parsePrefix(text); ok {
			valid = append(valid, prefix)
		} else {
			s.report(UnusableField, "spec.loadBalancerSourceRanges: %.64q is not a CIDR, and admits nobody.", text)
		}
	}
	valid = state.MergePrefixes(valid)
	for i := range s.Spec.Families {
		a := &s.Spec.Families[i]
		if len(texts) == 0 || len(a.LoadBalancerIPs) == 0 {
			continue
		}
		family := state.FamilyOf(a.ClusterIP)
		ranges := slices.DeleteFunc(slices.Clone(valid), func(p netip.Prefix) bool { return state.FamilyOf(p.Addr()) != family })
		switch {
		case len(valid) == 0:
			a.Restricted = true
		case len(ranges) == 0:
			s.report(FamilyLeftOpen, "spec.loadBalancerSourceRanges has no %s range, so any source can reach the %[1]s load-balancer IP.", family)
		case ranges[0].Bits() > 0:
			a.Restricted, a.SourceRanges = true, ranges
		}
	}
}
