package view

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// apiServers is the Service whose endpoints are the API servers.
const apiServers state.Name = "default/kubernetes"

// claims knows who wants each frontend, and which addresses are reserved.
type claims struct {
	options Options
	// markDirty is called for each Service whose spec may have changed.
	markDirty func(state.Name)

	bySocket map[state.Socket][]claim // in the order of compareClaims
	// standIns has the sockets that go to another Service than their first claimant.
	standIns map[state.Socket]state.Name
	// undecided has the sockets whose stand-in may have changed.
	undecided map[state.Socket]bool
	// byAddr has the Services that use an address as an external or load-balancer IP.
	byAddr map[netip.Addr]map[state.Name]bool
	hosts  map[netip.Addr]int // how many machines or servers have the address
	// reserved has the sockets of servers, and whether each one's address is surely a machine's.
	reserved map[state.Socket]bool
}

type claim struct {
	service *objects.Service
	kind    state.FrontendKind
}

// compareClaims puts a ClusterIP first, and then the oldest Service.
func compareClaims(a, b claim) int {
	aNamespace, aName := a.service.Name.Split()
	bNamespace, bName := b.service.Name.Split()
	return cmp.Or(trueFirst(a.kind == state.ClusterIP, b.kind == state.ClusterIP),
		cmp.Compare(a.service.Created, b.service.Created), cmp.Compare(aNamespace, bNamespace), cmp.Compare(aName, bName))
}

func newClaims(options Options, markDirty func(state.Name)) claims {
	return claims{
		options: options, markDirty: markDirty,
		bySocket:  map[state.Socket][]claim{},
		standIns:  map[state.Socket]state.Name{},
		undecided: map[state.Socket]bool{},
		byAddr:    map[netip.Addr]map[state.Name]bool{},
		hosts:     map[netip.Addr]int{},
	}
}

// Frontends yields all that a Service, which may be nil, lays claim to.
func Frontends(service *objects.Service) iter.Seq[state.Frontend] {
	return func(yield func(state.Frontend) bool) {
		if service == nil {
			return
		}
		for _, addresses := range service.Spec.Families {
			for _, port := range service.Spec.Ports {
				for frontend := range addresses.Frontends(port) {
					if !yield(frontend) {
						return
					}
				}
			}
		}
	}
}

// chosenFreely reports whether the Service's owner, and not the API server, picked the address.
func chosenFreely(kind state.FrontendKind) bool {
	return kind == state.ExternalIP || kind == state.LoadBalancerIP
}

// replace withdraws one version's claims and makes another's. Either may be nil.
func (c *claims) replace(old, next *objects.Service) {
	c.reopen(old)
	for f := range Frontends(old) {
		rivals := slices.DeleteFunc(c.bySocket[f.Socket], func(rival claim) bool { return rival.service == old })
		if c.bySocket[f.Socket] = rivals; len(rivals) == 0 {
			delete(c.bySocket, f.Socket)
		} else {
			c.markDirty(rivals[0].service.Name)
		}
		if delete(c.byAddr[f.Addr], old.Name); len(c.byAddr[f.Addr]) == 0 {
			delete(c.byAddr, f.Addr)
		}
	}
	for f := range Frontends(next) {
		rivals, own := c.bySocket[f.Socket], claim{next, f.Kind}
		if len(rivals) > 0 {
			c.markDirty(rivals[0].service.Name)
		}
		i, _ := slices.BinarySearchFunc(rivals, own, compareClaims)
		c.bySocket[f.Socket] = slices.Insert(rivals, i, own)
		if chosenFreely(f.Kind) {
			if c.byAddr[f.Addr] == nil {
				c.byAddr[f.Addr] = map[state.Name]bool{}
			}
			c.byAddr[f.Addr][next.Name] = true
		}
	}
}

// moveHost records that a machine's addresses have changed.
func (c *claims) moveHost(before, after []netip.Addr) {
	for _, addr := range before {
		if c.hosts[addr]--; c.hosts[addr] == 0 {
			delete(c.hosts, addr)
		}
	}
	for _, addr := range after {
		c.hosts[addr]++
	}
	for _, addr := range slices.Concat(before, after) {
		for name := range c.byAddr[addr] {
			c.markDirty(name)
		}
	}
}

// reserve keeps the sockets of API servers and replicas from being claimed. A
// Service that took one would cut nodes off from the only thing that could undo it.
func (c *claims) reserve(changed map[state.Name]bool, slicesOf func(state.Name) []*objects.Slice) {
	if c.reserved != nil && !changed[apiServers] && !changed[c.options.OwnService] {
		return
	}
	reserved := map[state.Socket]bool{}
	for _, own := range c.options.Reachable {
		reserved[state.Socket{Addr: own.Addr(), Protocol: state.TCP, Port: own.Port()}] = false
	}
	for _, server := range c.options.Servers {
		reserved[state.Socket{Addr: server.Addr(), Protocol: state.TCP, Port: server.Port()}] = true
	}
	for _, slice := range slices.Concat(slicesOf(apiServers), slicesOf(c.options.OwnService)) {
		for _, port := range slice.Ports {
			for _, endpoint := range slice.Endpoints {
				reserved[state.Socket{Addr: endpoint.Addr, Protocol: port.Protocol, Port: port.Port}] = true
			}
		}
	}
	if !maps.Equal(c.reserved, reserved) {
		c.moveHost(addrsOf(c.reserved), addrsOf(reserved))
	}
	c.reserved = reserved
}

func addrsOf(sockets map[state.Socket]bool) (addrs []netip.Addr) {
	for socket, ofMachine := range sockets {
		if ofMachine {
			addrs = append(addrs, socket.Addr)
		}
	}
	return addrs
}

// completeSpec returns a Service's spec with what depends on other objects filled
// in, and one problem for each reason for which it was denied frontends.
func (c *claims) completeSpec(service *objects.Service) (state.Spec, []objects.Problem) {
	spec := service.Spec
	var problems []objects.Problem
	deny := func(f state.Frontend, reason objects.Reason, why string) {
		spec.Conflicts = append(spec.Conflicts, f.Socket)
		if !slices.ContainsFunc(problems, func(p objects.Problem) bool { return p.Reason == reason }) {
			problems = append(problems, objects.Problem{Reason: reason, Note: fmt.Sprintf("%s is not forwarded to this Service: %s.", f.Socket, why)})
		}
	}
	for f := range Frontends(service) {
		_, reserved := c.reserved[f.Socket]
		first := c.bySocket[f.Socket][0].service.Name
		switch winner := cmp.Or(c.standIns[f.Socket], first); {
		case chosenFreely(f.Kind) && reserved:
			deny(f, objects.FrontendReserved, "an API server or a Switchyard replica listens there")
		case winner == service.Name:
		case first == service.Name:
			deny(f, objects.FrontendConflict, fmt.Sprintf("it belongs to Service %s while this one has no endpoints", winner))
		default:
			deny(f, objects.FrontendConflict, fmt.Sprintf("it belongs to Service %s", winner))
		}
	}
	spec.Families = slices.Clone(spec.Families)
	for i := range spec.Families {
		a := &spec.Families[i]
		for _, addr := range slices.Concat(a.LoadBalancerIPs, a.ExternalIPs) {
			if c.hosts[addr] > 0 {
				a.HostIPs = append(a.HostIPs, addr)
			}
		}
	}
	return spec, problems
}
