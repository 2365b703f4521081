package ipvs

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func modelOf(node backend.Node, services ...*state.Service) *model {
	m := newModel()
	m.stage(node, backendtest.Created(services...))
	return m
}

// describeServer gives all that the kernel holds of a server.
func describeServer(s *server) string {
	if s == nil {
		return "none"
	}
	return fmt.Sprint(s.service.Affinity, s.targets())
}

func describe(m *model) (lines []string) {
	for socket, s := range m.servers {
		lines = append(lines, fmt.Sprint(socket, s.service.Name, describeServer(s)))
	}
	for r := range roleCount {
		for entry := range m.sets[r].All() {
			lines = append(lines, fmt.Sprint(roles[r].name, entry, m.usersOf(member{r, entry})))
		}
	}
	for addr := range m.bound.All() {
		lines = append(lines, addr.String())
	}
	for socket, d := range m.detours {
		lines = append(lines, fmt.Sprint(socket, d))
	}
	slices.Sort(lines)
	return lines
}

func TestEditsGiveTheModelOfAFreshStart(t *testing.T) {
	for seed := range uint64(6) {
		g := backendtest.NewGenerator(seed, state.Families[seed%2])
		m := modelOf(g.Node(), g.Services()...)
		for round := range 60 {
			before := maps.Clone(m.servers)
			clear(m.dirty)
			m.stage(g.Edit())
			if diff := cmp.Diff(describe(modelOf(g.Node(), g.Services()...)), describe(m)); diff != "" {
				t.Fatalf("seed %d, round %d (-fresh +edited):\n%s", seed, round, diff)
			}
			for _, servers := range []map[state.Socket]*server{before, m.servers} {
				for socket := range servers {
					if changed := describeServer(before[socket]) != describeServer(m.servers[socket]); changed != m.dirty.has(socket) {
						t.Fatalf("seed %d, round %d: %s changed: %v; will be written: %v", seed, round, socket, changed, !changed)
					}
				}
			}
		}
	}
}

// exposed returns a Service with one more frontend on its only port.
func exposed(service *state.Service, kind state.FrontendKind, addr netip.Addr, port uint16) (*state.Service, state.Socket) {
	service = backendtest.WithEndpoints(service, service.Ports[0].Cluster.Slice()...)
	socket := state.Socket{Addr: addr, Protocol: state.TCP, Port: port}
	service.Ports[0].Frontends = append(slices.Clone(service.Ports[0].Frontends), state.Frontend{Kind: kind, Socket: socket})
	return service, socket
}

var outside = netip.MustParseAddr("198.51.100.7")

func TestAnExternalIPBeatsANodePortUntilItGoes(t *testing.T) {
	node, plain := backendtest.Node(state.IPv4), backendtest.Uniform(state.IPv4, 2, 1)
	nodePort, _ := exposed(plain[0], state.NodePort, netip.IPv4Unspecified(), 30000)
	external, socket := exposed(plain[1], state.ExternalIP, node.Addr, 30000)
	for _, order := range [][]*state.Service{{nodePort, external}, {external, nodePort}} {
		m := modelOf(node, order[0])
		m.stage(node, backendtest.Created(order[1]))
		if users := m.usersOf(member{ownServers, socketEntry(socket)}); m.servers[socket].service != external || len(users) != 1 {
			t.Fatalf("%s is served for %s and recorded for %v", socket, m.servers[socket].service.Name, users)
		}
		m.stage(node, []backend.Change{{Old: external}})
		if diff := cmp.Diff(describe(modelOf(node, nodePort)), describe(m)); diff != "" {
			t.Fatalf("the NodePort did not take over:\n%s", diff)
		}
	}
}

func TestTrafficPoliciesChooseTheEndpoints(t *testing.T) {
	for _, c := range []struct {
		name                         string
		internal, external, hasLocal bool
		clusterIP, loadBalancer      int // how many endpoints
		role                         role
	}{
		{"Cluster", false, false, true, 3, 3, masqueraded},
		{"internal Local", true, false, true, 1, 3, masqueraded},
		{"internal Local, none here", true, false, false, 0, 3, masqueraded},
		{"external Local", false, true, true, 3, 1, roleCount},
		{"external Local, none here", false, true, false, 3, 3, remote},
	} {
		service, socket := exposed(backendtest.Victim(state.IPv4), state.LoadBalancerIP, outside, 80)
		service.InternalLocal, service.ExternalLocal = c.internal, c.external
		if port := &service.Ports[0]; c.hasLocal {
			port.Local = port.Cluster.First(1)
		}
		m := modelOf(backendtest.Node(state.IPv4), service)
		inner, outer := m.servers[service.Ports[0].Frontends[0].Socket].targets(), m.servers[socket].targets()
		if inner.Len() != c.clusterIP || outer.Len() != c.loadBalancer {
			t.Errorf("%s: the ClusterIP has %v, and the load-balancer IP %v", c.name, inner, outer)
		}
		for _, r := range []role{masqueraded, remote} {
			if got := m.sets[r].Want(socketEntry(socket)).Exists; got != (r == c.role) {
				t.Errorf("%s: in %s: %v", c.name, roles[r].name, got)
			}
		}
	}
}

func TestMachinesAddressesAreServedButNotBound(t *testing.T) {
	node := backendtest.Node(state.IPv4)
	service, socket := exposed(backendtest.Victim(state.IPv4), state.ExternalIP, outside, 80)
	expect := func(m *model, when string, bound bool) {
		t.Helper()
		guarded := m.sets[ownAddresses].Want(addrEntry(outside)).Exists
		if m.servers[socket] == nil || m.bound.Want(outside).Exists != bound || guarded != bound {
			t.Errorf("%s, the model is %q", when, describe(m))
		}
	}
	m := modelOf(node, service)
	expect(m, "with a free address", true)
	m.setOtherAddrs(set[netip.Addr]{outside: {}})
	expect(m, "when another link has it", false)
	m.setOtherAddrs(nil)
	expect(m, "when that link has let go", true)

	onHost := *service
	onHost.HostIPs = []netip.Addr{outside}
	if !m.stage(node, []backend.Change{{Old: service, New: &onHost}}) || m.detours[socket].to.Addr != service.ClusterIP {
		t.Errorf("no rule is written for passing packets: %v", m.detours)
	}
	expect(m, "when it is a machine's", false)
	if m.stage(node, []backend.Change{{Old: &onHost, New: backendtest.WithEndpoints(&onHost)}}) {
		t.Error("a change of endpoints rendered the rules again")
	}
}

func TestAddressesThatCannotBeServedArePassedOver(t *testing.T) {
	node, victim := backendtest.Node(state.IPv4), backendtest.Victim(state.IPv4)
	for _, text := range []string{"0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255"} {
		service, _ := exposed(victim, state.LoadBalancerIP, netip.MustParseAddr(text), 80)
		if diff := cmp.Diff(describe(modelOf(node, victim)), describe(modelOf(node, service))); diff != "" {
			t.Errorf("%s:\n%s", text, diff)
		}
	}
}

func TestOnlyTCPDestinationsDrain(t *testing.T) {
	e := func(n int) netip.AddrPort { return backendtest.SpareEndpoint(state.IPv4, n) }
	held := []destination{
		{target: e(0), weight: 1}, {target: e(1)}, {target: e(2), weight: 1, misconfigured: true}, {target: e(4), weight: 1}, {target: e(5)},
	}
	for protocol, want := range map[state.Protocol]destinationDiff{
		state.TCP: {orphans: held[3:4], draining: held[4:]}, state.UDP: {orphans: held[3:]}, state.SCTP: {orphans: held[3:]},
	} {
		want.missing, want.altered = []netip.AddrPort{e(3)}, []netip.AddrPort{e(1), e(2)}
		if got := diffDestinations(protocol, held, sorted.Of(e(0), e(1), e(2), e(3))); fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("%s: got %v, want %v", protocol, got, want)
		}
	}
}

func TestSchedulersAndAffinitySetTheKernelsFlags(t *testing.T) {
	for got, want := range map[serverConfig]serverConfig{
		newServerConfig(state.IPv4, "rr", 0):           {scheduler: "rr", netmask: 0xffffffff},
		newServerConfig(state.IPv6, "sh", 0):           {scheduler: "sh", flags: 0x8, netmask: 128},
		newServerConfig(state.IPv6, "mh", time.Minute): {scheduler: "mh", flags: 0x19, timeout: 60, netmask: 128},
	} {
		if got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}
