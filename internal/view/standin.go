package view

import (
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// servesFunc reports whether a Service has endpoints behind one of its frontends.
type servesFunc func(state.Name, state.Socket) bool

// reopen has decide look again at the contested frontends of a Service, which may be nil.
func (c *claims) reopen(service *objects.Service) {
	for f := range Frontends(service) {
		if len(c.bySocket[f.Socket]) > 1 {
			c.undecided[f.Socket] = true
		}
	}
}

// decide brings the stand-ins up to date, and marks the Services that gain or lose by that.
func (c *claims) decide(serves servesFunc) {
	for socket := range c.undecided {
		rivals := c.bySocket[socket]
		before, after := c.standIns[socket], chooseStandIn(socket, rivals, serves)
		if before == after {
			continue
		}
		if before != "" {
			c.markDirty(before)
			delete(c.standIns, socket)
		}
		if after != "" {
			c.markDirty(after)
			c.standIns[socket] = after
		}
		if len(rivals) > 0 {
			c.markDirty(rivals[0].service.Name)
		}
	}
	if len(c.undecided) > 0 {
		c.undecided = map[state.Socket]bool{}
	}
}

// chooseStandIn returns the Service that gets a socket because its first claimant has
// no endpoints, or "" if the first claimant keeps it. The stand-in is the oldest that
// has endpoints, is in the same namespace, and admits no source that an older one there
// keeps out. So losing its pods never gives an address to another tenant, or opens it.
func chooseStandIn(socket state.Socket, rivals []claim, serves servesFunc) state.Name {
	if len(rivals) < 2 || rivals[0].kind == state.ClusterIP {
		return ""
	}
	first, family := rivals[0].service.Name, state.FamilyOf(socket.Addr)
	namespace, _ := first.Split()
	var limits [][]netip.Prefix // the source ranges of those that were passed over
	for _, rival := range rivals {
		name := rival.service.Name
		if own, _ := name.Split(); own != namespace {
			continue
		}
		addresses := addressesOf(rival.service, family)
		restricted := rival.kind == state.LoadBalancerIP && addresses.Restricted
		exceeds := func(limit []netip.Prefix) bool { return !restricted || !covers(limit, addresses.SourceRanges) }
		if !slices.ContainsFunc(limits, exceeds) && serves(name, socket) {
			if name == first {
				return ""
			}
			return name
		}
		if restricted {
			limits = append(limits, addresses.SourceRanges)
		}
	}
	return ""
}

// covers reports whether each inner range lies within one of the outer ones.
func covers(outer, inner []netip.Prefix) bool {
	for _, in := range inner {
		if !slices.ContainsFunc(outer, func(out netip.Prefix) bool { return out.Bits() <= in.Bits() && out.Contains(in.Addr()) }) {
			return false
		}
	}
	return true
}

// addressesOf returns a Service's addresses in one of its families.
func addressesOf(service *objects.Service, family state.Family) *state.Addresses {
	all := service.Spec.Families
	return &all[slices.IndexFunc(all, func(a state.Addresses) bool { return state.FamilyOf(a.ClusterIP) == family })]
}

// serves is a servesFunc. Draining endpoints count, since they still take connections.
func (v *View) serves(name state.Name, socket state.Socket) bool {
	s := v.services[name]
	if s.served == nil {
		s.served = map[state.Socket]bool{}
		used, _ := withinLimits(s.object, s.slices)
		for _, p := range gather(s.object, used) {
			if slices.ContainsFunc(p.candidates, func(c candidate) bool { return c.Usable() }) {
				for f := range addressesOf(s.object, p.family).Frontends(p.port) {
					s.served[f.Socket] = true
				}
			}
		}
	}
	return s.served[socket]
}
