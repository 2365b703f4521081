package objects

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"
)

func parse[T any](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestServicesThatAreNotOurs(t *testing.T) {
	for _, text := range []string{
		`spec: {}`,
		`spec: {clusterIP: None}`,
		`spec: {clusterIP: 10.0.0.1, type: ExternalName}`,
		`{metadata: {labels: {service.kubernetes.io/service-proxy-name: ""}}, spec: {clusterIP: 10.0.0.1}}`,
	} {
		if converted := NewService(parse[corev1.Service](t, text)); converted != nil {
			t.Errorf("%s gave %+v", text, converted)
		}
	}
}

func TestServiceAddresses(t *testing.T) {
	const balanced = `status: {loadBalancer: {ingress: [{ip: 1.1.1.1}, {ip: "fd01::1"}]}}`
	for _, c := range []struct{ name, spec, status, want, problem string }{
		{name: "lenient spelling", spec: `externalIPs: ["010.0.0.2", "::ffff:10.0.0.2", "FD02:0::1"]`,
			want: "[{10.0.0.1 [10.0.0.2] [] false [] []} {fd00::1 [fd02::1] [] false [] []}]"},
		{name: "unusable address", spec: `externalIPs: ["nonsense", "0.0.0.0", "fe80::1%eth0", "10.0.0.2"]`,
			want: "[{10.0.0.1 [10.0.0.2] [] false [] []} {fd00::1 [] [] false [] []}]", problem: `"nonsense" is not a usable`},
		{name: "only VIPs", status: `status: {loadBalancer: {ingress: [{hostname: lb}, {ip: 1.1.1.1, ipMode: Proxy}, {ip: 2.2.2.2, ipMode: VIP}]}}`,
			want: "[{10.0.0.1 [] [2.2.2.2] false [] []} {fd00::1 [] [] false [] []}]"},
		{name: "ranges are tidied", spec: `loadBalancerSourceRanges: [" 9.9.9.9/16 ", "9.9.1.0/24", "::ffff:8.0.0.0/104", "fd03::/16"]`, status: balanced,
			want: "[{10.0.0.1 [] [1.1.1.1] true [8.0.0.0/8 9.9.0.0/16] []} {fd00::1 [] [fd01::1] true [fd03::/16] []}]"},
		{name: "a family left open", spec: `loadBalancerSourceRanges: ["9.9.0.0/16"]`, status: balanced,
			want: "[{10.0.0.1 [] [1.1.1.1] true [9.9.0.0/16] []} {fd00::1 [] [fd01::1] false [] []}]", problem: "no IPv6 range"},
		{name: "no valid range admits nobody", spec: `loadBalancerSourceRanges: ["9.9.0.0/33"]`, status: balanced,
			want: "[{10.0.0.1 [] [1.1.1.1] true [] []} {fd00::1 [] [fd01::1] true [] []}]", problem: "admits nobody"},
		{name: "a zero length opens its family", spec: `loadBalancerSourceRanges: ["9.9.0.0/16", "0.0.0.0/0", "fd03::/16"]`, status: balanced,
			want: "[{10.0.0.1 [] [1.1.1.1] false [] []} {fd00::1 [] [fd01::1] true [fd03::/16] []}]"},
		{name: "an external IP does not lift ranges", spec: `externalIPs: [1.1.1.1], loadBalancerSourceRanges: ["9.9.0.0/16", "::/0"]`, status: balanced,
			want: "[{10.0.0.1 [] [1.1.1.1] true [9.9.0.0/16] []} {fd00::1 [] [fd01::1] false [] []}]"},
	} {
		t.Run(c.name, func(t *testing.T) {
			converted := NewService(parse[corev1.Service](t, fmt.Sprintf("spec: {clusterIP: 'fd00::1', clusterIPs: ['fd00::1', 10.0.0.1], %s}\n%s", c.spec, c.status)))
			if got := fmt.Sprint(converted.Spec.Families); got != c.want {
				t.Errorf("got  %s\nwant %s", got, c.want)
			}
			if got := fmt.Sprint(converted.Problems); !strings.Contains(got, c.problem) || (c.problem == "") != (len(converted.Problems) == 0) {
				t.Errorf("got problems %s, want %q", got, c.problem)
			}
		})
	}
}

func TestTooManyExternalFrontendsSpareTheClusterIP(t *testing.T) {
	service := parse[corev1.Service](t, `spec: {clusterIP: 10.0.0.1}`)
	for i := range 257 {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{Name: fmt.Sprint(i), Port: int32(i + 1)})
		service.Spec.ExternalIPs = append(service.Spec.ExternalIPs, fmt.Sprintf("1.1.%d.%d", i>>8, i&255))
	}
	converted := NewService(service)
	if len(converted.Spec.Ports) != 257 || len(converted.Spec.Families[0].ExternalIPs) != 0 || converted.Problems[0].Reason != LimitExceeded {
		t.Errorf("got %+v, %v", converted.Spec.Families, converted.Problems)
	}
}

func TestNodeConversion(t *testing.T) {
	node := parse[corev1.Node](t, `
metadata: {labels: {topology.kubernetes.io/zone: east}}
spec: {podCIDRs: ["fd10::/64", 10.1.0.0/24], unschedulable: true}
status:
  addresses: [{type: ExternalIP, address: 1.1.1.1}, {type: Hostname, address: host}, {type: InternalIP, address: "fd00::5"}, {type: InternalIP, address: 10.0.0.5}]`)
	node.Name = "n"
	if got, want := fmt.Sprint(*NewNode(node, labels.Everything())), "{{n east [fd00::5 10.0.0.5] [fd10::/64 10.1.0.0/24] true} [fd00::5 10.0.0.5 1.1.1.1] true []  0 false}"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	node.Spec.Taints = []corev1.Taint{{Key: taintScaleDown}}
	if converted := NewNode(node, labels.Nothing()); converted.Eligible || converted.WantsAgent {
		t.Errorf("tainted and not selected: got %+v", converted)
	}
}
