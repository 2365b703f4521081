package xtables

import (
	"encoding/binary"
	"reflect"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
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
	}, []step{{command: "-I OUTPUT -j A-LIVE"}})
	want := "*nat\n:C-NEW - [0:0]\n:A-LIVE - [0:0]\n:B-OLD - [0:0]\n-A C-NEW -j ACCEPT\n-A A-LIVE -j C-NEW\n-I OUTPUT -j A-LIVE\n-X B-OLD\nCOMMIT\n"
	if got := string(script(NAT, steps)); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestALargeWriteIsCutOnlyWherePacketsCannotSeeIt(t *testing.T) {
	rules := backend.Maybe[Rules]{Value: "-j ACCEPT\n", Exists: true}
	var edits []chainEdit
	for _, name := range []string{"A", "B", "C"} {
		edits = append(edits,
			chainEdit{Key: Chain{NAT, "NEW-" + name}, Want: rules},
			chainEdit{Key: Chain{NAT, "LIVE-" + name}, Held: backend.Maybe[Rules]{Exists: true}, Want: rules},
			chainEdit{Key: Chain{NAT, "OLD-" + name}, Held: rules})
	}
	var got []string
	for _, run := range cut(plan(edits, []step{{command: "hook"}}), 4) {
		var names []string
		for _, s := range run {
			names = append(names, s.declare+s.command)
		}
		got = append(got, strings.Join(names, ","))
	}
	want := []string{"NEW-A,NEW-B,NEW-C,NEW-A", "NEW-B,NEW-C,LIVE-A,LIVE-B,LIVE-C,hook", "OLD-A,OLD-B,OLD-C,-X OLD-A", "-X OLD-B,-X OLD-C"}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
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

func TestAHookGoesWhereTheProxysJumpWas(t *testing.T) {
	const policy, later, kube, theirOther = "-j POLICY", "-j LATER", "-j KUBE-FORWARD", "-j KUBE-SERVICES"
	for name, c := range map[string]struct {
		place place
		rules []string
		want  int
	}{
		"with nothing to go by, first":             {place{}, []string{policy, later}, 0},
		"ahead of kube-proxy":                      {place{}, []string{kube, theirOther, later}, 0},
		"behind what is ahead of kube-proxy":       {place{}, []string{policy, kube, theirOther, later}, 1},
		"behind what is ahead of any of its jumps": {place{}, []string{theirOther, policy, kube, later}, 2},
		"where another mode has its hook":          {place{}, []string{policy, hookRule("SWYV-FORWARD"), later}, 1},
		"behind what was ahead":                    {place{ahead: []string{policy}}, []string{policy, later}, 1},
		"ahead of what was behind":                 {place{behind: []string{later}}, []string{policy, later}, 1},
		"first among new rules":                    {place{[]string{"-j GONE"}, []string{"-j GONE-TOO"}}, []string{policy, later}, 0},
	} {
		if got := c.place.position(c.rules); got != c.want {
			t.Errorf("%s: %d of %v stay ahead, want %d", name, got, c.rules, c.want)
		}
	}
}

// Any bytes can be read as a legacy table, and a count comes only from an entry with the comment.
func FuzzLegacyPackets(f *testing.F) {
	entry := append(make([]byte, 112), "counted\x00"...)
	binary.NativeEndian.PutUint16(entry[90:], uint16(len(entry)))
	binary.NativeEndian.PutUint64(entry[96:], 7)
	if got := legacyPackets(state.IPv4, entry, "counted"); got != 7 {
		f.Errorf("the count is %d, want 7", got)
	}
	f.Add(entry)
	f.Fuzz(func(t *testing.T, entries []byte) {
		for _, family := range state.Families {
			if got := legacyPackets(family, entries, "counted"); got != 0 && !hasComment(entries, "counted") {
				t.Errorf("%d packets were counted by no rule", got)
			}
		}
	})
}
