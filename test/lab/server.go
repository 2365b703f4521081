package lab

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Serve answers probes over TCP and UDP on the ports, at every address of the
// host, until it is removed.
func (h *Host) Serve(ports ...uint16) error {
	for _, port := range ports {
		for _, wildcard := range everywhere {
			address := netip.AddrPortFrom(wildcard.Addr(), port)
			if err := errors.Join(h.ServeAt(TCP, address), h.ServeAt(UDP, address)); err != nil {
				return err
			}
		}
	}
	return nil
}

// ServeAt answers probes at one address until the host is removed. To each line
// it adds the host's name, the port and the source that it saw, and sends it
// back. Connections last for as long as the client likes.
func (h *Host) ServeAt(protocol Protocol, address netip.AddrPort) error {
	family := FamilyOf(address.Addr())
	socket, err := h.socket(protocol, family, func(fd int) error {
		if err := unix.Bind(fd, sockaddr(address)); err != nil {
			return os.NewSyscallError("bind", err)
		}
		switch {
		case protocol != UDP:
			return unix.Listen(fd, unix.SOMAXCONN)
		case family == IPv4:
			return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
		default:
			return unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1)
		}
	})
	if err == nil {
		defer socket.Close() // the server has a copy
		s := server{h, address.Port()}
		if protocol == UDP {
			err = s.startDatagrams(socket)
		} else {
			err = s.startStreams(socket)
		}
	}
	if err != nil {
		return fmt.Errorf("serving %s %s on %s: %w", protocol, address, h, err)
	}
	return nil
}

type server struct {
	host *Host
	port uint16
}

func (s server) answer(question string, source netip.AddrPort) []byte {
	return fmt.Appendf(nil, "%s %q %d %s\n", strings.TrimSpace(question), s.host.Name, s.port, source)
}

func (s server) startDatagrams(socket *os.File) error {
	packets, err := net.FilePacketConn(socket)
	if err != nil {
		return err
	}
	s.host.onRemove(packets.Close)
	go func() {
		conn := packets.(*net.UDPConn)
		question, info := make([]byte, 64), make([]byte, 64)
		for {
			n, infoLength, _, source, err := conn.ReadMsgUDPAddrPort(question, info)
			if err != nil {
				return
			}
			// Handing the packet's information back answers from the address that was
			// asked. An answer that cannot be sent shows at the prober, as a drop.
			_, _, _ = conn.WriteMsgUDPAddrPort(s.answer(string(question[:n]), source), info[:infoLength], source)
		}
	}()
	return nil
}

func (s server) startStreams(socket *os.File) error {
	listener, err := net.FileListener(socket)
	if err != nil {
		return err
	}
	s.host.accept(listener, func(conn net.Conn) {
		source := conn.RemoteAddr().(*net.TCPAddr).AddrPort()
		for questions := bufio.NewScanner(conn); questions.Scan(); {
			if _, err := conn.Write(s.answer(questions.Text(), source)); err != nil {
				return
			}
		}
	})
	return nil
}

// Expose relays a listener's connections to a TCP port of the host. With a
// listener from [netns.Isolate], that opens the port to the user's shell.
func (h *Host) Expose(listener net.Listener, port uint16) {
	h.accept(listener, func(outer net.Conn) {
		inner, err := h.Net.Dial(context.Background(), "tcp", h.Addr(port).String())
		if err != nil {
			return
		}
		defer inner.Close()
		go func() {
			_, _ = io.Copy(inner, outer)
			_ = inner.(*net.TCPConn).CloseWrite()
		}()
		_, _ = io.Copy(outer, inner)
	})
}

// accept handles each connection on its own goroutine, and closes the listener
// and the connections when the host is removed.
func (h *Host) accept(listener net.Listener, handle func(net.Conn)) {
	ctx, cancel := context.WithCancel(context.Background())
	h.onRemove(func() error {
		cancel()
		return listener.Close()
	})
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { conn.Close() })()
				handle(conn)
			}()
		}
	}()
}
