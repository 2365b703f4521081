package manifests

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/switchyard-proxy/switchyard/internal/objects"
)

// This file does for manifests what the API server does for objects: it fills
// in defaults, and refuses what would otherwise be misread.

func completeClusterScoped[O metav1.Object](o O) (warning string, _ error) {
	o.SetNamespace("")
	return "", invalid("metadata.name", validation.IsDNS1123Subdomain(o.GetName()))
}

func completeNamespaced(meta *metav1.ObjectMeta, checkName func(string) []string) error {
	meta.Namespace = cmp.Or(meta.Namespace, metav1.NamespaceDefault)
	return cmp.Or(invalid("metadata.name", checkName(meta.Name)),
		invalid("metadata.namespace", validation.IsDNS1123Label(meta.Namespace)))
}

func completeService(s *corev1.Service) (warning string, _ error) {
	spec := &s.Spec
	if spec.ClusterIP == "" && len(spec.ClusterIPs) > 0 {
		spec.ClusterIP = spec.ClusterIPs[0]
	}
	if err := cmp.Or(
		completeNamespaced(&s.ObjectMeta, validation.IsDNS1123Label),
		oneOf("spec.type", spec.Type, "ClusterIP", "NodePort", "LoadBalancer", "ExternalName"),
		oneOf("spec.sessionAffinity", spec.SessionAffinity, "None", "ClientIP"),
		oneOf("spec.externalTrafficPolicy", spec.ExternalTrafficPolicy, "Cluster", "Local"),
		oneOf("spec.internalTrafficPolicy", ptr.Deref(spec.InternalTrafficPolicy, ""), "Cluster", "Local"),
	); err != nil || spec.Type == corev1.ServiceTypeExternalName || spec.ClusterIP == corev1.ClusterIPNone {
		return "", err
	}
	if err := cmp.Or(checkPorts(spec), checkAffinity(spec.SessionAffinityConfig)); err != nil {
		return "", err
	}
	if spec.ClusterIP == "" {
		return "it has no spec.clusterIP, which only an API server can allocate, so it is not forwarded", nil
	}
	for _, text := range append([]string{spec.ClusterIP}, spec.ClusterIPs...) {
		if _, ok := objects.ParseAddr(text); !ok {
			return "", fmt.Errorf("spec.clusterIP: %q is not an IP address", text)
		}
	}
	if len(spec.ClusterIPs) > 0 && spec.ClusterIPs[0] != spec.ClusterIP {
		return "", errors.New("spec.clusterIP is not the first of spec.clusterIPs")
	}
	return "", nil
}

func checkPorts(spec *corev1.ServiceSpec) error {
	if len(spec.Ports) == 0 {
		return errors.New("spec.ports is empty; is the file cut short?")
	}
	if spec.HealthCheckNodePort != 0 && !objects.ValidPort(spec.HealthCheckNodePort) {
		return fmt.Errorf("spec.healthCheckNodePort: %d is not a port", spec.HealthCheckNodePort)
	}
	type number struct {
		protocol corev1.Protocol
		port     int32
		onNode   bool
	}
	names, numbers := map[string]bool{}, map[number]bool{}
	for i := range spec.Ports {
		port, field := &spec.Ports[i], fmt.Sprintf("spec.ports[%d]", i)
		port.Protocol = cmp.Or(port.Protocol, corev1.ProtocolTCP)
		own, onNode := number{port.Protocol, port.Port, false}, number{port.Protocol, port.NodePort, true}
		switch {
		case !objects.ValidPort(port.Port) || (port.NodePort != 0 && !objects.ValidPort(port.NodePort)):
			return fmt.Errorf("%s: port and nodePort must be from 1 to 65535", field)
		case names[port.Name] || numbers[own] || numbers[onNode]:
			return fmt.Errorf("%s repeats the name or number of an earlier port", field)
		case port.Name != "" && len(validation.IsDNS1123Label(port.Name)) > 0:
			return invalid(field+".name", validation.IsDNS1123Label(port.Name))
		}
		if err := oneOf(field+".protocol", port.Protocol, "TCP", "UDP", "SCTP"); err != nil {
			return err
		}
		names[port.Name], numbers[own], numbers[onNode] = true, true, port.NodePort != 0
	}
	return nil
}

func checkAffinity(config *corev1.SessionAffinityConfig) error {
	const day = 86400
	if config != nil && config.ClientIP != nil {
		if seconds := ptr.Deref(config.ClientIP.TimeoutSeconds, day); seconds <= 0 || seconds > day {
			return fmt.Errorf("spec.sessionAffinityConfig.clientIP.timeoutSeconds must be from 1 to %d", day)
		}
	}
	return nil
}

func completeSlice(s *discoveryv1.EndpointSlice) (warning string, _ error) {
	if err := cmp.Or(completeNamespaced(&s.ObjectMeta, validation.IsDNS1123Subdomain),
		oneOf("addressType", s.AddressType, "IPv4", "IPv6", "FQDN")); err != nil {
		return "", err
	}
	if s.AddressType == "" {
		return "", errors.New("addressType is missing; is the file cut short?")
	}
	for i := range s.Ports {
		port := &s.Ports[i]
		port.Name = cmp.Or(port.Name, new(""))
		if err := oneOf(fmt.Sprintf("ports[%d].protocol", i), ptr.Deref(port.Protocol, ""), "TCP", "UDP", "SCTP"); err != nil {
			return "", err
		}
	}
	for i, endpoint := range s.Endpoints {
		if len(endpoint.Addresses) == 0 {
			return "", fmt.Errorf("endpoints[%d] has no address; is the file cut short?", i)
		}
		addr, ok := objects.ParseAddr(endpoint.Addresses[0])
		if s.AddressType != discoveryv1.AddressTypeFQDN && (!ok || addr.Is4() != (s.AddressType == discoveryv1.AddressTypeIPv4)) {
			return "", fmt.Errorf("endpoints[%d]: %q is not an %s address", i, endpoint.Addresses[0], s.AddressType)
		}
	}
	if s.Labels[discoveryv1.LabelServiceName] == "" {
		return "it has no label " + discoveryv1.LabelServiceName + ", so no Service uses it", nil
	}
	return "", nil
}

// oneOf also accepts the empty value, which stands for the default.
func oneOf[S ~string](field string, value S, allowed ...S) error {
	if value == "" || slices.Contains(allowed, value) {
		return nil
	}
	return fmt.Errorf("%s: %q is not one of %v", field, value, allowed)
}

func invalid(field string, problems []string) error {
	if len(problems) == 0 {
		return nil
	}
	return fmt.Errorf("%s: %s", field, problems[0])
}
