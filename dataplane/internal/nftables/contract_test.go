//go:build integration

package nftables

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestMain(m *testing.M) { netns.Main(m) }

func TestContract(t *testing.T) { backendtest.Run(t, subject) }

func BenchmarkBackend(b *testing.B) { backendtest.Benchmark(b, subject) }

var subject = backendtest.Subject{
	New:    func(s backend.Settings) (backend.Backend, error) { return New(s) },
	Remove: Remove,
	// Handles show a rule that was written again. Elements have no fixed order.
	Dump: func(t testing.TB, _ state.Family) string {
		lines := strings.Split(backendtest.Command(t, "nft", "--handle", "list", "ruleset"), "\n")
		slices.Sort(lines)
		return strings.Join(lines, "\n")
	},
	AddForeign: func(t testing.TB, family state.Family) {
		nft(t, family, `
			table $ip other {
				set endpoints { type inet_service; flags interval; elements = { 1-9 } }
				counter seen {}
				chain services { type filter hook input priority 0; tcp dport @endpoints counter name seen; }
			}
			table inet switchyard { chain services {} ; }`)
		// These rules are made of expressions that only iptables understands.
		iptables := [...]string{state.IPv4: "iptables-nft", state.IPv6: "ip6tables-nft"}[family]
		backendtest.Command(t, iptables, "-t", "nat", "-A", "OUTPUT", "-m", "comment", "--comment", "x", "-m", "addrtype", "--dst-type", "MULTICAST")
	},
	Flush:  func(t testing.TB, family state.Family) { nft(t, family, "flush ruleset") },
	Rounds: 300,
	Damages: []backendtest.Damage{
		own("a deleted endpoint", backend.Missing, "delete element $table endpoints-1 { $frontend . 1 }"),
		own("a redirected endpoint", backend.Altered,
			"delete element $table endpoints-1 { $frontend . 1 }; add element $table endpoints-1 { $frontend . 1 : $spare . 1 }"),
		own("an endpoint too many", backend.Altered, "add element $table endpoints-1 { $frontend . 15 : $spare . 1 }"),
		onlyListed(own("an endpoint out of reach", backend.Altered, "add element $table endpoints-1 { $frontend . 4294967295 : $spare . 1 }")),
		own("a deleted frontend", backend.Missing, "delete element $table internal-frontends { $frontend }"),
		own("a deleted ClusterIP", backend.Missing, "delete element $table cluster-ips { $clusterIP }"),
		shared("an orphan endpoint", backend.Orphan, "add element $table endpoints-1 { $spare . udp . 9 . 0 : $spare . 1 }"),
		shared("an orphan verdict", backend.Orphan, "add element $table affinity-chains { 0:1 : drop }"),
		shared("an orphan restriction", backend.Orphan, "add element $table restricted { $frontend }"),
		shared("a lopsided hairpin", backend.Orphan, "add element $table hairpins { $spare . $clusterIP }"),
		shared("a catch-all element", backend.Orphan, "add element $table cluster-ips { * }"),
		shared("a flushed table", backend.Altered, "flush table $table"),
		shared("a flushed chain", backend.Altered, "flush chain $table pick-1"),
		shared("an added rule", backend.Altered, "insert rule $table services tcp dport { 80, 81 } jump { drop; }"),
		shared("a changed rule", backend.Altered, "flush chain $table nat-output; add rule $table nat-output goto unclaimed"),
		shared("a deleted chain", backend.Missing, "delete chain $table nat-postrouting"),
		shared("a changed policy", backend.Altered, "add chain $table nat-output { type nat hook output priority -105; policy drop; }"),
		shared("a moved hook", backend.Altered,
			"delete chain $table nat-output; add chain $table nat-output { type nat hook output priority 5; }; add rule $table nat-output goto services"),
		shared("a deleted set", backend.Missing, "flush chain $table nat-postrouting; delete set $table hairpins"),
		shared("a set of another type", backend.Altered,
			"flush chain $table nat-postrouting; delete set $table hairpins\n\nadd set $table hairpins { type inet_service; }"),
		shared("a dormant table", backend.Altered, "add table $table { flags dormant; }"),
		shared("orphans that refer to one another", backend.Orphan, `
			add chain $table one; add chain $table two; add map $table odd { type inet_service : verdict; }
			add element $table odd { 1 : jump two }; add rule $table one tcp dport vmap @odd; add rule $table two jump pick`),
	},
}

func own(name string, drift backend.Drift, script string) backendtest.Damage {
	return backendtest.Damage{Name: name, Drift: drift, Do: func(t testing.TB, family state.Family, victim *state.Service) {
		script := strings.NewReplacer(
			"$frontend", fmt.Sprint(victim.ClusterIP, " . tcp . 80"),
			"$clusterIP", victim.ClusterIP.String(),
			"$spare", backendtest.SpareEndpoint(family, 0).Addr().String(),
		).Replace(script)
		for transaction := range strings.SplitSeq(script, "\n\n") {
			nft(t, family, transaction)
		}
	}}
}

func onlyListed(damage backendtest.Damage) backendtest.Damage {
	damage.OnlyListed = true
	return damage
}

func shared(name string, drift backend.Drift, script string) backendtest.Damage {
	damage := own(name, drift, script)
	damage.Shared = true
	return damage
}

// nft runs a script, in which $ip is the family and $table is our table.
func nft(t testing.TB, family state.Family, script string) string {
	t.Helper()
	ip := [...]string{state.IPv4: "ip", state.IPv6: "ip6"}[family]
	path := filepath.Join(t.TempDir(), "script.nft")
	must(t, os.WriteFile(path, []byte(strings.NewReplacer("$ip", ip, "$table", ip+" "+tableName).Replace(script)+"\n"), 0o600))
	return backendtest.Command(t, "nft", "--file", path)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
