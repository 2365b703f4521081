package reconcile

import (
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// localPods has the IPs of this node's endpoints, by Service. Many network plugins
// take pods' IPs from outside the Node's range, so that range is not enough.
type localPods map[state.Name][]netip.Addr

// follow takes in changed Services, and reports whether their local endpoints' IPs differ.
func (p *localPods) follow(family state.Family, services map[state.Name]state.Stack) (changed bool) {
	if *p == nil {
		*p = localPods{}
	}
	for name, stack := range services {
		var addrs []netip.Addr
		for record := range stack[state.Own].Endpoints().All() {
			e, _ := state.DecodeEndpoint(record) // staging reports a record that cannot be read
			if (e.Role == state.RoleLocal || e.Role == state.RoleIdle) && state.FamilyOf(e.Target.Addr()) == family {
				addrs = append(addrs, e.Target.Addr())
			}
		}
		slices.SortFunc(addrs, netip.Addr.Compare)
		addrs = slices.Compact(addrs)
		changed = changed || !slices.Equal(addrs, (*p)[name])
		if (*p)[name] = addrs; len(addrs) == 0 {
			delete(*p, name)
		}
	}
	return changed
}

// prefixes covers every pod on the node that is known, and those on the host's network.
func (p *localPods) prefixes(node backend.Node) (all []netip.Prefix) {
	add := func(addr netip.Addr) { all = append(all, netip.PrefixFrom(addr, addr.BitLen())) }
	if node.PodCIDR.Bits() > 0 {
		all = append(all, node.PodCIDR)
	}
	if !node.Addr.IsLoopback() {
		add(node.Addr)
	}
	for _, addrs := range *p {
		for _, addr := range addrs {
			add(addr)
		}
	}
	return state.MergePrefixes(all)
}
