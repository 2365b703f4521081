//go:build integration

package conformance

import (
	"fmt"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func testLifecycle(t *testing.T) {
	s := newStage(t)
	s.start(clusterCIDR)
	service := s.service()
	wantExternally := func(name string, want harness.Want) {
		s.wantOutside(name, service, objects.ExternalIP, want)
		s.wantOutside(name, service, objects.LoadBalancerIP, want)
	}
	step := func(name string, want harness.Want) {
		t.Helper()
		s.sync()
		s.wantInside(name, service, want)
		s.wantOutside(name, service, objects.NodePort, want)
		wantExternally(name, want)
		s.verify()
	}
	stepGone := func(name string) {
		t.Helper()
		s.sync()
		s.wantInside(name, service, s.unallocated())
		s.wantOutside(name, service, objects.NodePort, harness.Refused)
		wantExternally(name, s.untouched())
		s.verify()
	}

	s.put(service.Slices("main", objects.Ready(s.a1))...)
	stepGone("slices before their Service")
	s.put(service)
	step("created", harness.Reaches(s.a1))

	var lasting []*lab.Conn
	for _, target := range s.targets(service, objects.ClusterIP) {
		conn, err := s.caller.Connect(target, lab.AnswerTimeout)
		s.must(err)
		defer conn.Close()
		lasting = append(lasting, conn)
	}
	s.put(service.BackedBy(s.a2, s.b1, s.b2)...)
	step("endpoints replaced", harness.Reaches(s.a2, s.b1, s.b2))
	for _, conn := range lasting {
		if got := conn.Ask(lab.AnswerTimeout); got.Server != s.a1.Name {
			t.Errorf("an open connection to the removed endpoint: %s", got)
		}
	}

	s.put(service.BackedBy(s.b2)...)
	step("endpoints removed", harness.Reaches(s.b2))
	s.Delete(service.Slices("main")...)
	step("slices deleted", harness.Refused)

	oldPort := s.targets(service, objects.NodePort)
	service.Spec.Ports[0] = objects.Port(lab.TCP, otherPort, otherPort)
	s.put(service.LoadBalancer().BackedBy(s.b1)...)
	s.want("the old NodePort", s.client, harness.Refused, oldPort...)
	step("port changed", harness.Reaches(s.b1).OnPort(otherPort))

	s.put(service.Label(proxyNameLabel, "other"))
	stepGone("given to another proxy")
	service.Labels = nil
	s.put(service)
	step("taken back", harness.Reaches(s.b1))
	s.Delete(service)
	stepGone("deleted")
}

// A proxy that has not heard the whole truth must leave the last one's rules alone.
func testRestartWithoutSource(t *testing.T) {
	s := newStage(t)
	service := s.service()
	s.put(service.BackedBy(s.b1)...)
	s.start(clusterCIDR)
	traffic := s.caller.StartTraffic(service.Target(lab.IPv4), 10*time.Millisecond)

	var source *lab.Host
	if options.Proxy == harness.Switchyard {
		source = s.ControlPlanes[0].Host
	} else {
		source = s.API.Host
	}
	_ = s.proxy.Stop() // kube-proxy does not catch the signal
	restore, err := lab.Cut(s.node.Host, source)
	s.must(err)
	s.must(s.proxy.Restart())
	enough := traffic.Tally().Sent + 100
	harness.Eventually(t, func() error {
		if tally := traffic.Tally(); tally.Sent < enough {
			return fmt.Errorf("the traffic has stalled: %s", tally)
		}
		return nil
	})
	s.must(restore())
	s.AwaitSync()
	if tally := traffic.Stop(); tally.Failed > 0 {
		t.Errorf("across the restart: %s", tally)
	}
}
