//go:build integration

package conformance

import (
	"fmt"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

const defaultMasqueradeMark = 1 << 14

func testMasqueradeBit(t *testing.T) {
	t.Run("Default", func(t *testing.T) { playMasqueradeBit(t, defaultMasqueradeMark, 1<<31) })
	t.Run("Chosen", func(t *testing.T) {
		const flag = "--iptables-masquerade-bit=31"
		if nftables() { // whose bit only a configuration file can set
			playMasqueradeBit(t, defaultMasqueradeMark, 1<<31, flag)
		} else {
			playMasqueradeBit(t, 1<<31, defaultMasqueradeMark, flag)
		}
	})
}

func playMasqueradeBit(t *testing.T, ours, foreign uint32, flags ...string) {
	s := newStage(t)
	service := s.service(objects.Port(lab.TCP, objects.ServicePort, otherPort))
	s.put(service.BackedBy(s.b1)...)
	spare := s.spareAddress(s.node.Host)
	// After source NAT, this lets a first packet go to b1 only with exactly the foreign mark.
	s.run(s.node.Host, "nft", fmt.Sprintf(`table inet witness { chain last {
		type filter hook postrouting priority 200; ct state new tcp dport %d meta mark != %d drop; }; }`, otherPort, foreign))

	marked := func(mark uint32, targets []lab.Target) []lab.Target {
		targets = dialledFrom(spare, targets)
		for i := range targets {
			targets[i].Mark = mark
		}
		return targets
	}
	direct, masqueraded := tcpAt(s.b1.IP, otherPort), harness.Reaches(s.b1).MasqueradedBy(s.node)
	s.want("another bit means nothing", s.node.Host, harness.Reaches(s.b1).Kept(), marked(foreign, direct)...)
	s.want("anyone may set the bit, and only it is cleared", s.node.Host, masqueraded, marked(ours|foreign, direct)...)
	s.want("a Service leaves other bits alone", s.node.Host, masqueraded, marked(foreign, s.targets(service, objects.NodePort))...)
	s.want("the witness sees a wrong mark", s.node.Host, harness.Dropped, marked(0, direct)...)
	s.start(flags...)
	s.verify()

	// Plain masquerading keeps a source port that is free.
	for _, target := range marked(foreign, s.targets(service, objects.NodePort)) {
		const probes = 8
		kept := 0
		for i := range uint16(probes) {
			target.SourcePort = 20000 + i
			got := s.node.Probe(target, lab.AnswerTimeout)
			s.must(got.Err)
			if got.Source.Port() == target.SourcePort {
				kept++
			}
		}
		if kept > probes/2 {
			t.Errorf("%s: %d of %d source ports were kept, want random ones", target, kept, probes)
		}
	}
}
