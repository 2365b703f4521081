//go:build integration

package conntrack

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestMain(m *testing.M) { netns.Main(m) }

// insert puts entries into the table of the calling thread's namespace.
func insert(t testing.TB, entries ...flow) {
	t.Helper()
	var lines strings.Builder
	for _, f := range entries {
		fmt.Fprintf(&lines, "-I -t 600 -p %s -s %s --sport %d -d %s --dport %d -r %s --reply-port-src %d -q %[2]s --reply-port-dst %[3]d",
			f.protocol, f.origSrc.Addr(), f.origSrc.Port(), f.origDst.Addr(), f.origDst.Port(), f.replySrc.Addr(), f.replySrc.Port())
		if f.protocol == state.SCTP {
			lines.WriteString(" --orig-vtag 1 --reply-vtag 1")
		}
		switch {
		case f.protocol == state.UDP:
			lines.WriteString("\n")
		case f.answered:
			lines.WriteString(" --state ESTABLISHED -u SEEN_REPLY\n")
		default:
			lines.WriteString(" --state NONE\n")
		}
	}
	path := filepath.Join(t.TempDir(), "entries")
	if err := os.WriteFile(path, []byte(lines.String()), 0o600); err != nil {
		t.Fatal(err)
	}
	backendtest.Command(t, "conntrack", "--load-file", path)
}

// The conformance suite judges the common cases by packets. These need SCTP, a restart or a repair.
func TestWhichUnansweredEntriesAreDeleted(t *testing.T) {
	clusterIP, removed, kept, foreign := at("10.96.0.1:80"), at("10.128.0.1:8080"), at("10.128.0.2:8080"), at("10.128.0.3:8080")
	routed, lost, elsewhere := at("192.0.2.1:30000"), at("192.0.2.2:30000"), at("192.0.2.3:30000")
	for _, protocol := range []state.Protocol{state.TCP, state.SCTP} {
		backedBy := func(endpoints ...netip.AddrPort) *state.Service {
			return &state.Service{Name: "a/web", Ports: []state.Port{{Protocol: protocol, Cluster: sorted.Of(endpoints...), Frontends: []state.Frontend{
				{Socket: state.Socket{Addr: clusterIP.Addr(), Protocol: protocol, Port: clusterIP.Port()}},
				{Kind: state.NodePort, Socket: state.Socket{Addr: netip.IPv4Unspecified(), Protocol: protocol, Port: routed.Port()}},
			}}}}
		}
		c := NewCleaner(backendtest.Settings(state.IPv4))
		node := backend.Node{NodePortsEverywhere: true, NodePortAddrs: []netip.Addr{lost.Addr()}}
		type entry struct {
			dialled, reached netip.AddrPort
			answered, stays  bool
		}
		sourcePort := uint16(40000)
		expect := func(when string, entries ...entry) {
			var all []flow
			for _, e := range entries {
				sourcePort++
				all = append(all, flow{protocol, netip.AddrPortFrom(netip.MustParseAddr("10.0.0.1"), sourcePort), e.dialled, e.reached, e.answered})
			}
			insert(t, all...)
			if !c.scanUnanswered(time.Now().Add(inFlightTime)) || len(c.reroutes) > 0 {
				t.Errorf("%s: the scan failed, or left %v", when, c.reroutes)
			}
			table := backendtest.Command(t, "conntrack", "--dump")
			for i, e := range entries {
				if stays := strings.Contains(table, fmt.Sprintf("sport=%d ", all[i].origSrc.Port())); stays != e.stays {
					t.Errorf("%s: %v stays: %t, want %t", when, all[i], stays, e.stays)
				}
			}
		}
		backendtest.Inside(t, func() {
			backendtest.Command(t, "ip", "route", "add", "local", routed.Addr().String(), "dev", "lo")
			c.Inherit(backedBy(removed, kept))
			c.Changed(node, backendtest.Created(backedBy(kept)))
			expect("after a restart",
				entry{dialled: clusterIP, reached: removed}, entry{dialled: routed, reached: removed},
				entry{dialled: clusterIP, reached: clusterIP},
				entry{dialled: clusterIP, reached: removed, answered: true, stays: true},
				entry{dialled: clusterIP, reached: clusterIP, answered: true, stays: true},
				entry{dialled: clusterIP, reached: kept, stays: true}, entry{dialled: clusterIP, reached: foreign, stays: true})

			c.SuspectAll()
			expect("after a repair",
				entry{dialled: clusterIP, reached: clusterIP}, entry{dialled: routed, reached: routed},
				entry{dialled: elsewhere, reached: elsewhere, stays: true}, entry{dialled: foreign, reached: foreign, stays: true})

			c.Changed(node, []backend.Change{{Old: backedBy(kept), New: backedBy(removed)}})
			c.Changed(node, []backend.Change{{Old: backedBy(removed), New: backedBy(kept)}})
			expect("after an endpoint has come back", entry{dialled: clusterIP, reached: removed}, entry{dialled: clusterIP, reached: kept, stays: true})

			c.Changed(backend.Node{NodePortsEverywhere: true}, nil)
			expect("after the node has lost an address", entry{dialled: lost, reached: kept}, entry{dialled: routed, reached: kept, stays: true})
		})
	}
}

// markAnswered sets the status of the table's only entry as a reply would.
func markAnswered(t *testing.T) {
	conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_CTNETLINK, nfnetlink.Family(state.IPv4))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	var update nfnetlink.Builder
	err = conn.Dump(nl.IPCTNL_MSG_CT_GET, nil, func(entry nfnetlink.Attrs) {
		update.Bytes(nl.CTA_TUPLE_ORIG|unix.NLA_F_NESTED, entry.Get(nl.CTA_TUPLE_ORIG))
		update.Uint32(nl.CTA_STATUS, entry.Get(nl.CTA_STATUS).Uint32()|statusSeenReply)
	})
	if err := errors.Join(err, conn.Get(nl.IPCTNL_MSG_CT_NEW, update.Attrs(), nil)); err != nil {
		t.Fatal(err)
	}
}

func TestAConnectionThatIsAnsweredDuringAScanStays(t *testing.T) {
	backendtest.Inside(t, func() {
		insert(t, flow{state.TCP, at("10.0.0.1:40000"), at("10.96.0.1:80"), at("10.128.0.1:8080"), false})
		offered := 0
		deleted, err := openTable(t, state.IPv4).deleteFlows([]filter{{protocol: state.TCP}}, func(flow) bool {
			offered++
			markAnswered(t)
			return true
		})
		if offered != 1 || deleted != 0 || err != nil {
			t.Errorf("of %d entries, %d were deleted: %v", offered, deleted, err)
		}
	})
}

func openTable(t testing.TB, family state.Family) *table {
	opened := &table{family: family}
	t.Cleanup(opened.close)
	return opened
}

func TestTheKernelHandsOverOnlyTheFlowsOfSuspectFrontends(t *testing.T) {
	for family, at := range map[state.Family]func(host int, port uint16) netip.AddrPort{
		state.IPv4: func(host int, port uint16) netip.AddrPort { return at(fmt.Sprintf("10.0.0.%d:%d", host, port)) },
		state.IPv6: func(host int, port uint16) netip.AddrPort { return at(fmt.Sprintf("[fd00::%d]:%d", host, port)) },
	} {
		between := func(from, to netip.AddrPort) flow {
			return flow{protocol: state.UDP, origSrc: from, origDst: to, replySrc: to}
		}
		dialled, reversed, atNodePort := between(at(1, 40000), at(2, 53)), between(at(2, 53), at(1, 40001)), between(at(1, 40002), at(3, 30053))
		suspect := sockets{
			{Addr: at(2, 0).Addr(), Protocol: state.UDP, Port: 53}:         {opened: true},
			{Addr: family.Unspecified(), Protocol: state.UDP, Port: 30053}: {},
		}
		backendtest.Inside(t, func() {
			insert(t, dialled, reversed, atNodePort, between(at(1, 40003), at(2, 54)), between(at(3, 30053), at(1, 40004)))
			opened, got := openTable(t, family), map[flow]bool{}
			err := opened.open()
			for _, f := range suspect.filters() {
				err = errors.Join(err, opened.reader.Dump(nl.IPCTNL_MSG_CT_GET, f.request(), func(entry nfnetlink.Attrs) {
					found, _ := parseFlow(entry)
					got[found] = f.passes(found)
				}))
			}
			if count := opened.entries(); count != 5 {
				t.Errorf("the table is said to have %d entries", count)
			}
			if want := map[flow]bool{dialled: true, reversed: true, atNodePort: true}; !maps.Equal(got, want) || err != nil {
				t.Errorf("got %v and the error %v, want %v", got, err, want)
			}
		})
	}
}

// BenchmarkScan measures a scan among flows that it has no use for.
func BenchmarkScan(b *testing.B) {
	for _, wanted := range []filter{{protocol: state.TCP}, {protocol: state.UDP, addr: netip.MustParseAddr("10.96.0.2"), port: 80}} {
		for _, count := range []int{0, 100_000} {
			b.Run(fmt.Sprintf("%s/others=%d", wanted.protocol, count), func(b *testing.B) {
				others := make([]flow, count)
				for i := range others {
					source := netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)})
					others[i] = flow{wanted.protocol, netip.AddrPortFrom(source, 40000), at("10.96.0.1:80"), at("10.128.0.1:8080"), true}
				}
				backendtest.Inside(b, func() {
					insert(b, others...)
					for opened := openTable(b, state.IPv4); b.Loop(); {
						if deleted, err := opened.deleteFlows([]filter{wanted}, func(flow) bool { return true }); deleted > 0 || err != nil {
							b.Fatalf("deleted %d entries: %v", deleted, err)
						}
					}
				})
			})
		}
	}
}
