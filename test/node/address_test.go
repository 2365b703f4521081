//go:build integration

package node

import (
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// With an external cloud provider, a Node has no address until the cloud
// controller has run, and that needs a ClusterIP. Its pods have no IP either.
func TestANodeWithNoAddressForwardsAndFollowsTheOneThatComes(t *testing.T) {
	s := newStage(t)
	bare := objects.Node(s.node, "")
	bare.Status.Addresses = nil
	service := objects.NewService("web").NodePort()
	s.Apply(append(service.BackedBy(s.a), bare)...)
	other, err := s.node.AddAddress()
	s.must(err)
	s.start("--nodeport-addresses=primary", "--status-bind-address=[]:10282")

	nodePort := uint16(service.Spec.Ports[0].NodePort)
	s.expect(service, harness.Reaches(s.a))
	s.ExpectAll(s.checks(s.node.Host, service, objects.ClusterIP, harness.Reaches(s.a))...)
	s.ExpectAll(tcpAt(s.client, other, nodePort, harness.Refused)...)
	for _, address := range []string{"127.0.0.1:10282", s.node.Addr(10282).String()} {
		_, err = s.node.GetOK(t.Context(), "http://"+address+"/readyz")
		s.must(err)
	}

	s.Apply(objects.Node(s.node, ""))
	s.ExpectAll(tcpAt(s.client, other, nodePort, harness.Refused)...)
	s.ExpectAll(tcpAt(s.client, s.node.IP, nodePort, harness.Reaches(s.a))...)
	s.expect(service, harness.Reaches(s.a))
}
