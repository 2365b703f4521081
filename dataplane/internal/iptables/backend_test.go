//go:build integration

package iptables

import (
	"context"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestMain(m *testing.M) { netns.Main(m) }

var variants = []xtables.Variant{xtables.NFT, xtables.Legacy}

func programName(family state.Family, variant xtables.Variant) string {
	return map[state.Family]string{state.IPv4: "iptables-", state.IPv6: "ip6tables-"}[family] + string(variant)
}

// chainOf returns the name of the chain that picks a plain Service's endpoints.
func chainOf(service *state.Service) string {
	r := renderer{prefix: prefix}
	for chain := range r.service(service).chains {
		return chain.Name
	}
	return ""
}

func subject(variant xtables.Variant) backendtest.Subject {
	run := func(t testing.TB, family state.Family, command string) {
		t.Helper()
		backendtest.Command(t, programName(family, variant), strings.Fields(command)...)
	}
	damage := func(name string, drift backend.Drift, shared bool, command func(victim *state.Service) string) backendtest.Damage {
		return backendtest.Damage{Name: name, Drift: drift, Shared: shared, Do: func(t testing.TB, family state.Family, victim *state.Service) {
			run(t, family, command(victim))
		}}
	}
	return backendtest.Subject{
		New: func(settings backend.Settings) (backend.Backend, error) {
			return New(context.Background(), settings, Options{Variant: variant, LocalhostNodePorts: true})
		},
		Remove: func(ctx context.Context, family state.Family) error { return Remove(ctx, family, variant) },
		Dump: func(t testing.TB, family state.Family) string {
			name := programName(family, variant)
			return backendtest.Command(t, name, "-t", "nat", "-S") + backendtest.Command(t, name, "-S")
		},
		AddForeign: func(t testing.TB, family state.Family) {
			for _, table := range []string{"nat", "filter"} {
				run(t, family, "-t "+table+" -N THEIRS")
				run(t, family, "-t "+table+" -A THEIRS -p tcp --dport 9 -j ACCEPT")
				run(t, family, "-t "+table+" -A OUTPUT -j THEIRS")
			}
		},
		Flush: func(t testing.TB, family state.Family) { run(t, family, "-t nat -F") },
		Damages: []backendtest.Damage{
			damage("endpoint rule deleted", backend.Altered, false, func(v *state.Service) string { return "-t nat -D " + chainOf(v) + " 2" }),
			damage("rule inserted", backend.Altered, false, func(v *state.Service) string { return "-t nat -I " + chainOf(v) + " -j RETURN" }),
			damage("dispatch rule deleted", backend.Missing, false, func(v *state.Service) string {
				r := renderer{prefix: prefix}
				e := r.service(v).entries[0]
				return "-t nat -D " + e.leaf() + " " + strings.ReplaceAll(string(e.rule), `"`, "")
			}),
			damage("hook deleted", backend.Missing, true, func(*state.Service) string { return "-t nat -D POSTROUTING 1" }),
			damage("hook doubled", backend.Altered, true, func(*state.Service) string { return "-A OUTPUT " + hooks[len(hooks)-1].Rule }),
			damage("orphan chain", backend.Orphan, true, func(*state.Service) string { return "-t nat -N " + prefix + "SVC-STRAY" }),
		},
		Rounds: 20,
	}
}

func TestContract(t *testing.T) {
	for _, variant := range variants {
		t.Run(string(variant), func(t *testing.T) { backendtest.Run(t, subject(variant)) })
	}
}

func BenchmarkBackend(b *testing.B) {
	for _, variant := range variants {
		b.Run(string(variant), func(b *testing.B) { backendtest.Benchmark(b, subject(variant)) })
	}
}

// pendingAfter returns the chains that a change makes the back end write.
func pendingAfter(t *testing.T, services []*state.Service, change backend.Change) (chains []string) {
	backendtest.Inside(t, func() {
		node := backendtest.Node(state.IPv4)
		started, _ := subject(xtables.NFT).Start(t, node, services)
		b := started.(*Backend)
		b.Stage(node, []backend.Change{change})
		for _, pending := range b.rules.Pending() {
			chains = append(chains, pending.Chain.Name)
		}
		if err := b.Commit(t.Context()); err != nil {
			t.Fatal(err)
		}
		backendtest.ExpectInSync(t, b, "after the change")
	})
	return chains
}

func TestLosingAnEndpointRewritesOneChain(t *testing.T) {
	services := backendtest.Uniform(state.IPv4, 5, 100)
	old := services[4]
	chains := pendingAfter(t, services, backend.Change{Old: old, New: backendtest.WithEndpoints(old, old.Ports[0].Cluster.First(99).Slice()...)})
	if len(chains) != 1 || chains[0] != chainOf(old) {
		t.Errorf("wrote %v, want only %s", chains, chainOf(old))
	}
}

func TestAHugeServiceRewritesOneGroup(t *testing.T) {
	old := backendtest.Uniform(state.IPv4, 1, 2000)[0]
	chains := pendingAfter(t, []*state.Service{old}, backend.Change{Old: old, New: backendtest.WithEndpoints(old, old.Ports[0].Cluster.First(1999).Slice()...)})
	if len(chains) != 2 {
		t.Errorf("wrote %v, want the Service's chain and one group", chains)
	}
}

func TestANewServiceRewritesOneLeaf(t *testing.T) {
	services := backendtest.Uniform(state.IPv4, 300, 1)
	if chains := pendingAfter(t, services[:299], backend.Change{New: services[299]}); len(chains) != 2 {
		t.Errorf("wrote %v, want the Service's chain and one leaf", chains)
	}
}

func TestThousandsOfChainsComeAndGoInOneCommit(t *testing.T) {
	services := backendtest.Uniform(state.IPv4, 1500, 2)
	changes := backendtest.Created(services[1:]...)
	for _, variant := range variants {
		backendtest.Inside(t, func() {
			node, s := backendtest.Node(state.IPv4), subject(variant)
			b, _ := s.Start(t, node, services[:1])
			before := s.Dump(t, state.IPv4)
			for range 2 {
				b.Stage(node, changes)
				if err := b.Commit(t.Context()); err != nil {
					t.Fatal(err)
				}
				backendtest.ExpectInSync(t, b, string(variant))
				for i, change := range changes {
					changes[i] = backend.Change{Old: change.New, New: change.Old}
				}
			}
			if after := s.Dump(t, state.IPv4); after != before {
				t.Errorf("%s: the rules were\n%s\nand are now\n%s", variant, before, after)
			}
		})
	}
}
