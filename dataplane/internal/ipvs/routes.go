package ipvs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// During a drain, a Service's address must stay local for its old connections. But the node
// dials an address that it holds from that very address, and such a connection breaks when
// the address goes. So a local route takes the address's place, and names another source.
const (
	// routeProtocol marks those routes as ours. No routing daemon is registered for it.
	routeProtocol = 0x53
	// routeMetric keeps a route apart from the one that the kernel has for the address itself.
	routeMetric   = 1024
	loopbackIndex = 1
)

// routeInstead replaces an address on the link by a route. The source may be invalid.
func (k *kernel) routeInstead(addr, source netip.Addr) error {
	if err := k.link.handle.RouteReplace(&netlink.Route{
		Dst: hostAddr(addr).IPNet, Src: source.AsSlice(), LinkIndex: loopbackIndex, Priority: routeMetric,
		Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Protocol: routeProtocol,
	}); err != nil {
		return fmt.Errorf("adding a local route for %s: %w", addr, err)
	}
	return k.link.unbind(addr)
}

func (k *kernel) routes() (map[netip.Addr]netlink.Route, error) {
	filter := &netlink.Route{Table: unix.RT_TABLE_LOCAL, Protocol: routeProtocol}
	listed, err := k.link.handle.RouteListFiltered(addressFamily(k.family), filter, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_PROTOCOL)
	if errors.Is(err, netlink.ErrDumpInterrupted) {
		return k.routes()
	} else if err != nil {
		return nil, fmt.Errorf("listing the local routes: %w", err)
	}
	routes := map[netip.Addr]netlink.Route{}
	for _, route := range listed {
		if addr, ok := netip.AddrFromSlice(route.Dst.IP); ok {
			routes[addr.Unmap()] = route
		}
	}
	return routes, nil
}

// removeRoutes deletes all our routes but those to keep.
func (k *kernel) removeRoutes(keep set[netip.Addr]) error {
	routes, err := k.routes()
	for addr, route := range routes {
		if keep.has(addr) {
			continue
		}
		if err := k.link.handle.RouteDel(&route); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("deleting the local route for %s: %w", addr, err)
		}
	}
	return err
}

// RemoveRoutes deletes what a drain that was cut short has left.
func RemoveRoutes(family state.Family) error {
	return withLoadedKernel(family, func(k *kernel) error { return k.removeRoutes(nil) })
}

// connectionSources counts this node's own open TCP connections, and its connected UDP
// sockets, by their source address. Such a socket can no longer send once that address is not local.
//
//nolint:staticcheck // The netlink call that replaces /proc needs a module that not every kernel has.
func connectionSources(family state.Family) (map[netip.Addr]int, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	// An IPv6 socket can have an IPv4 connection. A kernel without IPv6 has no such files.
	tcp, tcpErr := proc.NetTCP6()
	udp, udpErr := proc.NetUDP6()
	sockets := slices.Concat(tcp, procfs.NetTCP(udp))
	if family == state.IPv4 {
		tcp, tcpErr = proc.NetTCP()
		udp, udpErr = proc.NetUDP()
		sockets = slices.Concat(sockets, tcp, procfs.NetTCP(udp))
	}
	sources := map[netip.Addr]int{}
	for _, socket := range sockets {
		if addr, _ := netip.AddrFromSlice(socket.LocalAddr); socket.RemPort != 0 && socket.St != unix.BPF_TCP_TIME_WAIT {
			sources[addr.Unmap()]++
		}
	}
	return sources, errors.Join(tcpErr, udpErr)
}
