package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// Protocol is a transport protocol, spelled as in Kubernetes.
type Protocol string

// The protocols that Services carry.
const (
	TCP  Protocol = "TCP"
	UDP  Protocol = "UDP"
	SCTP Protocol = "SCTP"
)

// socket opens a socket in the host and calls prepare with it. Package net is
// of no use here: it has no SCTP, and hides the errors of a pending connection.
func (h *Host) socket(protocol Protocol, family Family, prepare func(fd int) error) (*os.File, error) {
	domain := [...]int{unix.AF_INET, unix.AF_INET6}[family]
	var kind, number int
	switch protocol {
	case TCP:
		kind, number = unix.SOCK_STREAM, unix.IPPROTO_TCP
	case UDP:
		kind, number = unix.SOCK_DGRAM, unix.IPPROTO_UDP
	case SCTP:
		kind, number = unix.SOCK_STREAM, unix.IPPROTO_SCTP
	default:
		return nil, fmt.Errorf("unknown protocol %q", protocol)
	}
	var fd int
	err := h.Net.Do(func() (err error) {
		fd, err = unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, number)
		return os.NewSyscallError("socket", err)
	})
	if err != nil {
		return nil, err
	}
	if family == IPv6 {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1)
	}
	if kind == unix.SOCK_STREAM {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	}
	if err == nil {
		err = prepare(fd)
	}
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), string(protocol)), nil
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}
