//go:build integration

package node

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// No other change follows a step, so nothing but the step can move the flow.
func TestAUDPSocketThatNeverPausesFollowsEachStep(t *testing.T) {
	s := newStage(t)
	s.start()
	service := objects.NewService("dns", udpPort).NodePort()
	flows := s.startFlows(service)
	flows.await(2, func(lab.Result) bool { return true })
	for _, pod := range []*lab.Pod{s.a, s.b} {
		s.Apply(service.Backed()...)
		flows.await(2, func(result lab.Result) bool { return result.Outcome == lab.Refused })
		s.Apply(service.BackedBy(pod)...)
		flows.reaches(pod)
	}
}

func TestTheRetryOfAFailedWriteAlsoMovesUDPFlows(t *testing.T) {
	s := newStage(t)
	service := objects.NewService("dns", udpPort).NodePort()
	s.Apply(service.BackedBy(s.a)...)
	s.startBlockable()
	flows := s.startFlows(service)
	flows.reaches(s.a)

	unblock := s.blockWrites()
	s.applyInVain(service.BackedBy(s.b)...)
	if status := s.fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_FAILING); status.GetError() == "" {
		t.Errorf("the failure has no cause: %v", status)
	}
	unblock()
	flows.reaches(s.b)
	s.expect(service, harness.Reaches(s.b))
	s.fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
}

func TestCleaningUpAmongManyUnrelatedFlows(t *testing.T) {
	// Holding the entries would take some hundreds of bytes for each.
	const allowedGrowthKiB = 12 << 10
	s := newStage(t)
	dns, web := objects.NewService("dns", udpPort).NodePort(), objects.NewService("web")
	s.Apply(dns.BackedBy(s.a)...)
	agent := s.start()
	flows, pods := s.startFlows(dns), []*lab.Pod{s.b, s.a}
	replace := func(times int) {
		for i := range times {
			pod := pods[i%2]
			s.Apply(append(dns.BackedBy(pod), web.BackedBy(pod)...)...)
			s.expect(web, harness.Reaches(pod))
			flows.reaches(pod)
		}
	}
	replace(2)
	before := s.peakKiB(agent)

	sink := s.AddHost("sink").IP[lab.IPv4]
	s.openFlows(sink, size.unrelatedFlows)
	replace(size.replacements)

	after := s.peakKiB(agent)
	t.Logf("the agent's peak memory went from %d to %d KiB", before, after)
	if after-before > allowedGrowthKiB {
		t.Errorf("it should have grown by no more than %d KiB", allowedGrowthKiB)
	}
	if left := s.countFlows(sink); left != size.unrelatedFlows {
		t.Errorf("%d of %d unrelated flows are left", left, size.unrelatedFlows)
	}
}

// openFlows makes UDP entries in the node's conntrack table that last an hour.
func (s *stage) openFlows(to netip.Addr, count int) {
	s.t.Helper()
	const portsPerSocket = 50_000
	s.run("sh", "-c", "echo 3600 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout")
	for first := 0; first < count; first += portsPerSocket {
		socket, err := s.node.Net.ListenPacket("udp4", ":0")
		s.must(err)
		s.t.Cleanup(func() { socket.Close() })
		for port := range min(portsPerSocket, count-first) {
			_, err := socket.(*net.UDPConn).WriteToUDPAddrPort(nil, netip.AddrPortFrom(to, uint16(port+1)))
			s.must(err)
		}
	}
}

func (s *stage) countFlows(to netip.Addr) (count int) {
	s.t.Helper()
	s.must(s.node.Net.Do(func() error {
		flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
		for _, flow := range flows {
			if flow.Forward.DstIP.Equal(to.AsSlice()) {
				count++
			}
		}
		return err
	}))
	return count
}

func (s *stage) peakKiB(process *lab.Process) (peak int) {
	s.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", process.PID()))
	s.must(err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &peak)
	s.must(err)
	return peak
}
