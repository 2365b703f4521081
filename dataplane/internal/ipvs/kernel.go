package ipvs

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	moby "github.com/moby/ipvs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// procFile exists while the kernel has IPVS. Looking at it,
// unlike asking through netlink, loads no module.
var procFile = "/proc/thread-self/net/ip_vs"

func loaded() bool {
	_, err := os.Stat(procFile)
	return err == nil
}

// kernel holds one family's lasting sockets.
type kernel struct {
	family state.Family
	table  *table
	link   *link
	sets   *ipset.Conn
}

// openKernel must be called only if IPVS is loaded: moby/ipvs looks for it once
// in the life of a process.
func openKernel(family state.Family) (*kernel, error) {
	sets, err := ipset.Open()
	if err != nil {
		return nil, err
	}
	routing, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("opening a routing socket: %w", err), sets.Close())
	}
	servers, err := moby.New("")
	if err != nil {
		routing.Close()
		return nil, errors.Join(fmt.Errorf("opening an IPVS socket: %w", err), sets.Close())
	}
	return &kernel{family, &table{servers}, &link{handle: routing}, sets}, nil
}

func (k *kernel) close() error {
	k.table.handle.Close()
	k.link.handle.Close()
	return k.sets.Close()
}

// entries lists an ipset, taking one that does not exist as empty.
func (k *kernel) entries(name string) (set[ipset.Entry], error) {
	entries, err := k.sets.List(name)
	if errors.Is(err, ipset.ErrNoSet) {
		return nil, nil
	}
	return entries, err
}

// inventory is what one proxy has made, according to its ipsets.
type inventory struct {
	sets []string // the names of kube-proxy's ipsets
	// entries has what each of those holds, by its name without the prefix.
	entries map[string]set[ipset.Entry]
	// servers has kube-proxy's NodePorts without an address.
	servers set[state.Socket]
	addrs   set[netip.Addr]
}

func (k *kernel) ourInventory() (inventory, error) {
	found := inventory{servers: set[state.Socket]{}, addrs: set[netip.Addr]{}}
	servers, serversErr := k.entries(ownServers.in(k.family).Name)
	for entry := range servers {
		found.servers.add(entry.Socket)
	}
	addrs, addrsErr := k.entries(ownAddresses.in(k.family).Name)
	for entry := range addrs {
		found.addrs.add(entry.Addr)
	}
	return found, errors.Join(serversErr, addrsErr)
}

func (i inventory) hasServer(socket state.Socket, nodeAddrs set[netip.Addr]) bool {
	return i.servers.has(socket) ||
		nodeAddrs.has(socket.Addr) && i.servers.has(state.Socket{Protocol: socket.Protocol, Port: socket.Port})
}

// sockets returns every socket for which hasServer is true.
func (i inventory) sockets(nodeAddrs set[netip.Addr]) (sockets []state.Socket) {
	for socket := range i.servers {
		if socket.Addr.IsValid() {
			sockets = append(sockets, socket)
			continue
		}
		for addr := range nodeAddrs {
			sockets = append(sockets, state.Socket{Addr: addr, Protocol: socket.Protocol, Port: socket.Port})
		}
	}
	return sockets
}
