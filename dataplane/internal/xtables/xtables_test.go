package xtables

import (
	"reflect"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

func TestCommentsStayText(t *testing.T) {
	for text, want := range map[string]string{
		"plain":                  `plain`,
		"default/web:http":       `"default/web:http"`,
		"a\" -j ACCEPT\n-F\\'é":  `"a_ -j ACCEPT_-F___"`,
		strings.Repeat("x", 300): strings.Repeat("x", 255),
	} {
		if got := Comment(text); got != "-m comment --comment "+want {
			t.Errorf("%q became %s", text, got)
		}
	}
}

// saved has one table as iptables-save prints it, and one as iptables -S does.
const saved = `# Generated
*nat
:OUTPUT ACCEPT [0:0]
:OURS-EMPTY - [0:0]
:OURS-A - [0:0]
:THEIRS - [0:0]
-A OUTPUT -j OURS-A
-A OUTPUT -j THEIRS
-A OUTPUT -j OURS-A
-A OURS-A -j RETURN
-A OURS-A -j THEIRS
-A THEIRS -m comment --comment "not -j OURS-A"
COMMIT
*filter
-P INPUT ACCEPT
-N OURS-A
-A OURS-A -j DROP
COMMIT
`

func TestAListingHasOnlyWhatIsOurs(t *testing.T) {
	got := parse([]byte(saved), HasPrefix("OURS-"))
	want := listing{
		chains: map[Chain]Rules{{NAT, "OURS-EMPTY"}: "", {NAT, "OURS-A"}: "-j RETURN\n-j THEIRS\n", {Filter, "OURS-A"}: "-j DROP\n"},
		hooks:  map[Hook]int{{Chain{NAT, "OUTPUT"}, "-j OURS-A"}: 2},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

func TestAChainIsWholeBeforeAnythingLeadsToIt(t *testing.T) {
	some := func(rules Rules) backend.Maybe[Rules] { return backend.Maybe[Rules]{Value: rules, Exists: true} }
	steps := plan([]chainEdit{
		{Key: Chain{NAT, "A-LIVE"}, Held: some("-j B-OLD\n"), Want: some("-j C-NEW\n")},
		{Key: Chain{NAT, "B-OLD"}, Held: some("-j ACCEPT\n")},
		{Key: Chain{NAT, "C-NEW"}, Want: some("-j ACCEPT\n")},
	}, []hookEdit{{Key: Hook{Chain{NAT, "OUTPUT"}, "-j A-LIVE"}, Want: backend.Maybe[int]{Value: 1, Exists: true}}})
	want := "*nat\n:C-NEW - [0:0]\n:A-LIVE - [0:0]\n:B-OLD - [0:0]\n-A C-NEW -j ACCEPT\n-A A-LIVE -j C-NEW\n-I OUTPUT -j A-LIVE\n-X B-OLD\nCOMMIT\n"
	if got := string(script(NAT, steps)); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

// Any text can be read. What is found in it is ours, and is found again in the
// script that would write it.
func FuzzListing(f *testing.F) {
	f.Add([]byte(saved))
	f.Fuzz(func(t *testing.T, text []byte) {
		owns := HasPrefix("OURS-")
		found := parse(text, owns)
		for hook := range found.hooks {
			if owns(hook.From) || !owns(Chain{hook.From.Table, jumpTarget(hook.Rule)}) {
				t.Errorf("%q is no jump from another's chain to ours", hook)
			}
		}
		for chain, rules := range found.chains {
			again := parse(script(chain.Table, []step{{declare: chain.Name, rules: rules}}), owns)
			if got, exists := again.chains[chain]; !owns(chain) || !exists || got != rules {
				t.Errorf("%q with %q reads back as %q", chain, rules, again.chains)
			}
		}
	})
}
