//go:build integration

package conformance

import (
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func testHostFirewall(t *testing.T) {
	s := newStage(t)
	cluster, local := s.service(), s.service().ExternalLocal()
	s.put(cluster.BackedBy(s.a1, s.b1)...)
	s.put(local.BackedBy(s.a1)...)
	stranger := s.AddClient("stranger", s.node)
	s.start(clusterCIDR)
	for family, program := range iptablesPrograms {
		s.run(s.node.Host, program, "-w", "-P", "FORWARD", "DROP")
		s.run(s.node.Host, program, "-w", "-A", "INPUT", "-p", "tcp", "-s", stranger.IP[family].String(), "-j", "DROP")
	}

	// IPVS takes packets in and sends them out, so only replies are forwarded.
	masqueraded := when(nftables(), harness.Dropped, harness.Reaches(s.a1, s.b1))
	for _, frontend := range objects.Frontends {
		s.wantOutside("masqueraded connections are let through", cluster, frontend, masqueraded)
	}
	s.wantOutside("others are left to the policy", local, objects.NodePort, when(ipvs(), harness.Reaches(s.a1), harness.Dropped))
	s.wantInside("others are left to the policy", local, when(ipvs(), harness.Reaches(s.a1), harness.Dropped))
	s.want("so is traffic for no Service", s.client, harness.Dropped, tcpAt(s.a1.IP, objects.PodPort)...)

	s.want("the proxy's health port is not opened", stranger, harness.Dropped, tcpAt(s.node.IP, proxy.HealthPort)...)
	healthPort := uint16(local.Spec.HealthCheckNodePort)
	if nftables() {
		s.want("nor is a health-check node port", stranger, harness.Dropped, tcpAt(s.node.IP, healthPort)...)
	} else {
		for _, ip := range s.node.IP {
			harness.Eventually(t, func() error {
				_, err := stranger.GetOK(t.Context(), "http://"+netip.AddrPortFrom(ip, healthPort).String())
				return err
			})
		}
	}
	s.verify()
}

// A node that sees only the replies of a connection finds them invalid.
func testInvalidPackets(t *testing.T) {
	for name, liberal := range map[string]string{"Strict": "0", "Liberal": "1"} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t)
			s.run(s.node.Host, "sh", "-c", "echo "+liberal+" >/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal")
			s.must(s.client.Route(s.remote.PodRange, s.remote.Host))
			s.want("replies alone", s.client, when(iptables() && liberal == "0", harness.Dropped, harness.Reaches(s.b1)), tcpAt(s.b1.IP, objects.PodPort)...)
			s.want("both directions", s.caller.Host, harness.Reaches(s.b1).Kept(), tcpAt(s.b1.IP, objects.PodPort)...)
			s.start(clusterCIDR)
			s.verify()
		})
	}
}

// unallocated is the result for an address in the Service range that no Service
// has. Only an API server publishes that range.
func (s *stage) unallocated() harness.Want {
	return when(nftables() && hasAPIServer(), harness.Dropped, s.untouched())
}

func testUndefinedPortsAndAddresses(t *testing.T) {
	s := newStage(t)
	service := s.service()
	s.put(service.BackedBy(s.a1)...)
	// No Service address may lead to the node's own daemons.
	s.must(s.node.Serve(otherPort, objects.ServicePort))

	clusterIP := service.IP(objects.ClusterIP)
	for _, from := range []*lab.Host{s.caller.Host, s.client} {
		undefined := when(iptables(), s.untouched(), harness.Refused)
		s.want("a port that the Service lacks", from, undefined, tcpAt(clusterIP, otherPort)...)
		for _, ip := range clusterIP {
			s.want("a protocol that it lacks", from, undefined, lab.UDP.To(ip, objects.ServicePort))
		}
		for _, frontend := range []objects.Frontend{objects.ExternalIP, objects.LoadBalancerIP} {
			s.want("another port of its "+string(frontend), from, when(ipvs(), harness.Refused, s.untouched()), tcpAt(service.IP(frontend), otherPort)...)
		}
		s.want("an unallocated ClusterIP", from, s.unallocated(), s.targets(s.service(), objects.ClusterIP)...)
		s.want("the node's own port", from, harness.ReachesHost(s.node.Host).Kept(), tcpAt(s.node.IP, otherPort)...)
	}
	s.start(clusterCIDR)
	s.verify()
}
