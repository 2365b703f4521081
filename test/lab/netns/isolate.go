package netns

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// insideVariable tells the second run of the program from the first.
const insideVariable = "SWITCHYARD_LAB_INSIDE"

var isolated atomic.Bool

// Isolated reports whether this process runs in the sandbox of [Isolate].
func Isolated() bool { return isolated.Load() }

// Main is the whole of a TestMain: it runs the tests in the sandbox of [Isolate].
func Main(m interface{ Run() int }) {
	if _, err := Isolate(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// Isolate runs the program again, from the start, in a sandbox: a network
// namespace with only a loopback, an empty /run, and a PID namespace, so that no
// descendant outlives it. A user who is not root becomes root of a user
// namespace. Call it before doing anything that must not happen twice.
//
// The first run passes signals on and exits with the second's status; it
// returns only an error. The second run gets one listener for each TCP address
// in hostAddresses, bound in the network that the program was started in.
func Isolate(hostAddresses ...string) ([]net.Listener, error) {
	if os.Getenv(insideVariable) == "" || os.Getpid() != 1 {
		status, err := runInside(hostAddresses)
		if err != nil {
			return nil, err
		}
		os.Exit(status)
	}
	if err := furnish(); err != nil {
		return nil, fmt.Errorf("preparing the sandbox: %w%s", err, privilegeHint(err))
	}
	isolated.Store(true)
	return inheritListeners(hostAddresses)
}

func runInside(hostAddresses []string) (status int, err error) {
	self, err := os.Executable()
	if err != nil {
		return 0, fmt.Errorf("finding this program: %w", err)
	}
	cmd := &exec.Cmd{
		Path: self, Args: os.Args, Env: append(os.Environ(), insideVariable+"=1"),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: sandboxAttributes(),
	}
	for _, address := range hostAddresses {
		socket, err := listenFile(address)
		if err != nil {
			return 0, err
		}
		defer socket.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, socket)
	}

	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	defer signal.Stop(signals)
	runtime.LockOSThread() // the parent-death signal follows this thread
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return 0, fmt.Errorf("entering new namespaces: %w%s", err, privilegeHint(err))
	}
	for _, socket := range cmd.ExtraFiles {
		socket.Close() // so that closing a listener inside frees its port
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // fails only once the child is gone
		}
	}()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, fmt.Errorf("waiting for the sandbox: %w", err)
	}
	if ended := cmd.ProcessState.Sys().(syscall.WaitStatus); ended.Signaled() {
		return 128 + int(ended.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}

func sandboxAttributes() *syscall.SysProcAttr {
	attributes := &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
	}
	if os.Geteuid() != 0 {
		attributes.Cloneflags |= unix.CLONE_NEWUSER
		attributes.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attributes.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return attributes
}

func privilegeHint(err error) string {
	if errors.Is(err, os.ErrPermission) || errors.Is(err, unix.ENOSPC) {
		return " (run as root with CAP_SYS_ADMIN, or allow unprivileged user namespaces)"
	}
	return ""
}

// furnish makes the fresh namespaces usable.
func furnish() error {
	// Without this, the mounts below would spread to the host.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("making mounts private: %w", err)
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mounting /proc: %w", err)
	}
	if err := unix.Mount("tmpfs", "/run", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"); err != nil {
		return fmt.Errorf("mounting /run: %w", err)
	}
	return errors.Join(
		raiseLoopback(),
		os.Unsetenv(insideVariable),
		// An ordinary user's PATH often lacks the folders that hold iptables.
		os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"),
	)
}

func listenFile(address string) (*os.File, error) {
	l, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	defer l.Close()
	return l.(*net.TCPListener).File()
}

func inheritListeners(hostAddresses []string) ([]net.Listener, error) {
	const firstExtraFile = 3
	var listeners []net.Listener
	for i, address := range hostAddresses {
		socket := os.NewFile(uintptr(firstExtraFile+i), address)
		l, err := net.FileListener(socket)
		socket.Close()
		if err != nil {
			return nil, fmt.Errorf("taking over the listener on %s: %w", address, err)
		}
		listeners = append(listeners, l)
	}
	return listeners, nil
}
