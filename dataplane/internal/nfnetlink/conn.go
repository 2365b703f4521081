// Package nfnetlink carries netfilter's messages over one netlink socket. It owns
// framing and buffers, and knows nothing of tables, rules, sets or flows.
//
// It is not built on a netlink library, because those allocate for every attribute,
// hold a whole dump in memory and ask for an answer to every message. Here one
// buffer is reused in each direction, and the kernel answers a write only if it fails.
package nfnetlink

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// HeaderSize is what a message takes beyond its attributes.
	HeaderSize = unix.SizeofNlMsghdr + 4
	// readBufferSize is the most that the kernel puts in one part of a dump.
	readBufferSize = 32 << 10
	// sendOverhead is the part of the send buffer that the kernel keeps back.
	sendOverhead = 32
)

// Conn is a socket for one subsystem and address family, in the network namespace in
// which it was opened. The kernel does its work inside our system calls, so nothing waits.
type Conn struct {
	fd                int
	subsystem, family uint8
	readBuffer        []byte
	// capacity is the size of the largest write that the socket takes.
	capacity int
}

// Family returns netfilter's number for an IP family.
func Family(family state.Family) uint8 {
	return [...]uint8{state.IPv4: unix.NFPROTO_IPV4, state.IPv6: unix.NFPROTO_IPV6}[family]
}

// Unsupported reports whether an error of Open, Get or Dump means that the kernel lacks the subsystem.
func Unsupported(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EINVAL)
}

// Open returns a Conn for a subsystem such as NFNL_SUBSYS_NFTABLES, and a family such as NFPROTO_IPV4.
func Open(subsystem, family uint8) (*Conn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, fmt.Errorf("opening a netfilter netlink socket: %w", err)
	}
	// Without this option each error reply would quote the whole request.
	if err := unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("setting up a netfilter netlink socket: %w", err)
	}
	return &Conn{fd: fd, subsystem: subsystem, family: family, readBuffer: make([]byte, readBufferSize)}, nil
}

// Close releases the socket. Calling it again does nothing.
func (c *Conn) Close() error {
	if c.fd < 0 {
		return nil
	}
	fd := c.fd
	c.fd = -1
	return os.NewSyscallError("close", unix.Close(fd))
}

// Reserve makes sure that a transaction whose messages take size bytes can be sent.
func (c *Conn) Reserve(size int) error {
	size += 2 * HeaderSize
	if size <= c.capacity {
		return nil
	}
	// In a user namespace the kernel refuses SO_SNDBUFFORCE, and net.core.wmem_max is the limit.
	err := unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size)
	if err != nil {
		err = unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size)
	}
	granted, getErr := unix.GetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	if err := cmp.Or(err, getErr); err != nil {
		return fmt.Errorf("sizing the netlink socket's buffer: %w", err)
	}
	c.capacity = granted - sendOverhead
	if size > c.capacity {
		return fmt.Errorf("%w: %d bytes must be written at once, and net.core.wmem_max allows %d", unix.EMSGSIZE, size, c.capacity)
	}
	return nil
}

// Get asks for one object. Its attributes are valid only during the call of read,
// which is nil for a request that has no answer but success or failure.
func (c *Conn) Get(kind uint16, request Attrs, read func(Attrs)) error {
	return c.query(kind, 0, request, read)
}

// Dump asks for every object that matches, and calls read for each message as
// it arrives. read must not use the Conn. Objects can be skipped or repeated if
// others of those that match come or go meanwhile.
func (c *Conn) Dump(kind uint16, request Attrs, read func(Attrs)) error {
	return c.query(kind, unix.NLM_F_DUMP, request, read)
}

// getsPerWrite keeps the answers to one write within the default socket buffer.
const getsPerWrite = 32

// GetEach is Get for count objects, with far fewer system calls. It passes over those that do not exist.
func (c *Conn) GetEach(ctx context.Context, kind uint16, count int, request func(int, *Builder), read func(int, Attrs)) error {
	var b Builder
	for first := 0; first < count; first += getsPerWrite {
		b.Reset()
		for i := range min(getsPerWrite, count-first) {
			start := b.Len()
			b.data = appendHeader(b.data, uint16(c.subsystem)<<8|kind, 0, uint32(i), c.family)
			request(first+i, &b)
			binary.NativeEndian.PutUint32(b.data[start:], uint32(b.Len()-start))
		}
		var failure error
		err := c.exchange(b.data, func(r reply) {
			if errno := r.errno(); errno == 0 {
				read(first+int(r.sequence), r.body[HeaderSize-unix.SizeofNlMsghdr:])
			} else if errno != unix.ENOENT {
				failure = errno
			}
		})
		if err := cmp.Or(err, failure, ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) query(kind, flags uint16, request Attrs, read func(Attrs)) error {
	message := appendHeader(make([]byte, 0, HeaderSize+len(request)), uint16(c.subsystem)<<8|kind, flags, 0, c.family)
	message = append(message, request...)
	binary.NativeEndian.PutUint32(message, uint32(len(message)))
	var failure error
	err := c.exchange(message, func(r reply) {
		if errno := r.errno(); errno != 0 {
			failure = errno
		} else if r.kind >= unix.NLMSG_MIN_TYPE && read != nil {
			read(r.body[HeaderSize-unix.SizeofNlMsghdr:])
		}
	})
	return cmp.Or(err, failure)
}

type reply struct {
	kind     uint16
	sequence uint32
	// body has at least four bytes: an error number, or the netfilter header.
	body []byte
}

func (r reply) errno() unix.Errno {
	if r.kind != unix.NLMSG_ERROR && r.kind != unix.NLMSG_DONE {
		return 0
	}
	return unix.Errno(-int32(binary.NativeEndian.Uint32(r.body)))
}

// exchange sends a request, and reads until the socket is empty, so that no
// reply is left for the next one. Each read makes the kernel go on with a dump.
func (c *Conn) exchange(request []byte, read func(reply)) (overrun error) {
	if err := c.Reserve(len(request) - 2*HeaderSize); err != nil {
		return err
	}
	if _, err := unix.Write(c.fd, request); err != nil {
		return os.NewSyscallError("netlink write", err)
	}
	for {
		n, err := unix.Read(c.fd, c.readBuffer)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return overrun
		case errors.Is(err, unix.ENOBUFS) && overrun == nil:
			overrun = os.NewSyscallError("netlink read", err)
			continue
		case err != nil:
			return os.NewSyscallError("netlink read", err)
		}
		overrun = cmp.Or(parseReplies(c.readBuffer[:n], read), overrun)
	}
}

// parseReplies calls read for each message in one datagram.
func parseReplies(data []byte, read func(reply)) error {
	for len(data) >= HeaderSize {
		size := int(binary.NativeEndian.Uint32(data))
		if size < HeaderSize || size > len(data) {
			return errors.New("a netlink reply was cut short")
		}
		read(reply{
			kind:     binary.NativeEndian.Uint16(data[4:]),
			sequence: binary.NativeEndian.Uint32(data[8:]), body: data[unix.SizeofNlMsghdr:size],
		})
		data = data[min(align(size), len(data)):]
	}
	return nil
}

// appendHeader starts a message that has no attributes yet.
func appendHeader(data []byte, kind, flags uint16, sequence uint32, family uint8) []byte {
	data = binary.NativeEndian.AppendUint32(data, HeaderSize)
	data = binary.NativeEndian.AppendUint16(data, kind)
	data = binary.NativeEndian.AppendUint16(data, unix.NLM_F_REQUEST|flags)
	data = binary.NativeEndian.AppendUint32(data, sequence)
	data = binary.NativeEndian.AppendUint32(data, 0)
	return append(data, family, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES)
}
