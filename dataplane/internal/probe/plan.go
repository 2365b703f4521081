package probe

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	maxFrontends = 8
	maxEndpoints = 8
)

// plan is what one probe dials.
type plan struct {
	frontends, endpoints []netip.AddrPort
	// empty has the frontends without endpoints, whose packets the rules may leave alone.
	empty []netip.AddrPort
	// usable counts the endpoints, and omitted the frontends beyond the limit.
	usable, omitted int
	families        []state.Family
}

// plan picks the ClusterIPs, unless the request names other frontends, and a sample of their endpoints.
func (p *Prober) plan(request *pb.ProbeRequest) (plan plan, _ error) {
	var all, local []netip.AddrPort
	node, _ := p.stack(state.Unnamed).Node() // a record that cannot be read has no addresses
	named := func(endpoint netip.AddrPort) bool { return slices.Contains(request.GetOnly(), endpoint.String()) }
	for _, family := range state.Families {
		service, err := p.stack(state.Name(request.GetService())).Resolve(family)
		if err != nil {
			return plan, err
		} else if service == nil {
			continue
		}
		plan.families = append(plan.families, family)
		for _, port := range service.Ports {
			for _, f := range port.Frontends {
				endpoints := port.Cluster.Slice()
				if service.InternalLocal && f.Kind == state.ClusterIP {
					endpoints = port.Local.Slice()
				}
				wanted := slices.Contains(request.GetOnly(), f.Address()) || (f.Kind == state.ClusterIP && (len(request.GetOnly()) == 0 || slices.ContainsFunc(endpoints, named)))
				switch target := dialled(f, node.Addrs); {
				case !wanted || !target.IsValid() || f.Protocol != state.TCP || (f.Kind == state.ExternalIP && p.ignoreExternalIPs):
				case len(plan.frontends)+len(plan.empty) == maxFrontends:
					plan.omitted++
				case len(endpoints) == 0:
					plan.empty = append(plan.empty, target)
				default:
					plan.frontends, all, local = append(plan.frontends, target), append(all, endpoints...), append(local, port.Local.Slice()...)
				}
			}
		}
	}
	switch {
	case len(plan.families) == 0:
		return plan, errors.New("its view has no such Service")
	case len(plan.frontends)+len(plan.empty) == 0 && len(request.GetOnly()) > 0:
		return plan, errors.New("it sends no TCP connection to that endpoint or through that frontend")
	case len(plan.frontends)+len(plan.empty) == 0:
		return plan, errors.New("the Service has no TCP port, and only TCP can be probed")
	}
	slices.SortFunc(all, netip.AddrPort.Compare)
	all = slices.Compact(all)
	if plan.usable = len(all); slices.ContainsFunc(all, named) {
		all = slices.DeleteFunc(all, func(endpoint netip.AddrPort) bool { return !named(endpoint) })
	}
	plan.endpoints = sample(all, local)
	return plan, nil
}

// dialled gives a NodePort the node's address. The result is invalid if it has none in that family.
func dialled(f state.Frontend, nodeAddrs []netip.Addr) netip.AddrPort {
	if f.Kind != state.NodePort {
		return f.AddrPort()
	}
	if i := slices.IndexFunc(nodeAddrs, func(addr netip.Addr) bool { return addr.Is4() == f.Addr.Is4() }); i >= 0 {
		return netip.AddrPortFrom(nodeAddrs[i], f.Port)
	}
	return netip.AddrPort{}
}

// sample has one of the node's own endpoints if there is any, since that tells the network from the pods.
func sample(all, local []netip.AddrPort) []netip.AddrPort {
	rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	if i := slices.IndexFunc(all, func(e netip.AddrPort) bool { return slices.Contains(local, e) }); i > 0 {
		all[0], all[i] = all[i], all[0]
	}
	return slices.SortedFunc(slices.Values(all[:min(len(all), maxEndpoints)]), netip.AddrPort.Compare)
}
