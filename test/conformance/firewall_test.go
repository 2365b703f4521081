//go:build integration

package conformance

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

var iptablesPrograms = [...]string{lab.IPv4: "iptables", lab.IPv6: "ip6tables"}

// Source ranges hold whatever other programs' rules do first.
func testSourceRangesAmongOtherRules(t *testing.T) {
	s := newStage(t)
	friend := s.spareAddress(s.client)
	guarded := func() *objects.Service { return s.service().LoadBalancer(friend.Alone().Strings()...) }
	redirected, accepted, onHost := guarded(), guarded(), guarded()
	s.put(redirected.BackedBy(s.a1)...)
	s.put(accepted.BackedBy(s.a1)...)

	// This endpoint is at the frontend itself, so translating a packet changes nothing in it.
	held := onHost.IP(objects.LoadBalancerIP)
	s.must(s.node.Hold(held.Alone()))
	s.must(s.node.Serve(objects.ServicePort))
	onHost.Spec.Ports[0] = objects.Port(lab.TCP, objects.ServicePort, objects.ServicePort)
	s.put(onHost.LoadBalancer(friend.Alone().Strings()...).Backed(objects.Endpoint{IP: held, Node: s.node.Name})...)
	s.start(clusterCIDR)

	for family, program := range iptablesPrograms {
		s.run(s.node.Host, program, "-w", "-t", "nat", "-I", "PREROUTING", "-p", "tcp", "-d", redirected.IP(objects.LoadBalancerIP)[family].String(),
			"-j", "DNAT", "--to-destination", netip.AddrPortFrom(s.a2.IP[family], objects.PodPort).String())
		for _, place := range [][2]string{{"filter", "INPUT"}, {"filter", "FORWARD"}, {"mangle", "PREROUTING"}} {
			s.run(s.node.Host, program, "-w", "-t", place[0], "-I", place[1], "-d", accepted.IP(objects.LoadBalancerIP)[family].String(), "-j", "ACCEPT")
		}
	}
	s.wantOutside("translated ahead of the proxy", redirected, objects.LoadBalancerIP,
		when(nftables(), harness.Dropped, onPurpose(harness.Dropped, harness.Reaches(s.a2))))
	s.wantOutside("accepted ahead of the proxy", accepted, objects.LoadBalancerIP,
		when(nftables(), harness.Dropped, onPurpose(harness.Dropped, when(ipvs(), harness.Reaches(s.a1), s.untouched()))))
	s.want("accepted and admitted", s.client, harness.Reaches(s.a1), dialledFrom(friend, s.targets(accepted, objects.LoadBalancerIP))...)
	s.wantOutside("an endpoint at the frontend", onHost, objects.LoadBalancerIP, harness.Dropped)
	s.want("an endpoint at the frontend", s.client, when(iptables(), onPurpose(harness.ReachesHost(s.node.Host), harness.Dropped), harness.ReachesHost(s.node.Host)),
		dialledFrom(friend, s.targets(onHost, objects.LoadBalancerIP))...)
	s.verify()
}

// A flow that gets no reply, such as one of logs, keeps its translation and never counts as established.
func testOneWayFlowsFollowSourceRanges(t *testing.T) {
	const silentPort = 5140
	s := newStage(t)
	stranger := s.spareAddress(s.client)
	logs := s.service(objects.Port(lab.UDP, objects.ServicePort, silentPort)).LoadBalancer(s.client.IP.Alone().Strings()...)
	s.put(logs.BackedBy(s.a1)...)
	sink, err := s.a1.Net.ListenPacket("udp", fmt.Sprint(":", silentPort))
	s.must(err)
	defer sink.Close()
	s.start(clusterCIDR)

	var flows []net.Conn
	beginFlows := func() {
		flows = nil
		for _, target := range s.targets(logs, objects.LoadBalancerIP) {
			flow, err := s.client.Net.Dial(t.Context(), "udp", target.Address.String())
			s.must(err)
			t.Cleanup(func() { flow.Close() })
			flows = append(flows, flow)
		}
	}
	arrives := func(flow net.Conn, wait time.Duration) bool {
		sent, received := time.Now().String(), make([]byte, 100)
		_, err := flow.Write([]byte(sent))
		s.must(errors.Join(err, sink.SetReadDeadline(time.Now().Add(wait))))
		for {
			n, _, err := sink.ReadFrom(received)
			if errors.Is(err, os.ErrDeadlineExceeded) {
				return false
			}
			s.must(err)
			if string(received[:n]) == sent {
				return true
			}
		}
	}
	expect := func(when string, want bool) {
		for _, flow := range flows {
			harness.Eventually(t, func() error {
				if got := arrives(flow, harness.Silence); got != want {
					return fmt.Errorf("%s, a datagram to %s arrives: %t", when, flow.RemoteAddr(), got)
				}
				return nil
			})
		}
	}
	beginFlows()
	expect("while its source is admitted", true)
	s.put(logs.LoadBalancer(stranger.Alone().Strings()...))
	s.sync()
	expect("once its source is shut out", when(iptables(), onPurpose(false, true), false))
	if options.Proxy != harness.Switchyard && !nftables() {
		return // kube-proxy keeps the entries of the flows below
	}

	// These rules let a packet that is shut out leave the node, so the kernel remembers its flow.
	for family, program := range iptablesPrograms {
		for _, place := range [][2]string{{"filter", "FORWARD"}, {"mangle", "PREROUTING"}} {
			s.run(s.node.Host, program, "-w", "-t", place[0], "-I", place[1], "-s", s.client.IP[family].String(), "-j", "ACCEPT")
		}
	}
	beginFlows()
	expect("if it begins while its source is shut out", false)
	s.put(logs.LoadBalancer(s.client.IP.Alone().Strings()...))
	s.sync()
	expect("once its source is admitted again", true)
}

// Many CNIs take pods' addresses from elsewhere than the Node's pod range.
func testHairpinWithoutANodeName(t *testing.T) {
	s := newStage(t)
	node := objects.Node(s.node, "")
	node.Spec.PodCIDR, node.Spec.PodCIDRs = "", nil
	s.Delete(node)
	service := s.service()
	s.put(node)
	s.put(service.Backed(objects.Endpoint{IP: s.a1.IP})...)
	s.want("its own Service", s.a1.Host, when(ipvs(), onPurpose(harness.Reaches(s.a1), harness.Dropped), harness.Reaches(s.a1)), s.targets(service, objects.ClusterIP)...)
	s.wantInside("another pod", service, harness.Reaches(s.a1).Kept())
	s.start(clusterCIDR)
	s.verify()
}
