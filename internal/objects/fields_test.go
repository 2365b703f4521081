package objects

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/test/vary"
)

// If this fails for a new field, set the field in the conversion and use the feature in the manifest here.
func TestTheConversionsSetEveryField(t *testing.T) {
	service := NewService(parse[corev1.Service](t, `
metadata: {namespace: a, name: web, uid: "1", creationTimestamp: "2020-01-01T00:00:00Z", labels: {switchyard/endpoint-guard: "off"}}
spec:
  selector: {app: web}
  type: LoadBalancer
  clusterIP: 10.0.0.1
  ports: [{name: http, port: 80, nodePort: 30080}]
  externalIPs: [192.0.2.1, nonsense]
  loadBalancerSourceRanges: [10.0.0.0/8]
  internalTrafficPolicy: Local
  externalTrafficPolicy: Local
  healthCheckNodePort: 31000
  sessionAffinity: ClientIP
status: {loadBalancer: {ingress: [{ip: 192.0.2.2}]}}`))
	slice := NewSlice(parse[discoveryv1.EndpointSlice](t, `
metadata: {namespace: a, name: web-1, labels: {kubernetes.io/service-name: web}}
addressType: IPv6
ports: [{name: http, port: 8080}]
endpoints:
- addresses: ["fd00::1"]
  nodeName: one
  targetRef: {kind: Pod, name: web-a}
  conditions: {terminating: true}
  hints: {forZones: [{name: east}], forNodes: [{name: one}]}`))
	node := NewNode(parse[corev1.Node](t, `
metadata: {name: one, labels: {topology.kubernetes.io/zone: east, switchyard/endpoint-guard: "off"}}
spec: {podCIDRs: [10.1.0.0/24], taints: [{key: new, effect: NoSchedule}]}
status: {addresses: [{type: InternalIP, address: 10.0.0.5}], conditions: [{type: Ready, status: "True"}]}`), labels.Everything())
	cidr := NewServiceCIDR(parse[networkingv1.ServiceCIDR](t, `spec: {cidrs: [10.0.0.0/16]}`))

	setLater := []string{".ReadySince", ".Spec.Conflicts", ".Spec.Families[0].HostIPs"}
	for kind, unset := range map[string][]string{
		"Service": vary.Unset(service), "Slice": vary.Unset(slice), "Node": vary.Unset(node), "ServiceCIDR": vary.Unset(cidr),
	} {
		for _, field := range unset {
			if !slices.Contains(setLater, field) {
				t.Errorf("New%s does not set %s", kind, field)
			}
		}
	}
}
