//go:build integration && fullkernel

package ipvs

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestDraining(t *testing.T) {
	s := newStage(t)
	service := objects.NewService("web")
	s.Apply(service.BackedBy(s.a)...)
	agent := s.start()
	// The caller closes first, and could otherwise not bind its ports again for a minute.
	s.run(s.caller.Host, "sh", "-c", "echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets")

	var lasting []*lab.Conn
	for _, family := range lab.Families {
		lasting = append(lasting, s.connect(service.Target(family)))
	}
	expectLasting := func() {
		t.Helper()
		for _, conn := range lasting {
			harness.Must(t, answeredBy(conn.Ask(lab.AnswerTimeout), s.a))
		}
	}
	s.askFromReusedPorts(service, s.a)

	s.Apply(service.Backed(objects.Draining(s.a), objects.Ready(s.b))...)
	s.AwaitSync()
	before := s.resentOpenings()
	s.askFromReusedPorts(service, s.b)
	if after := s.resentOpenings(); after != before {
		t.Errorf("connections from reused ports stalled: the count of resent SYNs went from %s to %s", before, after)
	}
	expectLasting()

	// A restart neither cuts the draining connections nor sends new ones their way.
	harness.Must(t, agent.Restart())
	s.AwaitSync()
	s.askFromReusedPorts(service, s.b)
	expectLasting()

	// The endpoint recovers while the agent is down.
	harness.Must(t, agent.Kill())
	s.Apply(service.BackedBy(s.a)...)
	harness.Must(t, agent.Restart())
	s.ExpectAll(inBothFamilies(s.caller.Host, service.IP(objects.ClusterIP), objects.ServicePort, harness.Reaches(s.a))...)
	expectLasting()
}

// askFromReusedPorts connects once from each of the same twenty ports.
func (s *stage) askFromReusedPorts(service *objects.Service, want *lab.Pod) {
	s.t.Helper()
	for n := range 20 {
		target := service.Target(lab.Families[n%2])
		target.SourcePort = 20000 + uint16(n)
		var got lab.Result
		harness.Eventually(s.t, func() error {
			if got = s.caller.Probe(target, lab.AnswerTimeout); errors.Is(got.Err, syscall.EADDRINUSE) {
				return got.Err // the last connection from it is still closing
			}
			return nil
		})
		if err := answeredBy(got, want); err != nil {
			s.t.Fatalf("from port %d: %v", target.SourcePort, err)
		}
	}
}

// resentOpenings returns how often the caller has had to repeat a first packet.
func (s *stage) resentOpenings() string {
	lines := strings.Split(s.run(s.caller.Host, "cat", "/proc/net/netstat"), "\n")
	for i, name := range strings.Fields(lines[0]) {
		if name == "TCPSynRetrans" {
			return strings.Fields(lines[1])[i]
		}
	}
	s.t.Fatal("the kernel does not count resent SYNs")
	return ""
}

func TestHashingSchedulersPassOverADrainingEndpoint(t *testing.T) {
	s := newStage(t)
	service := objects.NewService("web")
	target := service.Target(lab.IPv4)
	pods := map[string]*lab.Pod{s.a.Name: s.a, s.b.Name: s.b}
	for scheduler, spreads := range map[string]bool{"sh": false, "mh": true} {
		s.Apply(service.BackedBy(s.a, s.b)...)
		agent := s.start("--ipvs-scheduler=" + scheduler)
		conn := s.connect(target)
		chosen := pods[conn.Ask(lab.AnswerTimeout).Server]
		if chosen == nil {
			t.Fatalf("%s: no pod answered", scheduler)
		}
		// Only mh hashes the source port as well as the address.
		if spreads {
			s.Expect(s.caller.Host, target, harness.Reaches(s.a, s.b))
		} else {
			s.Expect(s.caller.Host, target, harness.Reaches(chosen))
		}

		other := map[*lab.Pod]*lab.Pod{s.a: s.b, s.b: s.a}[chosen]
		s.Apply(service.Backed(objects.Draining(chosen), objects.Ready(other))...)
		s.Expect(s.caller.Host, target, harness.Reaches(other))
		if err := answeredBy(conn.Ask(lab.AnswerTimeout), chosen); err != nil {
			t.Errorf("%s: the open connection: %v", scheduler, err)
		}
		harness.Must(t, agent.Stop())
	}
}
