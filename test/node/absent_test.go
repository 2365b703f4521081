//go:build integration

package node

import (
	"net/http"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestTheLastFactsOfANodeHoldWhileItIsAbsent(t *testing.T) {
	s := newStage(t)
	service := objects.NewService("web").NodePort()
	// The Local policy spares pods, which only the Node's pod range tells from other clients.
	remote := s.AddPod(s.AddNode("other"), "remote")
	local := objects.NewService("local").External().ExternalLocal()
	s.Apply(append(service.BackedBy(s.a), local.BackedBy(remote)...)...)
	public, err := s.node.AddAddress()
	s.must(err)
	agent := s.start("--nodeport-addresses=primary", "--detect-local-mode=NodeCIDR")
	nodePort := uint16(service.Spec.Ports[0].NodePort)
	expectAsBefore := func(health int, pod *lab.Pod) {
		t.Helper()
		harness.Eventually(t, func() error { return s.httpStatus(proxy.HealthPort, health) })
		s.Apply(service.BackedBy(pod)...)
		s.ExpectAll(tcpAt(s.client, s.node.IP, nodePort, harness.Reaches(pod))...)
		s.ExpectAll(tcpAt(s.client, public, nodePort, harness.Refused)...)
		s.ExpectAll(s.checks(s.caller.Host, local, objects.ExternalIP, harness.Reaches(remote))...)
	}

	s.Delete(objects.Node(s.node, ""))
	expectAsBefore(http.StatusServiceUnavailable, s.b)

	s.must(agent.Stop())
	s.must(agent.Restart())
	expectAsBefore(http.StatusServiceUnavailable, s.a)

	bare := objects.Node(s.node, "")
	bare.Status.Addresses = nil
	s.Apply(bare)
	expectAsBefore(http.StatusOK, s.b)

	// Each IP family keeps its address, whatever the other has.
	bare.Status.Addresses = objects.Node(s.node, "").Status.Addresses[:1]
	s.Apply(bare)
	expectAsBefore(http.StatusOK, s.a)
}
