package ipvs

import (
	"errors"
	"fmt"
	"net/netip"

	moby "github.com/moby/ipvs"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// table is the kernel's list of virtual servers, which both families and any
// other program share.
type table struct{ handle *moby.Handle }

func addressFamily(family state.Family) int {
	return [...]int{state.IPv4: unix.AF_INET, state.IPv6: unix.AF_INET6}[family]
}

func toMoby(socket state.Socket, t serverConfig) *moby.Service {
	return &moby.Service{
		AddressFamily: uint16(addressFamily(state.FamilyOf(socket.Addr))),
		Address:       socket.Addr.AsSlice(), Protocol: uint16(socket.Protocol), Port: socket.Port,
		SchedName: t.scheduler, PEName: t.persistenceEngine, Flags: t.flags, Timeout: t.timeout, Netmask: t.netmask,
	}
}

func serverError(doing string, socket state.Socket, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s virtual server %s: %w", doing, socket, err)
}

func (t *table) get(socket state.Socket) (_ serverConfig, exists bool, _ error) {
	s, err := t.handle.GetService(toMoby(socket, serverConfig{}))
	if errors.Is(err, unix.ESRCH) {
		return serverConfig{}, false, nil
	} else if err != nil {
		return serverConfig{}, false, serverError("reading", socket, err)
	}
	return serverConfig{s.SchedName, s.PEName, s.Flags &^ flagHashed, s.Timeout, s.Netmask}, true, nil
}

func (t *table) has(socket state.Socket) (bool, error) {
	_, exists, err := t.get(socket)
	return exists, err
}

func (t *table) create(socket state.Socket, want serverConfig) error {
	return serverError("creating", socket, t.handle.NewService(toMoby(socket, want)))
}

func (t *table) update(socket state.Socket, want serverConfig) error {
	return serverError("changing", socket, t.handle.UpdateService(toMoby(socket, want)))
}

// delete succeeds if there is no such server.
func (t *table) delete(socket state.Socket) error {
	if err := t.handle.DelService(toMoby(socket, serverConfig{})); !errors.Is(err, unix.ESRCH) {
		return serverError("deleting", socket, err)
	}
	return nil
}

func (t *table) destinations(socket state.Socket) ([]destination, error) {
	found, err := t.handle.GetDestinations(toMoby(socket, serverConfig{}))
	if err != nil {
		return nil, serverError("listing the destinations of", socket, err)
	}
	destinations := make([]destination, len(found))
	for i, d := range found {
		addr, _ := netip.AddrFromSlice(d.Address)
		destinations[i] = destination{
			target:        netip.AddrPortFrom(addr, d.Port),
			weight:        d.Weight,
			misconfigured: d.ConnectionFlags&moby.ConnFwdMask != moby.ConnFwdMasq || d.UpperThreshold != 0 || d.LowerThreshold != 0,
			connections:   d.ActiveConnections + d.InactiveConnections,
		}
	}
	return destinations, nil
}

// destinationsIfAny is destinations, for a server that may not exist.
func (t *table) destinationsIfAny(socket state.Socket) ([]destination, error) {
	if exists, err := t.has(socket); !exists {
		return nil, err
	}
	return t.destinations(socket)
}

func (t *table) addDestination(socket state.Socket, target netip.AddrPort) error {
	return onDestination("adding", t.handle.NewDestination, socket, target, 1)
}

func (t *table) setWeight(socket state.Socket, target netip.AddrPort, weight int) error {
	return onDestination("changing", t.handle.UpdateDestination, socket, target, weight)
}

func (t *table) deleteDestination(socket state.Socket, target netip.AddrPort) error {
	return onDestination("deleting", t.handle.DelDestination, socket, target, 0)
}

func onDestination(doing string, call func(*moby.Service, *moby.Destination) error, socket state.Socket, target netip.AddrPort, weight int) error {
	err := call(toMoby(socket, serverConfig{}), &moby.Destination{
		Address: target.Addr().AsSlice(), Port: target.Port(), Weight: weight, ConnectionFlags: moby.ConnFwdMasq,
	})
	if err != nil {
		return serverError(fmt.Sprintf("%s destination %s of", doing, target), socket, err)
	}
	return nil
}
