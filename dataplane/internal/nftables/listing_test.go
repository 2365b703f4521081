//go:build integration

package nftables

import (
	"flag"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// inEachFamily runs a test once for each family, in a namespace of its own.
func inEachFamily(t *testing.T, test func(*testing.T, state.Family)) {
	for _, family := range state.Families {
		t.Run(family.String(), func(t *testing.T) { backendtest.Inside(t, func() { test(t, family) }) })
	}
}

// Hosts save their rules with nft, and load them again at boot.
func TestListingLoadsAgainUnchanged(t *testing.T) {
	inEachFamily(t, func(t *testing.T, family state.Family) {
		large, pinned, odd := withSpares(backendtest.Victim(family), 0, 40), fixture(family, 1), fixture(family, 2)
		pinned = withSpares(pinned, 0, 100)
		pinned.Affinity = time.Hour
		odd.Name, odd.Ports[0].Name, odd.Affinity = `a "b"; }`+"\n/c", "#", time.Minute
		g := backendtest.NewGenerator(7, family)
		b, _ := subject.Start(t, g.Node(), append(g.Services(), large, pinned, odd))
		for round := range 12 {
			listing := nft(t, family, "list ruleset")
			if strings.Contains(listing, "invalid") || strings.Contains(listing, "@nh") || strings.Contains(listing, "@th") {
				t.Fatalf("nft could not make sense of the table:\n%s", listing)
			}
			nft(t, family, "flush ruleset")
			nft(t, family, listing)
			if diff := cmp.Diff(words(listing), words(nft(t, family, "list ruleset"))); diff != "" {
				t.Fatalf("round %d: the listing changed when it was loaded (-saved +loaded):\n%s", round, diff)
			}
			found, err := b.ReadBack(t.Context(), backend.Repair)
			must(t, err)
			// nft compiles a few matches in another way, which only costs a rewrite of their chains.
			for _, d := range found {
				if !strings.HasPrefix(d.Object, "chain ") || d.Drift != backend.Altered || strings.Contains(d.Object, "affinity") {
					t.Errorf("round %d: after loading the listing, %s", round, d)
				}
			}
			for node := g.Node(); node.Equal(g.Node()); {
				next, changes := g.Edit()
				b.Stage(next, append(changes, unchanged(large, pinned, odd)...))
			}
			must(t, b.Commit(t.Context()))
		}
	})
}

// words ignores the order of elements, which the kernel does not keep.
func words(listing string) []string {
	return slices.Sorted(strings.FieldsSeq(strings.ReplaceAll(listing, ",", " ")))
}

var update = flag.Bool("update", false, "rewrite the files in testdata")

// The file shows a change of layout as a diff. It is what nft makes of the
// table, so it also checks our expressions against a reader that we did not write.
func TestTableReadsAsIntended(t *testing.T) {
	backendtest.Inside(t, func() {
		web, pinned := backendtest.Victim(state.IPv4), fixture(state.IPv4, 1)
		web.Ports[0].Cluster = web.Ports[0].Cluster.First(1)
		web.Ports[0].Local = web.Ports[0].Cluster
		web.LoadBalancerIPs, web.ExternalLocal = []netip.Addr{netip.MustParseAddr("198.51.100.7")}, true
		web.Restricted, web.SourceRanges = true, []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
		web.Ports[0].Frontends = slices.Collect(web.Frontends(state.PortSpec{Protocol: state.TCP, Port: 80, NodePort: 30080}))
		pinned = withSpares(pinned, 0, 2)
		pinned.Affinity = 3 * time.Hour

		b, err := New(backendtest.Settings(state.IPv4))
		must(t, err)
		defer b.Close()
		b.Stage(backendtest.Node(state.IPv4), backendtest.Created(web, pinned))
		must(t, b.Commit(t.Context()))

		// Only chains are kept, and of those that differ only by their shard or picker, one.
		chains := regexp.MustCompile(`(?ms)^\tchain .*?^\t}\n`).FindAllString(nft(t, state.IPv4, "list ruleset"), -1)
		chains = slices.DeleteFunc(chains, regexp.MustCompile(`^\tchain pick-([1-9]|(local|nodeport)-|upto-[146])`).MatchString)
		slices.Sort(chains)
		// Versions of nft differ in these spellings.
		got := strings.NewReplacer("dstnat - 10", "-110", "dstnat - 5", "-105", "srcnat - 5", "95", "dnat ip to", "dnat to").
			Replace(strings.Join(chains, ""))
		path := filepath.Join("testdata", "chains.nft")
		if *update {
			must(t, os.WriteFile(path, []byte(got), 0o644))
		}
		want, err := os.ReadFile(path)
		must(t, err)
		if diff := cmp.Diff(string(want), got); diff != "" {
			t.Errorf("the chains differ from %s (-want +got); run with -update if that is meant:\n%s", path, diff)
		}
	})
}

// fixture returns the nth of some plain Services, far from the generator's addresses.
func fixture(family state.Family, n int) *state.Service {
	return backendtest.Uniform(family, 100+n, 3)[99+n]
}

// withSpares gives a Service count endpoints, starting from the spare one numbered first.
func withSpares(service *state.Service, first, count int) *state.Service {
	list := make([]netip.AddrPort, count)
	for i := range list {
		list[i] = backendtest.SpareEndpoint(state.FamilyOf(service.ClusterIP), first+i)
	}
	return backendtest.WithEndpoints(service, list...)
}

func unchanged(services ...*state.Service) []backend.Change {
	changes := backendtest.Created(services...)
	for i := range changes {
		changes[i].Old = changes[i].New
	}
	return changes
}
