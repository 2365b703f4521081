package lab

import (
	"bufio"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Target is what a probe dials, and how.
type Target struct {
	Protocol Protocol
	Address  netip.AddrPort
	// Source and SourcePort are chosen by the kernel when zero.
	Source     netip.Addr
	SourcePort uint16
	// Mark is the packet mark that the socket's packets start with.
	Mark uint32
}

// To returns the target at an address and port.
func (p Protocol) To(address netip.Addr, port uint16) Target {
	return Target{Protocol: p, Address: netip.AddrPortFrom(address, port)}
}

// Family returns the family of the target's address.
func (t Target) Family() Family { return FamilyOf(t.Address.Addr()) }

// From returns the target dialled from whichever of the sources has its family.
func (t Target) From(sources Addrs) Target {
	t.Source = sources[t.Family()]
	return t
}

func (t Target) String() string {
	if t.Source.IsValid() {
		return fmt.Sprintf("%s %s (as %s)", t.Protocol, t.Address, t.Source)
	}
	return fmt.Sprintf("%s %s", t.Protocol, t.Address)
}

// Outcome is what became of a probe.
type Outcome string

// The outcomes of a probe.
const (
	Reached Outcome = "reached" // a lab server answered
	Refused Outcome = "refused" // by a reset, or by ICMP port-unreachable
	Dropped Outcome = "dropped" // nothing came back in time
	Failed  Outcome = "failed"  // anything else: see Result.Err
)

// Result is the outcome of a probe, with the answer or the error.
type Result struct {
	Outcome Outcome
	Server  string         // the name of the host that answered
	Port    uint16         // the port that it answered on
	Source  netip.AddrPort // the client, as it saw it
	Err     error          // nil exactly when a server was reached
}

func (r Result) String() string {
	switch r.Outcome {
	case Reached:
		return fmt.Sprintf("reached %s:%d from %s", r.Server, r.Port, r.Source.Addr())
	case Failed:
		return fmt.Sprintf("failed: %v", r.Err)
	default:
		return string(r.Outcome)
	}
}

func failure(err error) Result {
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return Result{Outcome: Refused, Err: err}
	case errors.Is(err, os.ErrDeadlineExceeded):
		return Result{Outcome: Dropped, Err: err}
	default:
		return Result{Outcome: Failed, Err: err}
	}
}

// Probe asks one question over a new connection. It waits up to timeout for
// the connection, and as long again for the answer.
func (h *Host) Probe(target Target, timeout time.Duration) Result {
	conn, err := h.Connect(target, timeout)
	if err != nil {
		return failure(err)
	}
	defer conn.Close()
	return conn.Ask(timeout)
}

// Conn is a lasting connection, or a UDP flow from one source port. It is for
// one goroutine at a time.
type Conn struct {
	socket  *os.File
	answers *bufio.Reader
	asked   int
}

// Connect opens a connection, which the caller closes.
func (h *Host) Connect(target Target, timeout time.Duration) (*Conn, error) {
	socket, err := h.socket(target.Protocol, target.Family(), func(fd int) error { return h.startConnecting(fd, target) })
	if err == nil {
		if err = awaitConnection(socket, timeout); err != nil {
			socket.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("connecting from %s to %s: %w", h, target, err)
	}
	return &Conn{socket: socket, answers: bufio.NewReaderSize(socket, 512)}, nil
}

func (h *Host) startConnecting(fd int, target Target) error {
	source := target.Source
	if !source.IsValid() {
		source = everywhere[target.Family()].Addr()
		if target.Protocol == SCTP {
			source = h.IP[target.Family()] // unbound, it would be multihomed, which NAT breaks
		}
	}
	if !source.IsUnspecified() || target.SourcePort != 0 {
		if err := unix.Bind(fd, sockaddr(netip.AddrPortFrom(source, target.SourcePort))); err != nil {
			return os.NewSyscallError("bind", err)
		}
	}
	if target.Protocol == SCTP {
		// Or else an ICMP error that comes after connect has returned wakes nobody.
		level, option := unix.IPPROTO_IP, unix.IP_RECVERR
		if target.Family() == IPv6 {
			level, option = unix.IPPROTO_IPV6, unix.IPV6_RECVERR
		}
		if err := unix.SetsockoptInt(fd, level, option, 1); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	if target.Mark != 0 {
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, int(target.Mark)); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	if err := unix.Connect(fd, sockaddr(target.Address)); !errors.Is(err, unix.EINPROGRESS) {
		return os.NewSyscallError("connect", err)
	}
	return nil
}

// awaitConnection reads SO_ERROR before it first waits. Over veth links an ICMP
// error arrives while connect still holds the socket, so the kernel only notes
// it there, and would otherwise report it a second later, after sending again.
func awaitConnection(socket *os.File, timeout time.Duration) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	if err := socket.SetWriteDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	var outcome error
	err = raw.Write(func(fd uintptr) (done bool) {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
		var errno int
		if errno, outcome = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); errno != 0 {
			outcome = unix.Errno(errno)
		}
		return outcome != nil || ready > 0
	})
	return errors.Join(err, outcome)
}

// Ask sends one question and waits up to timeout for its answer.
func (c *Conn) Ask(timeout time.Duration) Result {
	if err := c.socket.SetDeadline(time.Now().Add(timeout)); err != nil {
		return failure(err)
	}
	c.asked++
	// The sender's own rules fail a datagram with EPERM whether they drop or
	// reject it. Only what comes back tells which.
	if _, err := fmt.Fprintln(c.socket, c.asked); err != nil && !errors.Is(err, unix.EPERM) {
		return failure(err)
	}
	for {
		line, err := c.answers.ReadString('\n')
		if err != nil {
			return failure(err)
		}
		result := Result{Outcome: Reached}
		var question int
		var source string
		if _, err = fmt.Sscanf(line, "%d %q %d %s", &question, &result.Server, &result.Port, &source); err == nil {
			result.Source, err = netip.ParseAddrPort(source)
		}
		if err != nil {
			return failure(fmt.Errorf("the answer %q is not a lab server's", line))
		}
		if question == c.asked { // or else a late answer to an earlier one
			return result
		}
	}
}

// Close ends the connection.
func (c *Conn) Close() error { return c.socket.Close() }
