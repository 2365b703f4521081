//go:build integration && fullkernel

package ipvs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	moby "github.com/moby/ipvs"
	"github.com/vishvananda/netlink"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab"
)

func expectDump(t *testing.T, family state.Family, want, when string) {
	t.Helper()
	if diff := cmp.Diff(want, dump(t, family)); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", when, diff)
	}
}

func expectServer(t *testing.T, k *kernel, socket state.Socket, want bool) {
	t.Helper()
	if _, exists, err := k.table.get(socket); exists != want || err != nil {
		t.Errorf("a server on %s exists: %v, %v; want %v", socket, exists, err, want)
	}
}

func expectBound(t *testing.T, k *kernel, addr netip.Addr, want bool) {
	t.Helper()
	if linkAddrs, err := k.addresses(); linkAddrs.has(addr) != want || err != nil {
		t.Errorf("%s is bound: %v, %v; want %v", addr, linkAddrs.has(addr), err, want)
	}
}

func expectRefusal(t *testing.T, b backend.Backend, name state.Name, text string) {
	t.Helper()
	err := b.Commit(t.Context())
	refusal, _ := errors.AsType[backend.Refusal](err)
	if len(refusal) != 1 {
		t.Fatalf("Commit: %v, for %v; want a refusal of %s", err, slices.Collect(maps.Keys(refusal)), name)
	}
	expectError(t, refusal[name], text)
}

func clusterSocketOf(service *state.Service) state.Socket {
	return service.Ports[0].Frontends[0].Socket
}

// giveNodeAddress puts an address on a link other than ours.
func giveNodeAddress(t *testing.T, addr netip.Addr) (takeAway func()) {
	lo, err := netlink.LinkByName("lo")
	must(t, err)
	must(t, netlink.AddrAdd(lo, hostAddr(addr)))
	return func() { must(t, netlink.AddrDel(lo, hostAddr(addr))) }
}

// leaveAsKubeProxy makes what kube-proxy would for some ClusterIPs and a NodePort.
func leaveAsKubeProxy(t *testing.T, k *kernel, nodePort state.Socket, sockets ...state.Socket) {
	must(t, netlink.LinkAdd(&netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: linkName}}))
	must(t, k.link.find())
	inventory := func(suffix string, kind ipset.Type, entry ipset.Entry) {
		set := ipset.Set{Name: kubeProxySetName(k.family, suffix), Type: kind, Family: k.family}
		must(t, errors.Join(k.sets.Create(set), k.sets.Add(set, []ipset.Entry{entry})))
	}
	addServer(t, k, nodePort)
	inventory("NODE-PORT-TCP", ipset.Ports, socketEntry(nodePort))
	inventory("NODE-PORT-LOCAL-SCTP-HASH", ipset.Sockets, socketEntry(nodePort))
	for _, socket := range sockets {
		addServer(t, k, socket)
		must(t, k.link.bind(socket.Addr))
		inventory("CLUSTER-IP", ipset.Sockets, socketEntry(socket))
	}
}

func inBothFamilies(t *testing.T, test func(*testing.T, *kernel)) {
	for _, family := range state.Families {
		t.Run(family.String(), func(t *testing.T) { backendtest.Inside(t, func() { test(t, byHand(t, family)) }) })
	}
}

func TestTakesOverOnlyOnceKubeProxyHasStopped(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, k *kernel) {
		node, services := backendtest.Node(k.family), backendtest.Uniform(k.family, 3, 2)
		kept, stale, excluded := clusterSocketOf(services[0]), clusterSocketOf(services[1]), clusterSocketOf(services[2])
		staleNodePort := state.Socket{Addr: node.Addr, Protocol: state.TCP, Port: 30000}
		giveNodeAddress(t, node.Addr)
		addForeign(t, k.family)
		leaveAsKubeProxy(t, k, staleNodePort, kept, stale, excluded)
		before, running := dump(t, k.family), true

		b, err := subject(Options{KubeProxyRunning: func() bool { return running }}).New(backendtest.Settings(k.family))
		must(t, err)
		defer b.Close()
		b.Stage(node, backendtest.Created(services[0]))
		if err := b.Commit(t.Context()); !errors.Is(err, ErrKubeProxyRunning) {
			t.Fatalf("Commit beside kube-proxy: %v", err)
		}
		expectDump(t, k.family, before, "while kube-proxy runs")

		running = false
		must(t, b.Commit(t.Context()))
		expectServer(t, k, stale, true)
		for range 2 {
			must(t, RemoveKubeProxy(t.Context(), k.family, []netip.Prefix{netip.PrefixFrom(excluded.Addr, excluded.Addr.BitLen())}))
		}
		backendtest.ExpectInSync(t, b, "after the takeover")
		for socket, want := range map[state.Socket]bool{stale: false, staleNodePort: false, excluded: true, foreignSocket(k.family): true} {
			expectServer(t, k, socket, want)
		}
		expectBound(t, k, stale.Addr, false)
		if after := dump(t, k.family); strings.Count(after, "set KUBE-") != 1 || !strings.Contains(after, "set KUBE-SRC-POLICY") {
			t.Errorf("kube-proxy's ipsets, and no others, should be gone:\n%s", after)
		}
	})
}

func TestLeavesItsServersToAKubeProxyThatHasJustStarted(t *testing.T) {
	backendtest.Inside(t, func() {
		k, node, service := byHand(t, state.IPv4), backendtest.Node(state.IPv4), backendtest.Victim(state.IPv4)
		b, _ := subject(Options{KubeProxyAbsent: func() bool { return true }}).Start(t, node, []*state.Service{service})
		// Its first sync has made an ipset, and has recorded nothing in it yet.
		must(t, k.sets.Create(ipset.Set{Name: kubeProxySetName(k.family, "CLUSTER-IP"), Type: ipset.Sockets, Family: k.family}))
		if found, err := HasKubeProxySets(k.family); !found || err != nil {
			t.Errorf("HasKubeProxySets = %v, %v", found, err)
		}
		b.Stage(node, []backend.Change{{Old: service}})
		if err := b.Commit(t.Context()); !errors.Is(err, ErrKubeProxyRunning) {
			t.Errorf("Commit beside kube-proxy: %v", err)
		}
		must(t, RemoveChains(t.Context(), k.family))
		if left := dump(t, k.family); strings.Contains(left, chainPrefix) {
			t.Errorf("our chains should be gone:\n%s", left)
		}
		expectServer(t, k, clusterSocketOf(service), true)
		expectBound(t, k, clusterSocketOf(service).Addr, true)
	})
}

func TestRemovalLeavesKubeProxyWhatItRecords(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, k *kernel) {
		node, services := backendtest.Node(k.family), backendtest.Uniform(k.family, 2, 0)
		giveNodeAddress(t, node.Addr)
		empty := dump(t, k.family)
		leaveAsKubeProxy(t, k, state.Socket{Addr: node.Addr, Protocol: state.TCP, Port: 30000}, clusterSocketOf(services[0]))
		before := dump(t, k.family)
		services[0] = backendtest.WithEndpoints(services[0], backendtest.SpareEndpoint(k.family, 99))
		subject(Options{}).Start(t, node, services)

		must(t, Remove(t.Context(), k.family))
		expectDump(t, k.family, before, "after going back to kube-proxy")
		must(t, RemoveKubeProxy(t.Context(), k.family, nil))
		expectDump(t, k.family, empty, "with both gone")
	})
}

func TestRefusesOnlyTheServiceAtFault(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, k *kernel) {
		node, services := backendtest.Node(k.family), backendtest.Uniform(k.family, 2, 1)
		addForeign(t, k.family)
		before := dump(t, k.family)
		b, _ := subject(Options{}).Start(t, node, nil)

		squatter, _ := exposed(services[0], state.ExternalIP, foreignSocket(k.family).Addr, 80)
		b.Stage(node, backendtest.Created(squatter, services[1]))
		expectRefusal(t, b, squatter.Name, "another program has a virtual server")

		unreachable := netip.MustParseAddrPort([...]string{"224.0.0.5:80", "[ff05::5]:80"}[k.family])
		multicast := backendtest.WithEndpoints(services[0], unreachable)
		b.Stage(node, []backend.Change{{Old: squatter, New: multicast}})
		expectRefusal(t, b, multicast.Name, unreachable.String())

		b.Stage(node, []backend.Change{{Old: multicast}})
		must(t, b.Commit(t.Context()))
		backendtest.ExpectInSync(t, b, "without the Service at fault")
		must(t, Remove(t.Context(), k.family))
		expectDump(t, k.family, before, "after removal")
	})
}

func TestFindsItsServersAfterTheRecordIsLost(t *testing.T) {
	backendtest.Inside(t, func() {
		k, node := byHand(t, state.IPv4), backendtest.Node(state.IPv4)
		service, socket := exposed(backendtest.Victim(state.IPv4), state.ExternalIP, outside, 80)
		subject(Options{}).Start(t, node, []*state.Service{service})
		backendtest.Command(t, "ipset", "flush")
		b, _ := subject(Options{}).Start(t, node, []*state.Service{service})
		b.Stage(node, []backend.Change{{Old: service}})
		must(t, b.Commit(t.Context()))
		expectServer(t, k, socket, false)
		expectBound(t, k, outside, false)
	})
}

func TestGivesWayToAnotherLink(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, k *kernel) {
		floating := foreignSocket(k.family).Addr
		service, socket := exposed(backendtest.Victim(k.family), state.LoadBalancerIP, floating, 80)
		takeAway := giveNodeAddress(t, floating)
		b, _ := subject(Options{}).Start(t, backendtest.Node(k.family), []*state.Service{service})
		expectBound(t, k, floating, false)
		// The kernel announces an IPv6 address only a little after adding it.
		follows := func(bound bool) {
			eventually(t.Context(), func() bool {
				b.(*Backend).AddressesChanged()
				must(t, b.Commit(t.Context()))
				linkAddrs, _ := k.addresses()
				return linkAddrs.has(floating) == bound
			})
			expectBound(t, k, floating, bound)
			expectServer(t, k, socket, true)
		}
		takeAway()
		follows(true)
		giveNodeAddress(t, floating)
		follows(false)
	})
}

func TestFamiliesShareTheLinkUntilBothAreRemoved(t *testing.T) {
	backendtest.Inside(t, func() {
		empty := dump(t, state.IPv6)
		subject(Options{}).Start(t, backendtest.Node(state.IPv4), []*state.Service{backendtest.Victim(state.IPv4)})
		b, _ := subject(Options{}).Start(t, backendtest.Node(state.IPv6), nil)
		must(t, Remove(t.Context(), state.IPv4))
		backendtest.ExpectInSync(t, b, "with the other family removed")
		must(t, Remove(t.Context(), state.IPv6))
		expectDump(t, state.IPv6, empty, "with both removed")
	})
}

func TestNoticesEachKindOfFlush(t *testing.T) {
	backendtest.Inside(t, func() {
		k := byHand(t, state.IPv4)
		b, _ := subject(Options{}).Start(t, backendtest.Node(state.IPv4), backendtest.Uniform(state.IPv4, 5, 1))
		for _, command := range []string{
			"", "ipset flush " + clusterIPs.in(k.family).Name, "ip address flush dev " + linkName,
			"ip link delete " + linkName, iptables(k.family) + " -t nat -F",
		} {
			if words := strings.Fields(command); command == "" {
				must(t, k.table.handle.Flush())
			} else {
				backendtest.Command(t, words[0], words[1:]...)
			}
			for _, want := range []bool{false, true} {
				if intact, err := b.Intact(t.Context()); intact != want || err != nil {
					t.Fatalf("after %q, Intact = %v, %v; want %v", command, intact, err, want)
				}
				if !want {
					_, err := b.ReadBack(t.Context(), backend.Repair)
					must(t, errors.Join(err, b.Commit(t.Context())))
				}
			}
		}
		backendtest.ExpectInSync(t, b, "after the repairs")

		next, err := subject(Options{}).New(backendtest.Settings(k.family))
		must(t, err)
		defer next.Close()
		for _, want := range []bool{true, false} {
			if intact, err := next.Intact(t.Context()); intact != want || err != nil {
				t.Errorf("before the first Commit, Intact = %v, %v; want %v", intact, err, want)
			}
			must(t, k.table.handle.Flush())
		}
	})
}

func TestPrepareChecksFirstAndThenOnlyTunesTheHost(t *testing.T) {
	backendtest.Inside(t, func() {
		before := dump(t, state.IPv4)
		options := Options{Variant: variant, Scheduler: "absent", TCPTimeout: 1234 * time.Second, UDPTimeout: 500 * time.Millisecond}
		expectTimeouts := func(want moby.Config) {
			t.Helper()
			if got, err := byHand(t, state.IPv4).table.handle.GetConfig(); err != nil || *got != want {
				t.Errorf("the timeouts are %+v, %v; want %+v", got, err, want)
			}
		}
		expectError(t, openAndClose(t, options), `this kernel has no IPVS scheduler "absent"`)
		expectTimeouts(moby.Config{TimeoutTCP: 15 * time.Minute, TimeoutTCPFin: 2 * time.Minute, TimeoutUDP: 5 * time.Minute})
		if value, err := host.Sysctl("net/ipv4/vs/conntrack").Get(); value != 0 || err != nil {
			t.Errorf("a sysctl was set to %d, %v", value, err)
		}

		options.Scheduler = "mh"
		must(t, openAndClose(t, options))
		expectTimeouts(moby.Config{TimeoutTCP: 1234 * time.Second, TimeoutTCPFin: 2 * time.Minute, TimeoutUDP: time.Second})
		expectDump(t, state.IPv4, before, "after the checks")
	})
}

func TestADrainedDestinationGoesEvenAfterARestart(t *testing.T) {
	backendtest.Inside(t, func() {
		k, node, victim := byHand(t, state.IPv4), backendtest.Node(state.IPv4), backendtest.Victim(state.IPv4)
		socket, old := clusterSocketOf(victim), netip.AddrPortFrom(node.Addr, 8080)
		expectDraining := func(want int, when string) {
			t.Helper()
			held, err := k.table.destinations(socket)
			must(t, err)
			if d := diffDestinations(state.TCP, held, victim.Ports[0].Cluster); len(d.draining) != want || len(d.orphans) > 0 {
				t.Fatalf("%s, the destinations are %+v", when, held)
			}
		}
		giveNodeAddress(t, node.Addr)
		listener, err := net.Listen("tcp", old.String())
		must(t, err)
		defer listener.Close()
		first := backendtest.WithEndpoints(victim, old)
		b, _ := subject(Options{}).Start(t, node, []*state.Service{first})
		conn, err := net.DialTimeout("tcp", socket.AddrPort().String(), time.Minute)
		must(t, err)
		defer conn.Close()

		b.Stage(node, []backend.Change{{Old: first, New: victim}})
		must(t, b.Commit(t.Context()))
		b, repaired := subject(Options{TCPTimeout: time.Second}).Start(t, node, []*state.Service{victim})
		if len(repaired) > 0 {
			t.Errorf("a restart found %v", repaired)
		}
		expectDraining(1, "while a connection lasts")

		// One more packet gives the connection the short timeout, and IPVS forgets it.
		_, err = conn.Write([]byte("."))
		must(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		must(t, lab.Poll(ctx, func() error {
			must(t, b.Commit(ctx))
			if held, err := k.table.destinations(socket); err != nil || len(held) > victim.Ports[0].Cluster.Len() {
				return errors.Join(err, fmt.Errorf("the destinations are %+v", held))
			}
			return nil
		}))
		expectDraining(0, "once it has ended")
	})
}
