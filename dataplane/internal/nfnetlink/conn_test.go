package nfnetlink

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// connect returns a Conn whose peer is the test instead of the kernel. The replies
// are queued first, as the kernel's are by the time that a write returns.
func connect(t *testing.T, replies ...[]byte) (_ *Conn, sent func() []syscall.NetlinkMessage) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	c := &Conn{fd: pair[0], subsystem: unix.NFNL_SUBSYS_NFTABLES, family: unix.NFPROTO_IPV6, readBuffer: make([]byte, readBufferSize)}
	t.Cleanup(func() { must(t, errors.Join(c.Close(), unix.Close(pair[1]))) })
	for _, datagram := range replies {
		_, err := unix.Write(pair[1], datagram)
		must(t, err)
	}
	return c, func() []syscall.NetlinkMessage {
		buffer := make([]byte, 1<<16)
		n, err := unix.Read(pair[1], buffer)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		}
		must(t, err)
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		must(t, err)
		return messages
	}
}

func named(name string) Attrs { return build(func(b *Builder) { b.String(1, name) }) }

func object(name string) []byte {
	message := append(appendHeader(nil, unix.NFNL_SUBSYS_NFTABLES<<8, 0, 0, 0), named(name)...)
	binary.NativeEndian.PutUint32(message, uint32(len(message)))
	return message
}

// status is a message of the kind NLMSG_ERROR or NLMSG_DONE.
func status(kind uint16, sequence uint32, errno unix.Errno) []byte {
	header := appendHeader(nil, kind, 0, sequence, 0)[:unix.SizeofNlMsghdr]
	return binary.NativeEndian.AppendUint32(header, uint32(-int32(errno)))
}

func TestADumpYieldsEveryObjectOfEveryDatagram(t *testing.T) {
	c, sent := connect(t, slices.Concat(object("a"), object("b")), slices.Concat(object("c"), status(unix.NLMSG_DONE, 0, 0)))
	var names []string
	must(t, c.Dump(unix.NFT_MSG_GETSET, named("table"), func(a Attrs) { names = append(names, a.Get(1).Text()) }))
	if !slices.Equal(names, []string{"a", "b", "c"}) {
		t.Errorf("read %q", names)
	}
	request := sent()[0]
	if request.Header.Type != unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETSET || request.Header.Flags != unix.NLM_F_REQUEST|unix.NLM_F_DUMP ||
		request.Data[0] != unix.NFPROTO_IPV6 || !bytes.Equal(request.Data[4:], named("table")) {
		t.Errorf("sent %+v", request)
	}
}

func TestAFailedReadIsAnErrorAndLeavesNoReplyForTheNext(t *testing.T) {
	for name, c := range map[string]struct {
		reply []byte
		errno unix.Errno
	}{
		"an error":                  {status(unix.NLMSG_ERROR, 0, unix.ENOENT), unix.ENOENT},
		"a dump that ends in one":   {status(unix.NLMSG_DONE, 0, unix.EPERM), unix.EPERM},
		"a reply that is cut short": {object("long name")[:HeaderSize+4], 0},
	} {
		conn, _ := connect(t, c.reply, object("late"))
		err := conn.Get(unix.NFT_MSG_GETTABLE, nil, func(Attrs) {})
		if errno, _ := errors.AsType[unix.Errno](err); err == nil || errno != c.errno {
			t.Errorf("%s gave %v", name, err)
		}
		must(t, conn.Get(unix.NFT_MSG_GETTABLE, nil, func(a Attrs) { t.Errorf("after %s, the next request read %q", name, a) }))
	}
}

func twoMessages(c *Conn) *Batch {
	b := c.NewBatch()
	b.Message(unix.NFT_MSG_NEWTABLE, 0)
	b.String(1, "table")
	b.Message(unix.NFT_MSG_NEWCHAIN, 0)
	b.String(1, "a longer name")
	return b
}

// The kernel discards a transaction that has no end.
func TestOnlyACommitEndsItsTransaction(t *testing.T) {
	const nft = unix.NFNL_SUBSYS_NFTABLES << 8
	all := []uint16{unix.NFNL_MSG_BATCH_BEGIN, nft | unix.NFT_MSG_NEWTABLE, nft | unix.NFT_MSG_NEWCHAIN, unix.NFNL_MSG_BATCH_END}
	for count, send := range map[int]func(*Batch) error{4: (*Batch).Commit, 3: (*Batch).Try} {
		c, sent := connect(t)
		b := twoMessages(c)
		must(t, send(b))
		messages := sent()
		if !slices.EqualFunc(messages, all[:count], func(m syscall.NetlinkMessage, kind uint16) bool { return m.Header.Type == kind }) {
			t.Fatalf("sent %+v, want the types %v", messages, all[:count])
		}
		for i, name := range []string{"table", "a longer name"} {
			if m := messages[1+i]; m.Header.Seq != uint32(1+i) || !bytes.Equal(m.Data[4:], named(name)) {
				t.Errorf("message %d is %+v", i, m)
			}
		}
		must(t, send(b))
		if again := sent(); again != nil {
			t.Errorf("an empty Batch sent %+v", again)
		}
	}
}

func TestARejectionNamesTheMessagesAtFault(t *testing.T) {
	c, _ := connect(t, status(unix.NLMSG_ERROR, 2, unix.EINVAL), status(unix.NLMSG_ERROR, 0, unix.EOPNOTSUPP))
	err := twoMessages(c).Commit()
	rejection, _ := errors.AsType[Rejection](err)
	if want := (Rejection{{1, unix.EINVAL}, {-1, unix.EOPNOTSUPP}}); !slices.Equal(rejection, want) || !errors.Is(err, unix.EINVAL) {
		t.Errorf("got %#v, want %#v", err, want)
	}
}

// Any datagram can be read, and gives the messages that the standard library finds in it.
func FuzzReplies(f *testing.F) {
	f.Add(slices.Concat(object("a"), status(unix.NLMSG_ERROR, 2, unix.EINVAL)))
	f.Add(object("long name")[:HeaderSize+4])
	f.Add(make([]byte, HeaderSize))
	f.Fuzz(func(t *testing.T, data []byte) {
		var got []reply
		err := parseReplies(slices.Clip(data), func(r reply) {
			if len(r.body) < 4 {
				t.Fatalf("%+v is too short for an error number", r)
			}
			got = append(got, r)
		})
		want, wantErr := syscall.ParseNetlinkMessage(data)
		if wantErr != nil || slices.ContainsFunc(want, func(m syscall.NetlinkMessage) bool { return len(m.Data) < 4 }) {
			return
		}
		if err != nil || !slices.EqualFunc(got, want, func(r reply, m syscall.NetlinkMessage) bool {
			return r.kind == m.Header.Type && r.sequence == m.Header.Seq && bytes.Equal(r.body, m.Data)
		}) {
			t.Errorf("read %+v, %v; want %+v", got, err, want)
		}
	})
}
