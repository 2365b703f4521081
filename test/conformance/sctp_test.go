//go:build integration && fullkernel

package conformance

import (
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestSCTP(t *testing.T) {
	tableRun{
		flags: []string{clusterCIDR}, detectsRemotePods: true,
		ports: []corev1.ServicePort{objects.Port(lab.SCTP, objects.ServicePort, objects.PodPort)}, policies: mixedPolicies,
		prepare: func(s *stage) {
			for _, pod := range []*lab.Pod{s.caller, s.a1, s.b1} {
				for _, ip := range pod.IP {
					s.must(pod.ServeAt(lab.SCTP, netip.AddrPortFrom(ip, objects.PodPort)))
				}
			}
		},
	}.play(t)
}
