//go:build integration

package ipset_test

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestMain(m *testing.M) { netns.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func inside(t *testing.T, test func(*ipset.Conn)) {
	backendtest.Inside(t, func() {
		c, err := ipset.Open()
		must(t, err)
		defer c.Close()
		test(c)
	})
}

// nth returns distinct entries for a set.
func nth(set ipset.Set, n int) (entry ipset.Entry) {
	addr := backendtest.SpareEndpoint(set.Family, n).Addr()
	if set.Type != ipset.Ports {
		entry.Addr = addr
	}
	if set.Type != ipset.Addrs {
		entry.Port = uint16(65535 - n)
	}
	if set.Type != ipset.Ports && set.Type != ipset.Addrs {
		entry.Protocol = []state.Protocol{state.TCP, state.UDP, state.SCTP}[n%3]
	}
	switch set.Type {
	case ipset.SocketAddrs:
		entry.Peer = netip.PrefixFrom(addr, addr.BitLen())
	case ipset.SocketNets:
		entry.Peer = netip.PrefixFrom(addr, 1+n%addr.BitLen()).Masked()
	}
	return entry
}

func TestEntriesReadBackAsWritten(t *testing.T) {
	for _, family := range state.Families {
		for _, kind := range []ipset.Type{ipset.Addrs, ipset.Ports, ipset.Sockets, ipset.SocketAddrs, ipset.SocketNets} {
			t.Run(fmt.Sprint(family, "/", kind), func(t *testing.T) {
				inside(t, func(c *ipset.Conn) {
					set := ipset.Set{Name: "test", Type: kind, Family: family}
					var entries []ipset.Entry
					for n := range 3000 { // several messages each way
						entries = append(entries, nth(set, n))
					}
					gone, kept := entries[:1000], entries[1000:]
					for range 2 {
						must(t, c.Create(set))
						must(t, c.Add(set, entries))
					}
					for range 2 {
						must(t, c.Delete(set, gone))
					}
					expectEntries(t, c, set, kept)
					for entry, want := range map[ipset.Entry]bool{gone[0]: false, kept[0]: true} {
						if has, err := c.Has(set, entry); has != want || err != nil {
							t.Errorf("Has(%s) = %v, %v; want %v", entry, has, err, want)
						}
					}
				})
			})
		}
	}
}

func expectEntries(t *testing.T, c *ipset.Conn, set ipset.Set, entries []ipset.Entry) {
	t.Helper()
	want, saved := map[ipset.Entry]struct{}{}, backendtest.Command(t, "ipset", "save", set.Name)
	for _, entry := range entries {
		want[entry] = struct{}{}
		if !strings.Contains(saved, " "+entry.String()+"\n") {
			t.Fatalf("the ipset program does not list %s", entry)
		}
	}
	got, err := c.List(set.Name)
	must(t, err)
	if !maps.Equal(got, want) {
		t.Fatalf("List gave %d entries that are not the %d written", len(got), len(want))
	}
}

func TestDestroyRemovesOnlyTheNamedSet(t *testing.T) {
	inside(t, func(c *ipset.Conn) {
		for _, name := range []string{"doomed", "spared", "used"} {
			must(t, c.Create(ipset.Set{Name: name, Type: ipset.Addrs}))
		}
		backendtest.Command(t, "iptables", "-A", "INPUT", "-m", "set", "--match-set", "used", "src")
		for range 2 {
			must(t, c.Destroy("doomed"))
		}
		if err := c.Destroy("used"); !errors.Is(err, ipset.ErrInUse) {
			t.Errorf("destroying a set in use: %v", err)
		}
		if c.Destroy("") == nil {
			t.Error("an empty name was accepted")
		}
		if _, err := c.List("doomed"); !errors.Is(err, ipset.ErrNoSet) {
			t.Errorf("listing a destroyed set: %v", err)
		}
		names, err := c.Names()
		must(t, err)
		if slices.Sort(names); !slices.Equal(names, []string{"spared", "used"}) {
			t.Errorf("the sets are %v", names)
		}
	})
}

func TestAMissingTypeIsNamed(t *testing.T) {
	inside(t, func(c *ipset.Conn) {
		if err := c.Check(ipset.Set{Type: "hash:none"}); err == nil || !strings.Contains(err.Error(), "no IPv4 ipsets of type hash:none") {
			t.Errorf("got %v", err)
		}
	})
}
