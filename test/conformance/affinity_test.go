//go:build integration

package conformance

import (
	"slices"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// crowdSize makes it a chance in millions that a crowd's random choices among
// three endpoints all agree, or all repeat.
const crowdSize = 16

// crowd is the client's many source addresses.
type crowd []lab.Addrs

func (s *stage) newCrowd() (c crowd) {
	for range crowdSize {
		c = append(c, s.spareAddress(s.client))
	}
	return c
}

// choices connects once from each address, and returns the servers reached.
func (s *stage) choices(c crowd, target lab.Target) (servers []string) {
	s.t.Helper()
	for _, source := range c {
		got := s.client.Probe(target.From(source), lab.AnswerTimeout)
		s.must(got.Err)
		servers = append(servers, got.Server)
	}
	return servers
}

func testAffinity(t *testing.T) {
	s := newStage(t)
	service := s.service(tcpPort, objects.Port(lab.TCP, 81, otherPort)).Affinity(10800)
	s.put(service.BackedBy(s.a1, s.b1, s.b2)...)
	crowd := s.newCrowd()
	s.start(clusterCIDR)

	// These connections are all masqueraded, so a spread shows that the choice
	// follows the source from before that.
	chosen := map[lab.Target][]string{}
	for _, ip := range s.node.IP {
		ports := service.Targets(objects.ClusterIP, ip)
		first := s.choices(crowd, ports[0])
		chosen[ports[0]] = first
		if len(slices.Compact(slices.Clone(first))) == 1 {
			t.Errorf("%s: every client went to %s", ports[0], first[0])
		}
		for _, frontend := range objects.Frontends[1:] {
			target := service.Targets(frontend, ip)[0]
			chosen[target] = when(ipvs(), s.choices(crowd, target), first) // only IPVS remembers by frontend
		}
		if !ipvs() && slices.Equal(s.choices(crowd, ports[1]), first) { // IPVS's turns would agree anyway
			t.Errorf("%s shares its memory with %s", ports[1], ports[0])
		}
	}
	wantUnmoved := func(after string) {
		t.Helper()
		for target, want := range chosen {
			if got := s.choices(crowd, target); !slices.Equal(got, want) {
				t.Fatalf("%s, after %s: clients reached\n%v, want\n%v", target, after, got, want)
			}
		}
	}
	wantUnmoved("no change")

	s.put(s.service().BackedBy(s.a2)...)
	s.sync()
	wantUnmoved("a change to another Service")
	s.put(service.BackedBy(s.a1, s.a2, s.b1, s.b2)...)
	s.sync()
	wantUnmoved("adding an endpoint")
	s.must(s.proxy.Restart())
	s.AwaitSync()
	wantUnmoved("a restart")

	s.put(service.BackedBy(s.a2, s.b1, s.b2)...)
	s.sync()
	s.AwaitSync()
	for target := range chosen {
		now := s.choices(crowd, target)
		for i, before := range chosen[target] {
			if now[i] == s.a1.Name || (before != s.a1.Name && now[i] != before) {
				t.Errorf("%s, after removing %s: a client of %s reached %s", target, s.a1, before, now[i])
			}
		}
		chosen[target] = now
	}
	wantUnmoved("choosing again")

	service.Spec.SessionAffinity, service.Spec.SessionAffinityConfig = "None", nil
	s.put(service)
	s.sync()
	s.wantOutside("affinity turned off", service, objects.ClusterIP, harness.Reaches(s.a2, s.b1, s.b2))
	s.verify()
}

func testAffinityTimeout(t *testing.T) {
	const timeout = 3 * time.Second
	s := newStage(t)
	service := s.service().Affinity(int32(timeout.Seconds()))
	s.put(service.BackedBy(s.a1, s.b1, s.b2)...)
	busy, idle := s.newCrowd(), s.newCrowd()
	s.start(clusterCIDR)

	type memory struct{ busy, idle []string }
	first := map[lab.Target]memory{}
	for _, target := range s.targets(service, objects.ClusterIP) {
		first[target] = memory{s.choices(busy, target), s.choices(idle, target)}
	}
	pace := time.NewTicker(timeout / 10)
	defer pace.Stop()
	for range 14 {
		<-pace.C
		for target, want := range first {
			if got := s.choices(busy, target); !slices.Equal(got, want.busy) {
				t.Fatalf("%s: clients that kept connecting reached\n%v, want\n%v", target, got, want.busy)
			}
		}
	}
	for target, want := range first {
		if slices.Equal(s.choices(idle, target), want.idle) {
			t.Errorf("%s: idle clients are still remembered", target)
		}
	}
}
