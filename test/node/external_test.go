//go:build integration

package node

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestTheFeatureGateTurnsExternalIPsOff(t *testing.T) {
	s := newStage(t)
	web, empty := objects.NewService("web", tcpPort, udpPort).External().LoadBalancer(), objects.NewService("empty").External()
	s.Apply(slices.Concat(web.BackedBy(s.a), empty.BackedBy())...)
	file := filepath.Join(s.node.Dir, "config.conf")
	s.must(os.WriteFile(file, []byte(`
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
featureGates: {AllowServiceExternalIPs: false, Unheard: true}
mode: `+s.Mode.ProxyMode()), 0o644))

	for _, flag := range []string{"--feature-gates=AllowServiceExternalIPs=false,Unheard=true", "--config=" + file} {
		// The rules and the UDP flow of a run that allowed external IPs must go too.
		agent := s.start()
		target := lab.UDP.To(web.IP(objects.ExternalIP)[lab.IPv4], objects.ServicePort)
		flow, err := s.caller.StartFlow(target, 4*loadInterval())
		s.must(err)
		flows := load{s, map[lab.Target]*lab.Traffic{target: flow}}
		flows.reaches(s.a)
		s.must(agent.Stop())

		agent = s.start(flag)
		var checks []harness.Check
		for _, from := range []*lab.Host{s.client, s.caller.Host, s.node.Host} {
			checks = slices.Concat(checks,
				s.checks(from, web, objects.ExternalIP, harness.ReachesHost(s.upstream)),
				s.checks(from, empty, objects.ExternalIP, harness.ReachesHost(s.upstream)))
		}
		for _, frontend := range []objects.Frontend{objects.ClusterIP, objects.NodePort, objects.LoadBalancerIP} {
			checks = append(checks, s.checks(s.client, web, frontend, harness.Reaches(s.a))...)
		}
		s.ExpectAll(checks...)
		flows.reaches(&lab.Pod{Host: s.upstream})
		flow.Stop()

		if !strings.Contains(agent.Log(), "the feature gate Unheard=true") {
			t.Errorf("with %s, no warning names the other gate", flag)
		}
		s.expectExternalIPsExplainedAsWithheld(web)
		s.must(agent.Stop())
	}
}

func (s *stage) expectExternalIPsExplainedAsWithheld(service *objects.Service) {
	s.t.Helper()
	response, err := s.fleet.Explain(s.t.Context(), &pb.ExplainRequest{Node: s.node.Name, Subject: &pb.ExplainRequest_Service{Service: "default/" + service.Name}})
	s.must(err)
	withheld := map[string]bool{}
	for _, f := range response.GetServices()[0].GetFrontends() {
		if strings.Contains(f.GetWithheld(), "AllowServiceExternalIPs") {
			withheld[f.GetKind()] = true
		}
	}
	if len(withheld) != 1 || !withheld["ExternalIP"] {
		s.t.Errorf("explain puts %v down to the gate, want only the external IPs", withheld)
	}
}
