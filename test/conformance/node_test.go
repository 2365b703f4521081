//go:build integration

package conformance

import (
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func testDeletedNode(t *testing.T) {
	s := newStage(t)
	spare, service := s.spareAddress(s.node.Host), s.service()
	s.put(service.BackedBy(s.a1)...)
	s.start("--nodeport-addresses=primary")
	s.Delete(objects.Node(s.node, ""))
	// This change comes after the deletion, and has rules written.
	s.put(service.BackedBy(s.a2)...)
	s.sync()
	for _, family := range lab.Families {
		s.want("the node's IP", s.client, harness.Reaches(s.a2), service.Targets(objects.NodePort, s.node.IP[family])...)
		s.want("a spare address", s.client, harness.Refused, service.Targets(objects.NodePort, spare[family])...)
	}
	s.verify()
}
