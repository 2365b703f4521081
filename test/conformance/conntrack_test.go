//go:build integration

package conformance

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func testUDPFlowsToLocalAddresses(t *testing.T) {
	s := newStage(t)
	service := s.service(udpPort)
	number := uint16(service.Spec.Ports[0].NodePort)
	// The upstream has these addresses too, and gets what the node does not keep.
	routed, held := s.service().IP(objects.ExternalIP), s.service().IP(objects.ExternalIP)
	s.must(errors.Join(s.node.Own(routed.Alone()), s.node.Hold(held.Alone()), s.upstream.Serve(number)))
	flowsTo := func(addresses lab.Addrs) []flow {
		return s.startFlows(s.client, []lab.Target{lab.UDP.To(addresses[lab.IPv4], number), lab.UDP.To(addresses[lab.IPv6], number)})
	}
	s.start("--nodeport-addresses=0.0.0.0/0,::/0")
	toRouted, toHeld := flowsTo(routed), flowsTo(held)
	all := slices.Concat(toRouted, toHeld)
	s.wantFlows("before the Service", all, refusal)

	s.put(service.Backed()...)
	s.sync()
	for _, pod := range []*lab.Pod{s.a1, s.b1} {
		s.put(service.BackedBy(pod)...)
		s.sync()
		s.wantFlows("a new endpoint", all, answerOf(pod))
	}

	for _, address := range held.Alone() {
		s.run(s.node.Host, "ip", "address", "delete", address.String(), "dev", lab.Uplink)
	}
	s.wantFlows("the address has left the node", toHeld, onPurpose(answer{lab.Reached, s.upstream.Name, number}, answerOf(s.b1)))
}

// dialler connects again and again from one source port, and so always meets the same conntrack entry.
type dialler struct {
	name   string
	from   *lab.Host
	target lab.Target
	want   answer // once the Services have changed
}

var silence = answer{outcome: lab.Dropped}

// wantDialled waits until each dialler has had the answer that want gives for it.
func (s *stage) wantDialled(diallers []dialler, want func(dialler) answer) {
	s.t.Helper()
	errs := slices.Repeat([]error{errors.New("not dialled")}, len(diallers))
	harness.Eventually(s.t, func() error {
		var dials sync.WaitGroup
		for i, d := range diallers {
			if errs[i] == nil {
				continue
			}
			dials.Go(func() {
				errs[i] = nil
				if got := d.from.Probe(d.target, when(want(d) == silence, harness.Silence, 3*harness.Silence)); (answer{got.Outcome, got.Server, got.Port}) != want(d) {
					errs[i] = fmt.Errorf("%s: from %s to %s: %s, want %v", d.name, d.from, d.target, got, want(d))
				}
			})
		}
		dials.Wait()
		return errors.Join(errs...)
	})
}

// addRules gives a host a chain of another program's, until remove is called.
func (s *stage) addRules(host *lab.Host, hook string, rules ...string) (remove func()) {
	s.t.Helper()
	s.run(host, "nft", fmt.Sprintf("table inet other { chain other { type %s; %s; }; }", hook, strings.Join(rules, "; ")))
	return func() { s.run(host, "nft", "flush table inet other") }
}

func testUnansweredConnections(t *testing.T) {
	s := newStage(t)
	replaced, emptied, deleted, late, filled, diverted := s.service(), s.service(), s.service(), s.service(), s.service(), s.service()
	s.put(slices.Concat(replaced.BackedBy(s.a1), emptied.BackedBy(s.a1), deleted.BackedBy(s.a1), filled.Backed(), diverted.BackedBy(s.a1))...)
	s.start(clusterCIDR)
	var established []*lab.Conn
	for _, target := range s.targets(replaced, objects.ClusterIP) {
		conn, err := s.caller.Connect(target, lab.AnswerTimeout)
		s.must(err)
		defer conn.Close()
		established = append(established, conn)
	}

	sourcePort := uint16(20000)
	dial := func(name string, from *lab.Host, service *objects.Service, frontend objects.Frontend, want answer) (diallers []dialler) {
		for _, target := range s.targets(service, frontend) {
			sourcePort++
			target.SourcePort = sourcePort
			diallers = append(diallers, dialler{name, from, target, want})
		}
		return diallers
	}
	moving := slices.Concat(
		dial("the endpoint replaced", s.caller.Host, replaced, objects.ClusterIP, answerOf(s.b1)),
		dial("the endpoint replaced", s.client, replaced, objects.NodePort, answerOf(s.b1)),
		dial("the endpoint replaced", s.node.Host, replaced, objects.LoadBalancerIP, answerOf(s.b1)),
		dial("no endpoints", s.caller.Host, emptied, objects.ClusterIP, refusal),
		dial("the Service deleted", s.client, deleted, objects.ExternalIP, answer{lab.Reached, s.upstream.Name, objects.ServicePort}),
		dial("a new Service", s.client, late, objects.ExternalIP, answerOf(s.b1)),
	)
	if iptables() { // the other modes refuse these at first, which leaves no entry
		moving = append(moving, dial("the first endpoint", s.node.Host, filled, objects.ExternalIP, answerOf(s.b1))...)
	}
	staying := dial("another program's translation", s.client, diverted, objects.ExternalIP, answerOf(s.a2))

	const input = "filter hook input priority 0"
	var dropped, divert []string
	for family, ip := range []string{lab.IPv4: "ip", lab.IPv6: "ip6"} {
		dropped = append(dropped, fmt.Sprintf("%s daddr { %s, %s } drop", ip, late.IP(objects.ExternalIP)[family], filled.IP(objects.ExternalIP)[family]))
		divert = append(divert, fmt.Sprintf("%s daddr %s tcp dport %d dnat %[1]s to %[4]s",
			ip, diverted.IP(objects.ExternalIP)[family], objects.ServicePort, netip.AddrPortFrom(s.a2.IP[family], objects.PodPort)))
	}
	s.addRules(s.upstream, input, dropped...)
	stopDiverting := s.addRules(s.node.Host, "nat hook prerouting priority -190", divert...)
	reviveA1, reviveA2 := s.addRules(s.a1.Host, input, "meta l4proto tcp drop"), s.addRules(s.a2.Host, input, "meta l4proto tcp drop")
	s.wantDialled(slices.Concat(moving, staying), func(dialler) answer { return silence })
	stopDiverting() // so that only its entries still lead to a2

	s.put(slices.Concat(diverted.BackedBy(s.b1), replaced.BackedBy(s.b1), emptied.Backed(), late.BackedBy(s.b1), filled.BackedBy(s.b1))...)
	s.flush()
	s.Delete(deleted.Backed()...)
	s.AwaitSync()
	s.wantDialled(moving, func(d dialler) answer { return onPurpose(d.want, silence) })

	reviveA1()
	reviveA2()
	s.wantDialled(staying, func(d dialler) answer { return d.want })
	for _, conn := range established {
		if got := conn.Ask(lab.AnswerTimeout); got.Server != s.a1.Name {
			t.Errorf("an established connection to the removed endpoint: %s", got)
		}
	}
}
