package ipset

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// fakeSocket keeps each request, and answers it with the replies and the error.
type fakeSocket struct {
	sent, replies [][]byte
	err           error
}

func (s *fakeSocket) Get(_ uint16, request nfnetlink.Attrs, read func(nfnetlink.Attrs)) error {
	s.sent = append(s.sent, request)
	for _, reply := range s.replies {
		read(reply)
	}
	return s.err
}

func (s *fakeSocket) Dump(kind uint16, request nfnetlink.Attrs, read func(nfnetlink.Attrs)) error {
	return s.Get(kind, request, read)
}

func (*fakeSocket) Close() error { return nil }

// replying returns a Conn that answers with these bodies. The kernel lists entries
// in the form in which they are added, so a recorded Add will do for a listing.
func replying(bodies ...[]byte) *Conn { return &Conn{&fakeSocket{replies: bodies}} }

func failing(errno int) *Conn {
	if errno == 0 {
		return replying()
	}
	return &Conn{&fakeSocket{err: unix.Errno(errno)}}
}

func addRequests(t testing.TB, kind Type, entries ...Entry) [][]byte {
	socket := &fakeSocket{}
	if err := (&Conn{socket}).Add(Set{Name: "test", Type: kind}, entries); err != nil {
		t.Fatal(err)
	}
	return socket.sent
}

var (
	v4, v6   = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")
	examples = []struct {
		kind  Type
		entry Entry
		text  string
	}{
		{Addrs, Entry{Socket: state.Socket{Addr: v4}}, "192.0.2.1"},
		{Ports, Entry{Socket: state.Socket{Port: 30000}}, "30000"},
		{Sockets, Entry{Socket: state.Socket{Addr: v6, Protocol: state.SCTP, Port: 9}}, "2001:db8::1,sctp:9"},
		{SocketAddrs, Entry{state.Socket{Addr: v4, Protocol: state.UDP, Port: 53}, netip.PrefixFrom(v4, 32)}, "192.0.2.1,udp:53,192.0.2.1"},
		{SocketNets, Entry{state.Socket{Addr: v6, Protocol: state.TCP, Port: 80}, netip.MustParsePrefix("fd00::/8")}, "2001:db8::1,tcp:80,fd00::/8"},
	}
)

func TestEachTypeOfEntryIsDecodedAsItWasEncoded(t *testing.T) {
	for _, e := range examples {
		got, err := replying(addRequests(t, e.kind, e.entry)...).List("test")
		if err != nil || !maps.Equal(got, map[Entry]struct{}{e.entry: {}}) || e.entry.String() != e.text {
			t.Errorf("%s prints as %s, and reads back as %v, %v", e.text, e.entry, got, err)
		}
	}
}

func TestManyEntriesShareAMessage(t *testing.T) {
	entries := slices.Repeat([]Entry{examples[len(examples)-1].entry}, 2*batchSize+1)
	for i := range entries {
		entries[i].Port = uint16(i)
	}
	requests := addRequests(t, SocketNets, entries...)
	got, err := replying(requests...).List("test")
	if len(requests) != 3 || len(got) != len(entries) || err != nil {
		t.Errorf("%d entries took %d messages, which hold %d (%v)", len(entries), len(requests), len(got), err)
	}
}

func TestTheKernelsErrorNumbersAreTranslated(t *testing.T) {
	if _, err := failing(int(unix.ENOENT)).List("test"); !errors.Is(err, ErrNoSet) {
		t.Errorf("listing a missing set: %v", err)
	}
	for errno, want := range map[int]error{int(unix.ENOENT): nil, nl.IPSET_ERR_BUSY: ErrInUse, int(unix.EPERM): unix.EPERM} {
		if err := failing(errno).Destroy("test"); !errors.Is(err, want) {
			t.Errorf("after error %d, Destroy = %v, want %v", errno, err, want)
		}
	}
	for errno, want := range map[int]bool{0: true, nl.IPSET_ERR_EXIST: false, int(unix.ENOENT): false} {
		if has, err := failing(errno).Has(Set{Name: "test", Type: Addrs}, examples[0].entry); has != want || err != nil {
			t.Errorf("after error %d, Has = %t, %v", errno, has, err)
		}
	}
}

// Any reply can be read, and a complete entry in it survives being written again,
// as it must for an orphan to be deleted.
func FuzzList(f *testing.F) {
	for _, e := range examples {
		f.Add(addRequests(f, e.kind, e.entry)[0])
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		entries, _ := replying(body).List("test")
		for entry := range entries {
			if !entry.Addr.IsValid() || !entry.Peer.IsValid() {
				continue
			}
			again, err := replying(addRequests(t, SocketNets, entry)...).List("test")
			if _, found := again[entry]; !found || err != nil {
				t.Errorf("%s became %v, %v", entry, again, err)
			}
		}
	})
}
