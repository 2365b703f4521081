// Package netns owns throwaway network namespaces, and the sandbox that keeps
// a whole process away from the machine's own. It names nothing on the host and
// knows nothing of Kubernetes.
package netns

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// Namespace is a network namespace held only by a descriptor. The kernel
// removes it once that, and every socket and process inside it, is gone.
type Namespace struct {
	file *os.File
}

// New makes a namespace whose only link is its loopback, which is up. The
// caller must be root or have called [Isolate].
func New() (*Namespace, error) {
	ns := &Namespace{}
	err := visit(
		func() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNET)) },
		func() (err error) {
			if err := raiseLoopback(); err != nil {
				return err
			}
			ns.file, err = os.Open(threadNamespace)
			return err
		})
	if err != nil {
		return nil, fmt.Errorf("making a network namespace: %w", err)
	}
	return ns, nil
}

// Close lets go of the namespace.
func (ns *Namespace) Close() error { return ns.file.Close() }

// Fd returns the descriptor, for netlink calls that take one. It is valid until Close.
func (ns *Namespace) Fd() int { return int(ns.file.Fd()) }

// Do calls f inside the namespace, on the calling goroutine. Sockets that f
// opens and programs that it runs stay inside. Goroutines that f starts are
// NOT inside: they run in the process's own namespace.
func (ns *Namespace) Do(f func() error) error {
	return visit(func() error { return enter(ns.file) }, f)
}

// Listen is [net.Listen] inside the namespace.
func (ns *Namespace) Listen(network, address string) (l net.Listener, err error) {
	err = ns.Do(func() error {
		l, err = net.Listen(network, address)
		return err
	})
	return l, err
}

// ListenPacket is [net.ListenPacket] inside the namespace.
func (ns *Namespace) ListenPacket(network, address string) (c net.PacketConn, err error) {
	err = ns.Do(func() error {
		c, err = net.ListenPacket(network, address)
		return err
	})
	return c, err
}

// Dial connects from inside the namespace, and fits the dial hooks of net/http
// and client-go. The address must hold a literal IP, because names are resolved
// on other goroutines, which are outside.
func (ns *Namespace) Dial(ctx context.Context, network, address string) (c net.Conn, err error) {
	if host, _, _ := net.SplitHostPort(address); net.ParseIP(host) == nil {
		return nil, fmt.Errorf("dialling %q in a namespace: want a literal IP and a port", address)
	}
	err = ns.Do(func() error {
		c, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return c, err
}

// visit moves this thread with leave, calls f, and moves it back, even if f
// panics. Discarding the thread instead would kill any child that was forked
// from it with a parent-death signal.
func visit(leave, f func() error) error {
	runtime.LockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer home.Close()
	if err := leave(); err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer func() {
		if err := enter(home); err != nil {
			panic(fmt.Errorf("a thread is stranded in a network namespace: %w", err))
		}
		runtime.UnlockOSThread()
	}()
	return f()
}

// enter holds the file open during the call, so that a concurrent Close cannot
// make its number stand for another namespace.
func enter(namespace *os.File) error {
	raw, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) }); closed != nil {
		return fmt.Errorf("entering a network namespace: %w", closed)
	}
	return os.NewSyscallError("setns", err)
}

func raiseLoopback() error {
	lo, err := netlink.LinkByName("lo")
	if err == nil {
		err = netlink.LinkSetUp(lo)
	}
	if err != nil {
		return fmt.Errorf("bringing up the loopback link: %w", err)
	}
	return nil
}
