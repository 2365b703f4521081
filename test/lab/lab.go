// Package lab builds a small dual-stack cluster network out of namespaces:
// nodes, pods and plain hosts, the servers and probes that judge forwarding by
// real packets, and the processes that run on them.
//
// A lab exists only inside the sandbox of [netns.Isolate], so it cannot touch
// the machine's network and nothing of it outlives the program. The program's
// own namespace is on the fabric, so ordinary clients can dial any host's IP.
//
// The lab is test code. Of the product only the demo uses it, and for its sake
// this package must not import testing.
package lab

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// maxLabs is the number of /16 ranges in 172.16.0.0/12, one for each fabric.
const maxLabs = 16

// Lab is a set of hosts on one switch, the fabric. It is safe for concurrent use.
type Lab struct {
	// Fabric is the hosts' subnet. Its first address is the program's own, and
	// everyone's default route: what is sent there for others vanishes.
	Fabric Prefixes
	// Dir is a folder in memory that goes with the lab.
	Dir string

	bridge netlink.Link

	mu          sync.Mutex
	lastAddress uint16
	hosts       []*Host

	routing  sync.Mutex // held while the nodes' routes to each other change
	nodes    []*Node
	lastNode int
}

// New makes an empty lab. At most 16 can exist at once.
func New() (*Lab, error) {
	if !netns.Isolated() {
		return nil, errors.New("a lab needs a sandbox: call netns.Isolate or netns.Main first")
	}
	// The program's namespace only switches: it must neither route nor filter.
	if err := errors.Join(setSysctls(hostSysctls), filterBridges(false)); err != nil {
		return nil, err
	}
	for slot := range maxLabs {
		l := &Lab{
			Fabric:      prefixes(fmt.Sprintf("172.%d.0.0/16", 16+slot), fmt.Sprintf("fd00:%d::/64", 16+slot)),
			lastAddress: 1,
		}
		var err error
		l.bridge, err = addBridge(fmt.Sprintf("fabric%d", slot), l.Fabric.Nth(1).within(l.Fabric))
		if errors.Is(err, unix.EEXIST) {
			continue
		}
		if err == nil {
			l.Dir, err = os.MkdirTemp("/run", "lab")
		}
		if err != nil {
			return nil, fmt.Errorf("making a lab: %w", err)
		}
		return l, nil
	}
	return nil, fmt.Errorf("making a lab: %d are open already", maxLabs)
}

// Close ends the lab's processes and removes its hosts and files.
func (l *Lab) Close() error {
	var errs []error
	for _, h := range slices.Backward(l.Hosts()) {
		errs = append(errs, h.Remove())
	}
	return errors.Join(append(errs, netlink.LinkDel(l.bridge), os.RemoveAll(l.Dir))...)
}

// Hosts returns every host, node and pod, oldest first.
func (l *Lab) Hosts() []*Host {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.hosts)
}

// nextAddress never repeats itself, so no neighbour cache is ever stale.
func (l *Lab) nextAddress() (uint16, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.lastAddress == math.MaxUint16-1 {
		return 0, errors.New("the fabric has no address left")
	}
	l.lastAddress++
	return l.lastAddress, nil
}

// newHost makes a host that is not plugged in anywhere.
func (l *Lab) newHost(name string, ip Addrs) (*Host, error) {
	h := &Host{Name: name, IP: ip, Dir: filepath.Join(l.Dir, name), lab: l}
	if err := os.Mkdir(h.Dir, 0o755); err != nil {
		return nil, err // also when the name is taken
	}
	h.onRemove(func() error { return os.RemoveAll(h.Dir) })
	var err error
	if h.Net, err = netns.New(); err != nil {
		return nil, errors.Join(err, h.Remove())
	}
	h.onRemove(h.Net.Close)
	if err := h.Net.Do(func() error { return setSysctls(hostSysctls) }); err != nil {
		return nil, errors.Join(err, h.Remove())
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.hosts = append(l.hosts, h)
	h.onRemove(func() error {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.hosts = slices.DeleteFunc(l.hosts, func(other *Host) bool { return other == h })
		return nil
	})
	return h, nil
}
