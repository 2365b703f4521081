//go:build integration

package conformance

import (
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

var loopback = lab.Addrs{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()}

// families says for which of IPv4 and IPv6 something holds.
type families [2]bool

var both, neither, onlyIPv4, onlyIPv6 = families{true, true}, families{}, families{true, false}, families{false, true}

func testNodePortAddresses(t *testing.T) {
	const flag = "--nodeport-addresses="
	for name, c := range map[string]struct {
		flag           func(spare lab.Prefixes) string
		primary, spare families
		localhost      bool // in iptables mode, the only one that can
	}{
		"Unset":   {func(lab.Prefixes) string { return clusterCIDR }, both, when(nftables(), neither, both), true},
		"Primary": {func(lab.Prefixes) string { return flag + "primary" }, both, neither, false},
		"Listed":  {func(spare lab.Prefixes) string { return flag + spare.String() }, neither, both, false},
		// A family that the list does not mention is not restricted.
		"OneFamily":   {func(spare lab.Prefixes) string { return flag + spare[lab.IPv4].String() }, onlyIPv6, both, false},
		"AllAndNone":  {func(lab.Prefixes) string { return flag + "0.0.0.0/0,2001:db8:ffff::/64" }, onlyIPv4, onlyIPv4, true},
		"Loopback":    {func(spare lab.Prefixes) string { return flag + "127.0.0.0/8," + spare.String() }, neither, both, true},
		"NoLocalhost": {func(lab.Prefixes) string { return "--iptables-localhost-nodeports=false" }, both, when(nftables(), neither, both), false},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t)
			spare := s.spareAddress(s.node.Host)
			service := s.service().ExternalLocal()
			s.put(service.BackedBy(s.a1)...)
			answer := func(served bool) harness.Want { return when(served, harness.Reaches(s.a1), harness.Refused) }
			for _, family := range lab.Families {
				for _, from := range []*lab.Host{s.client, s.node.Host} {
					s.want("the node's IP", from, answer(c.primary[family]), service.Targets(objects.NodePort, s.node.IP[family])...)
					s.want("a spare address", from, answer(c.spare[family]), service.Targets(objects.NodePort, spare[family])...)
				}
				s.want("localhost", s.node.Host, answer(c.localhost && iptables() && family == lab.IPv4), service.Targets(objects.NodePort, loopback[family])...)
			}
			s.want("another host's port of that number", s.caller.Host, harness.Refused, tcpAt(s.remote.IP, uint16(service.Spec.Ports[0].NodePort))...)
			s.start(c.flag(spare.Alone()))
			s.verify()

			// The health check listens where NodePorts do.
			health := uint16(service.Spec.HealthCheckNodePort)
			s.wantListening(netip.AddrPortFrom(spare[lab.IPv4], health), c.spare[lab.IPv4])
			s.wantListening(s.node.Addr(health), c.primary[lab.IPv4])
		})
	}

	if !nftables() { // which looks at addresses again only once an hour
		t.Run("AddedLater", func(t *testing.T) {
			s := newStage(t)
			service := s.service()
			s.put(service.BackedBy(s.a1)...)
			s.start(flag + s.Lab.Fabric.String())
			for _, ip := range s.spareAddress(s.node.Host) {
				s.want("a new address", s.client, harness.Reaches(s.a1), service.Targets(objects.NodePort, ip)...)
			}
			s.sync()
			s.verify()
		})
	}
}

// Serving NodePorts on localhost makes the kernel accept loopback addresses
// from the wire, which must not open the node's loopback daemons to neighbours.
func testLoopbackGuard(t *testing.T) {
	s := newStage(t)
	service := s.service()
	s.put(service.BackedBy(s.a1)...)
	daemon := lab.TCP.To(loopback[lab.IPv4], otherPort)
	s.must(s.node.ServeAt(daemon.Protocol, daemon.Address))
	// Without a loopback address of its own, the client sends those to the node.
	s.run(s.client, "sh", "-ec", "ip address del 127.0.0.1/8 dev lo; echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet")

	s.want("the node's own processes", s.node.Host, harness.ReachesHost(s.node.Host), daemon)
	s.want("a neighbour", s.client, harness.Dropped, daemon)
	s.want("a neighbour's packets do arrive", s.client, when(iptables(), harness.Reaches(s.a1), harness.Dropped), service.Targets(objects.NodePort, loopback[lab.IPv4])...)
	s.start(clusterCIDR)
	s.verify()
}
