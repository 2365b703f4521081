package demo

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// findPrograms points the lab at the first folder that holds both planes: this
// program's own, or one on PATH.
func findPrograms() error {
	self, err := os.Executable()
	if err != nil {
		return fmt.Errorf("finding this program: %w", err)
	}
	for _, dir := range append([]string{filepath.Dir(self)}, filepath.SplitList(os.Getenv("PATH"))...) {
		_, noControlPlane := exec.LookPath(filepath.Join(dir, "switchyard-controlplane"))
		_, noAgent := exec.LookPath(filepath.Join(dir, "switchyard-agent"))
		if noControlPlane == nil && noAgent == nil {
			return os.Setenv("SWITCHYARD_BIN", dir)
		}
	}
	return fmt.Errorf("the demo needs switchyard-controlplane and switchyard-agent, together in %s or on PATH: run make build", filepath.Dir(self))
}

// enterSandbox returns two listeners on the loopback of the user's own shell.
func enterSandbox() (grpc, http net.Listener, _ error) {
	listeners, err := netns.Isolate(freeAddress(proxy.GRPCPort), freeAddress(proxy.HTTPPort))
	// A limit of zero on namespaces shows as a lack of space.
	if errors.Is(err, os.ErrPermission) || errors.Is(err, syscall.ENOSPC) {
		return nil, nil, fmt.Errorf("this host does not let you make namespaces: run the demo with sudo or, in a container, with --privileged\n  %w", err)
	} else if err != nil {
		return nil, nil, err
	}
	return listeners[0], listeners[1], nil
}

// freeAddress returns the usual port if it is free, and else leaves the choice to the kernel.
func freeAddress(usual int) string {
	address := fmt.Sprint("127.0.0.1:", usual)
	if listener, err := net.Listen("tcp", address); err != nil || listener.Close() != nil {
		return "127.0.0.1:0"
	}
	return address
}

// findIPTables returns a variant of iptables that works, if there is one. It
// runs in the sandbox, because listing a table can create it.
func findIPTables() (_ proxy.Mode, found bool) {
	for _, mode := range []proxy.Mode{proxy.IPTablesNFT, proxy.IPTablesLegacy} {
		if exec.Command(string(mode), "-t", "nat", "-S").Run() == nil {
			return mode, true
		}
	}
	return "", false
}
