//go:build integration

package nftables

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab"
)

const (
	timeout = 10 * time.Second
	// silence is how long a probe waits when it expects no answer.
	silence = 300 * time.Millisecond

	servicePort = 80
	nodePort    = 30081
	// firstPort is the first of the ports on which each pod serves. Endpoints
	// differ by port, so that two pods make as many as a test needs.
	firstPort = 8000
	portCount = 100
)

// testbed is a node that runs a Backend, with one pod, a second node with
// another, and a client outside. It forwards one Service, over TCP and UDP.
type testbed struct {
	*testing.T
	family        state.Family
	node          *lab.Node
	local, remote *lab.Pod
	outside       *lab.Host

	backend  backend.Backend
	nodeInfo backend.Node
	service  *state.Service
}

func onTestbed(t *testing.T, test func(*testbed)) {
	for _, family := range state.Families {
		t.Run(family.String(), func(t *testing.T) {
			l, err := lab.New()
			must(t, err)
			defer l.Close()
			ports := make([]uint16, portCount)
			for i := range ports {
				ports[i] = firstPort + uint16(i)
			}
			s := &testbed{T: t, family: family}
			s.node, err = l.AddNode("node")
			must(t, err)
			other, err := l.AddNode("other")
			must(t, err)
			s.local, err = s.node.AddPod("local", ports...)
			must(t, err)
			s.remote, err = other.AddPod("remote", ports...)
			must(t, err)
			s.outside, err = l.AddHost("outside")
			must(t, err)
			must(t, s.outside.RouteVia(s.node.Host))
			s.nodeInfo = backend.Node{
				Addr: s.node.IP[family], PodCIDR: s.node.PodRange[family], Pods: backend.PodDetector{CIDR: lab.PodRange[family]},
				NodePortAddrs: []netip.Addr{s.node.IP[family]}, ServiceCIDRs: []netip.Prefix{lab.ServiceRange[family]},
			}
			s.service = s.build(nil, nil)
			s.restart()
			test(s)
		})
	}
}

func (s *testbed) restart() {
	if s.backend != nil {
		must(s, s.backend.Close())
	}
	must(s, s.node.Net.Do(func() error {
		s.backend, _ = subject.Start(s, s.nodeInfo, []*state.Service{s.service})
		return nil
	}))
}

// on returns a pod's first endpoints.
func (s *testbed) on(pod *lab.Pod, count int) (list []netip.AddrPort) {
	for i := range count {
		list = append(list, netip.AddrPortFrom(pod.IP[s.family], firstPort+uint16(i)))
	}
	return list
}

func (s *testbed) build(list []netip.AddrPort, adjust func(*state.Service)) *state.Service {
	service := &state.Service{Name: "test/web", Addresses: state.Addresses{
		ClusterIP: lab.ServiceRange.Nth(5)[s.family], LoadBalancerIPs: []netip.Addr{lab.LoadBalancerRange.Nth(6)[s.family]},
	}}
	if adjust != nil {
		adjust(service)
	}
	local := slices.DeleteFunc(slices.Clone(list), func(e netip.AddrPort) bool { return e.Addr() != s.local.IP[s.family] })
	for _, protocol := range []state.Protocol{state.TCP, state.UDP} {
		service.Ports = append(service.Ports, state.Port{
			Name: protocol.String(), Protocol: protocol, Cluster: sorted.Of(slices.Clone(list)...), Local: sorted.Of(local...),
			Frontends: slices.Collect(service.Frontends(state.PortSpec{Protocol: protocol, Port: servicePort, NodePort: nodePort})),
		})
	}
	return service
}

func (s *testbed) serve(list []netip.AddrPort, adjust func(*state.Service)) {
	old := s.service
	s.service = s.build(list, adjust)
	s.backend.Stage(s.nodeInfo, []backend.Change{{Old: old, New: s.service}})
	must(s, s.backend.Commit(s.Context()))
}

func (s *testbed) clusterIP(p lab.Protocol) lab.Target { return p.To(s.service.ClusterIP, servicePort) }
func (s *testbed) nodePort(p lab.Protocol) lab.Target  { return p.To(s.nodeInfo.Addr, nodePort) }
func (s *testbed) balancer(p lab.Protocol) lab.Target {
	return p.To(s.service.LoadBalancerIPs[0], servicePort)
}

// reach returns the endpoint that answers.
func (s *testbed) reach(from *lab.Host, target lab.Target) netip.AddrPort {
	s.Helper()
	result := from.Probe(target, timeout)
	must(s, result.Err)
	pod := map[string]*lab.Pod{s.local.Name: s.local, s.remote.Name: s.remote}[result.Server]
	return netip.AddrPortFrom(pod.IP[s.family], result.Port)
}

// expect takes "refused", "dropped", or a pod's name and then "kept" or "masqueraded".
func (s *testbed) expect(from *lab.Host, target lab.Target, want string) {
	s.Helper()
	wait := timeout
	if want == string(lab.Dropped) {
		wait = silence
	}
	result := from.Probe(target, wait)
	got := string(result.Outcome)
	if result.Outcome == lab.Reached {
		got = result.Server + map[bool]string{true: " kept", false: " masqueraded"}[result.Source.Addr() == from.IP[s.family]]
	}
	if got != want {
		s.Errorf("from %s to %s: %s (%s), want %s", from, target, got, result, want)
	}
}

func externalLocal(service *state.Service) { service.ExternalLocal = true }
func sticky(service *state.Service)        { service.Affinity = time.Hour }

func TestPoliciesChooseEndpointAndSource(t *testing.T) {
	onTestbed(t, func(s *testbed) {
		pod := s.local.Host
		for _, target := range []lab.Target{s.clusterIP(lab.TCP), s.nodePort(lab.UDP), s.balancer(lab.TCP)} {
			s.expect(pod, target, "refused")
		}
		s.expect(s.node.Host, s.balancer(lab.TCP), "refused")

		s.serve(s.on(s.remote, 1), nil)
		s.expect(pod, s.clusterIP(lab.TCP), "remote kept")
		s.expect(s.outside, s.clusterIP(lab.UDP), "remote masqueraded")
		s.expect(s.outside, s.nodePort(lab.TCP), "remote masqueraded")
		s.expect(pod, s.balancer(lab.TCP), "remote masqueraded")
		s.expect(s.outside, lab.TCP.To(s.service.ClusterIP, servicePort+1), "refused")
		s.expect(pod, lab.TCP.To(s.node.Gateway[s.family], nodePort), "refused")

		s.serve(s.on(s.remote, 1), externalLocal)
		s.expect(pod, s.balancer(lab.TCP), "remote kept")
		s.expect(s.outside, s.nodePort(lab.TCP), "dropped")
		if got := s.reach(s.node.Host, s.balancer(lab.TCP)); got != s.on(s.remote, 1)[0] {
			t.Errorf("the node reached %s", got)
		}

		s.serve(append(s.on(s.local, 1), s.on(s.remote, 15)...), func(service *state.Service) {
			service.ExternalLocal, service.InternalLocal = true, true
		})
		s.expect(s.outside, s.nodePort(lab.TCP), "local kept")
		s.expect(s.outside, s.balancer(lab.UDP), "local kept")
		s.expect(pod, s.clusterIP(lab.TCP), "local masqueraded")

		s.serve(s.on(s.remote, 1), func(service *state.Service) {
			service.Restricted, service.SourceRanges = true, []netip.Prefix{s.outside.IP.Alone()[s.family]}
		})
		s.expect(s.outside, s.balancer(lab.TCP), "remote masqueraded")
		s.expect(pod, s.balancer(lab.TCP), "dropped")
		s.expect(pod, s.nodePort(lab.TCP), "remote masqueraded")
	})
}

func TestEveryEndpointGetsItsShare(t *testing.T) {
	onTestbed(t, func(s *testbed) {
		for _, count := range []int{2, 3, 9, 16, 17, 33, 5} {
			s.serve(s.on(s.remote, count), nil)
			const share = 100
			tally := map[netip.AddrPort]int{}
			for range share * count / 2 {
				tally[s.reach(s.local.Host, s.clusterIP(lab.TCP))]++
				tally[s.reach(s.local.Host, s.nodePort(lab.TCP))]++
			}
			// Six standard deviations.
			counts := slices.Sorted(maps.Values(tally))
			if len(tally) != count || counts[0] < share-60 || counts[count-1] > share+60 {
				t.Errorf("%d endpoints got %v connections", count, counts)
			}
		}
	})
}

func TestRepeatedDrawsAreNearlyFair(t *testing.T) {
	// skew is the part of its share that the last endpoint loses to draws that leave it out.
	skew := func(count int, draws []uint32) float64 {
		unserved := 1.0
		for _, slots := range draws {
			if int(slots) < count {
				break
			}
			unserved *= 1 - float64(count)/float64(slots)
		}
		return unserved
	}
	for count := 1; count <= 1_000_000; count += 1 + count/5000 {
		draws := smallDraws
		for _, tier := range tiers {
			if count > int(tier) {
				draws = tierDraws(tier)
			}
		}
		withAffinity := affinityDraws(1 << kindOf(nil, count, 0).slotBits)
		if lost := max(skew(count, draws), skew(count, withAffinity)); lost > 0.002 || int(draws[0]) < count {
			t.Errorf("among %d endpoints the last loses %.2f%% of its share, in draws from %v", count, 100*lost, draws)
		}
	}
}

func TestNoConnectionFailsDuringChanges(t *testing.T) {
	onTestbed(t, func(s *testbed) {
		s.serve(s.on(s.local, 1), nil)
		// UDP sends nothing twice, so one packet that goes astray is a failure.
		var streams []*lab.Traffic
		for _, target := range []lab.Target{s.clusterIP(lab.UDP), s.nodePort(lab.UDP), s.balancer(lab.UDP), s.clusterIP(lab.TCP)} {
			streams = append(streams, s.outside.StartTraffic(target, 100*time.Microsecond))
		}
		random := rand.New(rand.NewPCG(1, uint64(s.family)))
		for change := range 1000 {
			pool := append(s.on(s.local, portCount), s.on(s.remote, portCount)...)
			random.Shuffle(len(pool), func(i, j int) { pool[i], pool[j] = pool[j], pool[i] })
			count := []int{1, 1, 1, 2, 3, 8, 16, 17, 40, 70}[random.IntN(10)]
			s.serve(pool[:count], func(service *state.Service) {
				if change%20 > 14 {
					sticky(service)
				}
				if addr := s.outside.IP[s.family]; change%7 > 2 {
					service.Restricted = true
					service.SourceRanges = []netip.Prefix{netip.PrefixFrom(addr, addr.BitLen()-random.IntN(12)).Masked()}
				}
			})
			// Let the traffic keep pace, however the processors are shared.
			must(t, lab.Poll(t.Context(), func() error {
				if tally := streams[0].Tally(); tally.Sent < 2*change && tally.Failed == 0 {
					return fmt.Errorf("only %d probes were sent", tally.Sent)
				}
				return nil
			}))
		}
		for _, stream := range streams {
			tally := stream.Stop()
			t.Log(tally)
			if tally.Failed > 0 || len(tally.Reached) != 2 {
				t.Errorf("want both pods reached and no failure: %s", tally)
			}
		}
	})
}

func TestAffinityFollowsTheEndpoint(t *testing.T) {
	onTestbed(t, func(s *testbed) {
		all := s.on(s.remote, portCount)
		var chosen netip.AddrPort
		expectChosen := func(when string) {
			t.Helper()
			for range 5 {
				for _, target := range []lab.Target{s.clusterIP(lab.TCP), s.nodePort(lab.TCP), s.balancer(lab.TCP)} {
					if got := s.reach(s.outside, target); got != chosen {
						t.Fatalf("%s: %s led to %s, not %s", when, target, got, chosen)
					}
				}
			}
		}
		without := func(list []netip.AddrPort, e netip.AddrPort) []netip.AddrPort {
			return slices.DeleteFunc(slices.Clone(list), func(other netip.AddrPort) bool { return other == e })
		}

		s.serve(all[:8], sticky)
		chosen = s.reach(s.outside, s.clusterIP(lab.TCP))
		expectChosen("at first")
		for _, count := range []int{3, 99, 40, 7} {
			s.serve(append(without(all, chosen)[99-count:], chosen), sticky)
			expectChosen(fmt.Sprint("among ", count, " others"))
			s.restart()
			expectChosen(fmt.Sprint("after a restart among ", count, " others"))
		}

		must(t, s.node.Net.Do(func() error {
			nft(t, s.family, "flush ruleset\n"+nft(t, s.family, "list ruleset"))
			return nil
		}))
		expectChosen("after the rule set was saved and loaded")

		// Whichever comes first in the rules, an endpoint that returns takes nobody back.
		s.serve(append(without(all[:2], chosen), chosen), sticky)
		for range 4 {
			list, left := s.service.Ports[0].Cluster.Slice(), chosen
			s.serve(without(list, left), sticky)
			if chosen = s.reach(s.outside, s.clusterIP(lab.TCP)); chosen == left {
				t.Fatalf("%s still answers", left)
			}
			s.serve(list, sticky)
			expectChosen("after its first endpoint came back")
		}
	})
}

func TestSourceRangesOfEveryLengthAdmitOnlyTheirSources(t *testing.T) {
	onTestbed(t, func(s *testbed) {
		source := s.outside.IP[s.family]
		serveOnly := func(addr netip.Addr, length int) {
			s.serve(s.on(s.remote, 1), func(service *state.Service) {
				service.Restricted, service.SourceRanges = true, []netip.Prefix{netip.PrefixFrom(addr, length).Masked()}
			})
		}
		for length := 1; length <= source.BitLen(); length++ {
			serveOnly(source, length)
			s.expect(s.outside, s.balancer(lab.TCP), "remote masqueraded")
		}
		// Each of these ranges is the neighbour of one that has the source.
		for _, length := range []int{1, 13, source.BitLen() - 8, source.BitLen()} {
			raw := source.AsSlice()
			raw[(length-1)/8] ^= 0x80 >> ((length - 1) % 8)
			neighbour, _ := netip.AddrFromSlice(raw)
			serveOnly(neighbour, length)
			s.expect(s.outside, s.balancer(lab.TCP), "dropped")
		}
	})
}

func TestAffinityLeavesNoNumberInAPacketsPriority(t *testing.T) {
	onTestbed(t, func(s *testbed) {
		s.serve(s.on(s.remote, 3), sticky)
		inNode := func(script string) (out string) {
			must(t, s.node.Net.Do(func() error {
				out = nft(t, s.family, script)
				return nil
			}))
			return out
		}
		inNode(`table $ip watch { chain last { type filter hook postrouting priority 200; tcp flags syn meta priority none counter; }; }`)
		s.reach(s.node.Host, s.clusterIP(lab.TCP))
		if listing := inNode("list table $ip watch"); !strings.Contains(listing, "packets 1 ") {
			t.Errorf("the first packet left with a priority:\n%s", listing)
		}
	})
}

func TestAffinitySpreadsNewClients(t *testing.T) {
	onTestbed(t, func(s *testbed) {
		for _, count := range []int{4, 40} {
			s.serve(s.on(s.remote, count), sticky)
			tally := map[netip.AddrPort]int{}
			const share = 100
			for range share * count {
				tally[s.reach(s.local.Host, s.clusterIP(lab.TCP))]++
				forget(s.T, s.backend.(*Backend))
			}
			if counts := slices.Sorted(maps.Values(tally)); len(tally) != count || counts[0] < share-60 || counts[count-1] > share+60 {
				t.Errorf("%d endpoints got %v clients", count, counts)
			}
		}
	})
}

// forget empties the set of remembered clients.
func forget(t *testing.T, b *Backend) {
	b.writer.message(unix.NFT_MSG_DELSETELEM, 0, object{})
	b.writer.String(unix.NFTA_SET_ELEM_LIST_SET, clients.name)
	must(t, b.writer.flush())
}
