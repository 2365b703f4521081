//go:build integration && fullkernel

package ipvs

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// variant is the one whose reading back takes a single process, which counts
// under emulation. The rules are tested with both on any kernel.
const variant = xtables.Legacy

func subject(options Options) backendtest.Subject {
	options.Variant = variant
	return backendtest.Subject{
		New:        func(s backend.Settings) (backend.Backend, error) { return New(context.Background(), s, options) },
		Remove:     Remove,
		Dump:       dump,
		AddForeign: addForeign,
		Flush:      flush,
		Damages:    damages[:1],
		Rounds:     8,
	}
}

func TestContract(t *testing.T) { backendtest.Run(t, subject(Options{})) }

// The contract's way with a damage takes seconds under emulation, so it gets
// only one, and the rest are done in turn to a single Service.
func TestRepairsEachKindOfDamage(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, k *kernel) {
		victim := backendtest.Victim(k.family)
		b, _ := subject(Options{}).Start(t, backendtest.Node(k.family), []*state.Service{victim})
		before := dump(t, k.family)
		for _, damage := range damages[1:] {
			damage.Do(t, k.family, victim)
			found, err := b.ReadBack(t.Context(), backend.Repair)
			must(t, err)
			if len(found) != 1 || found[0].Drift != damage.Drift || (found[0].Service == victim.Name) == damage.Shared {
				t.Errorf("%s was reported as %#v", damage.Name, found)
			}
			must(t, b.Commit(t.Context()))
			expectDump(t, k.family, before, "after repairing "+damage.Name)
		}
	})
}

func BenchmarkBackend(b *testing.B) { backendtest.Benchmark(b, subject(Options{})) }

// byHand opens sockets of the test's own, as another program would.
func byHand(t testing.TB, family state.Family) *kernel {
	t.Helper()
	k, err := openKernel(family)
	must(t, err)
	t.Cleanup(func() { k.close() })
	must(t, k.link.find())
	return k
}

func iptables(family state.Family) string {
	return [...]string{"iptables-", "ip6tables-"}[family] + string(variant)
}

// listSockets lists all virtual servers, whoever owns them.
func listSockets(k *kernel) (sockets []state.Socket, _ error) {
	services, err := k.table.handle.GetServices()
	for _, s := range services {
		addr, _ := netip.AddrFromSlice(s.Address)
		sockets = append(sockets, state.Socket{Addr: addr, Protocol: state.Protocol(s.Protocol), Port: s.Port})
	}
	return sockets, err
}

func dump(t testing.TB, family state.Family) string {
	t.Helper()
	k := byHand(t, family)
	var lines []string
	note := func(parts ...any) { lines = append(lines, fmt.Sprintln(parts...)) }
	sockets, err := listSockets(k)
	must(t, err)
	for _, socket := range sockets {
		config, _, err := k.table.get(socket)
		must(t, err)
		note("server", socket, config)
		destinations, err := k.table.destinations(socket)
		must(t, err)
		for _, d := range destinations {
			note("destination", socket, d.target, d.weight, d.misconfigured)
		}
	}
	names, err := k.sets.Names()
	must(t, err)
	for _, name := range names {
		note("set", name)
		entries, err := k.entries(name)
		must(t, err)
		for entry := range entries {
			note("entry", name, entry)
		}
	}
	linkAddrs, err := k.addresses()
	must(t, err)
	note("link", k.link.index)
	for addr := range linkAddrs {
		note("address", addr)
	}
	for line := range strings.Lines(backendtest.Command(t, iptables(family)+"-save")) {
		if strings.HasPrefix(line, "-A") || strings.Contains(line, " - [") {
			lines = append(lines, line)
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}

// foreignSocket is where another program has a virtual server.
func foreignSocket(family state.Family) state.Socket {
	return state.Socket{Addr: netip.MustParseAddr([...]string{"203.0.113.1", "2001:db8::1"}[family]), Protocol: state.TCP, Port: 80}
}

func addServer(t testing.TB, k *kernel, socket state.Socket) {
	t.Helper()
	must(t, k.table.create(socket, newServerConfig(k.family, "rr", 0)))
	must(t, k.table.addDestination(socket, backendtest.SpareEndpoint(k.family, 99)))
}

func addForeign(t testing.TB, family state.Family) {
	k := byHand(t, family)
	addServer(t, k, foreignSocket(family))
	theirs := ipset.Set{Name: "KUBE-SRC-POLICY", Type: ipset.Addrs, Family: family}
	must(t, k.sets.Create(theirs))
	must(t, k.sets.Add(theirs, []ipset.Entry{addrEntry(foreignSocket(family).Addr)}))
	backendtest.Command(t, iptables(family), "-t", "nat", "-N", "THEIRS")
}

func flush(t testing.TB, family state.Family) {
	k := byHand(t, family)
	must(t, k.table.handle.Flush())
	must(t, k.link.handle.LinkDel(k.link.device()))
	for _, table := range append(xtables.Tables[:], xtables.Mangle) {
		backendtest.Command(t, iptables(family), "-t", string(table), "-F")
	}
	for r := range roleCount {
		must(t, k.sets.Destroy(r.in(family).Name))
	}
}

func damage(name string, drift backend.Drift, do func(*kernel, state.Socket, netip.AddrPort) error) backendtest.Damage {
	return backendtest.Damage{Name: name, Drift: drift, Do: func(t testing.TB, family state.Family, victim *state.Service) {
		must(t, do(byHand(t, family), victim.Ports[0].Frontends[0].Socket, victim.Ports[0].Cluster.At(0)))
	}}
}

var damages = []backendtest.Damage{
	damage("a deleted server", backend.Missing, func(k *kernel, socket state.Socket, _ netip.AddrPort) error {
		return k.table.delete(socket)
	}),
	damage("a changed scheduler", backend.Altered, func(k *kernel, socket state.Socket, _ netip.AddrPort) error {
		return k.table.update(socket, newServerConfig(k.family, "lc", 0))
	}),
	damage("a changed weight", backend.Altered, func(k *kernel, socket state.Socket, target netip.AddrPort) error {
		return k.table.setWeight(socket, target, 0)
	}),
	damage("an added destination", backend.Orphan, func(k *kernel, socket state.Socket, _ netip.AddrPort) error {
		return k.table.addDestination(socket, backendtest.SpareEndpoint(k.family, 7))
	}),
	damage("an unbound address", backend.Missing, func(k *kernel, socket state.Socket, _ netip.AddrPort) error {
		return k.link.unbind(socket.Addr)
	}),
	damage("a deleted ipset entry", backend.Missing, func(k *kernel, socket state.Socket, _ netip.AddrPort) error {
		return k.sets.Delete(ownServers.in(k.family), []ipset.Entry{socketEntry(socket)})
	}),
	{Name: "a deleted rule", Drift: backend.Altered, Shared: true, Do: func(t testing.TB, family state.Family, _ *state.Service) {
		backendtest.Command(t, iptables(family), "-t", "nat", "-D", servicesChain, "1")
	}},
}

// addresses returns the family's addresses on the link.
func (k *kernel) addresses() (set[netip.Addr], error) {
	if err := k.link.find(); err != nil {
		return nil, err
	}
	linkAddrs, _, err := k.link.list(addressFamily(k.family))
	return linkAddrs, err
}
