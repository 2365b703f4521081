//go:build integration && fullkernel

package ipvs

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	moby "github.com/moby/ipvs"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const daemonPort = 2222

func TestAnExternalIPOnAMachineLeavesItReachable(t *testing.T) {
	s := newStage(t)
	// The other node has no agent, so whatever is served is served by this one.
	other, client := s.AddNode("other"), s.AddClient("client", s.node)
	harness.Must(t, other.Serve(daemonPort))
	harness.Must(t, s.node.Serve(daemonPort))
	service := objects.NewService("web")
	service.Spec.ExternalIPs = slices.Concat(s.node.IP.Strings(), other.IP.Strings())

	// The API server does not stop an external IP from having a NodePort's number.
	nodePort := objects.NewService("node-port").NodePort()
	number := uint16(nodePort.Spec.Ports[0].NodePort)
	rival := objects.NewService("rival", objects.Port(lab.TCP, number, objects.PodPort))
	rival.Spec.ExternalIPs = s.node.IP.Strings()

	s.Apply(slices.Concat(service.BackedBy(s.a), nodePort.BackedBy(s.a), rival.BackedBy(s.b))...)
	s.start()
	checks := slices.Concat(
		inBothFamilies(client, s.node.IP, objects.ServicePort, harness.Reaches(s.a)),
		inBothFamilies(client, s.node.IP, daemonPort, harness.ReachesHost(s.node.Host)),
		inBothFamilies(client, s.node.IP, number, harness.Reaches(s.b)),
	)
	for _, from := range []*lab.Host{s.node.Host, s.caller.Host} {
		checks = slices.Concat(checks,
			inBothFamilies(from, other.IP, objects.ServicePort, harness.Reaches(s.a).MasqueradedBy(s.node)),
			inBothFamilies(from, other.IP, daemonPort, harness.ReachesHost(other.Host)))
	}
	s.ExpectAll(checks...)

	s.Delete(rival)
	s.ExpectAll(inBothFamilies(client, s.node.IP, number, harness.Reaches(s.a))...)
}

func TestSourceRangesHoldOnAnotherMachinesAddress(t *testing.T) {
	s := newStage(t)
	other := s.AddNode("other")
	harness.Must(t, other.Serve(objects.ServicePort))
	service := objects.NewService("web").LoadBalancer(s.caller.IP.Alone().Strings()...)
	for family := range service.Status.LoadBalancer.Ingress {
		service.Status.LoadBalancer.Ingress[family].IP = other.IP[family].String()
	}
	s.Apply(service.BackedBy(s.a)...)
	s.start()
	s.ExpectAll(slices.Concat(
		inBothFamilies(s.caller.Host, other.IP, objects.ServicePort, harness.Reaches(s.a)),
		inBothFamilies(s.b.Host, other.IP, objects.ServicePort, harness.Dropped),
		inBothFamilies(s.node.Host, other.IP, objects.ServicePort, harness.Dropped),
	)...)
}

func TestAnotherProgramsObjectsAreLeftAlone(t *testing.T) {
	s := newStage(t)
	theirs := lab.TCP.To(lab.ExternalRange.Nth(60000)[lab.IPv4], objects.ServicePort)
	s.run(s.node.Host, "ip", "address", "add", theirs.Address.Addr().String()+"/32", "dev", "lo")
	s.withIPVS(func(handle *moby.Handle) error {
		server := &moby.Service{
			AddressFamily: unix.AF_INET, Protocol: unix.IPPROTO_TCP, SchedName: "wlc", Netmask: 0xffffffff,
			Address: theirs.Address.Addr().AsSlice(), Port: theirs.Address.Port(),
		}
		if err := handle.NewService(server); err != nil {
			return err
		}
		return handle.NewDestination(server, &moby.Destination{Address: s.b.IP[lab.IPv4].AsSlice(), Port: objects.PodPort, Weight: 5})
	})
	s.run(s.node.Host, "ipset", "create", "theirs", "hash:ip")
	s.run(s.node.Host, "nft", "add table inet theirs; add chain inet theirs input")
	s.run(s.node.Host, "iptables-nft", "-t", "nat", "-N", "THEIRS")
	objectsNow := func() string {
		return s.run(s.node.Host, "sh", "-c", `awk '{print $1, $2, $3, $4}' /proc/net/ip_vs; ipset list -n; nft list table inet theirs;
			ip -brief address | cut -d ' ' -f 1; iptables-nft-save | grep -e '^-A' -e ' - '; ip6tables-nft-save | grep -e '^-A' -e ' - '; true`)
	}
	before := objectsNow()

	// One Service even asks for that very socket.
	service, squatter := objects.NewService("web").LoadBalancer(), objects.NewService("squatter")
	squatter.Spec.ExternalIPs = []string{theirs.Address.Addr().String()}
	s.Apply(slices.Concat(service.BackedBy(s.a), squatter.BackedBy(s.a))...)
	agent := s.start()
	s.ExpectAll(
		harness.Check{From: s.caller.Host, To: service.Target(lab.IPv4), Want: harness.Reaches(s.a)},
		harness.Check{From: s.caller.Host, To: theirs, Want: harness.Reaches(s.b)})
	if log := agent.Log(); !strings.Contains(log, "another program has a virtual server") {
		t.Errorf("the agent did not say why it refused a Service:\n%s", log)
	}
	s.Delete(squatter)
	s.Apply(service.BackedBy(s.b)...)
	harness.Must(t, agent.Restart())
	s.AwaitSync()
	harness.Must(t, agent.Stop())

	// An agent in another mode removes this one's objects.
	s.StartProxyAs(harness.Switchyard, proxy.NFTables, s.node)
	s.AwaitSync()
	harness.Eventually(t, func() error {
		if after := objectsNow(); after != before {
			return fmt.Errorf("before IPVS mode there was\n%s\n\nand after it\n%s", before, after)
		}
		return nil
	})
	s.Expect(s.caller.Host, theirs, harness.Reaches(s.b))
}

func (s *stage) withIPVS(use func(*moby.Handle) error) {
	s.t.Helper()
	harness.Must(s.t, s.node.Net.Do(func() error {
		handle, err := moby.New("")
		if err != nil {
			return err
		}
		defer handle.Close()
		return use(handle)
	}))
}
