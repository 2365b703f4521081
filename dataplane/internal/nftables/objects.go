package nftables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// objects is the elements and chains that one Service needs. Some, such as a
// hairpin, may be listed more than once, and other Services may need them too.
type objects struct {
	members []member
	lists   []endpointList
	chains  []chain
	// affinityKeys are the endpoints that need an affinity ID.
	affinityKeys []affinityKey
}

// member is an element with its comment, or with the chain that it jumps to.
type member struct {
	element
	text string
}

// endpointList is what one frontend has in one map of endpoints. It is sorted.
type endpointList struct {
	element
	endpoints []netip.AddrPort
}

func (objs *objects) add(e element, text string) {
	objs.members = append(objs.members, member{e, text})
}

// addChain returns the chain's name.
func (objs *objects) addChain(c chain) string {
	if !objs.hasChain(c.name) {
		objs.chains = append(objs.chains, c)
	}
	return c.name
}

func (objs *objects) hasChain(name string) bool {
	return slices.ContainsFunc(objs.chains, func(c chain) bool { return c.name == name })
}

func (l layout) serviceObjects(service *state.Service) objects {
	var objs objects
	name := label(string(service.Name))
	objs.add(addrElement(clusterIPs, service.ClusterIP), "")
	for i := range service.Ports {
		port := &service.Ports[i]
		for _, frontend := range port.Frontends {
			class, frontends := addressClass, addressClass.frontends
			switch frontend.Kind {
			case state.NodePort:
				class, frontends = nodePortClass, nodePortClass.frontends
			case state.ClusterIP:
				frontends = internalFrontends
			}
			objs.add(element{frontend.Socket, frontends}, name)
			if frontend.Kind == state.LoadBalancerIP && service.Restricted {
				objs.add(element{frontend.Socket, firewalls}, objs.addChain(firewallChain(l.node, service)))
				for _, hook := range firewallHooks {
					objs.addChain(hook)
				}
			}
			// The policy is written even without endpoints, so that it applies to the first one.
			externalLocal := frontend.Kind != state.ClusterIP && service.ExternalLocal
			if externalLocal {
				objs.add(element{frontend.Socket, class.localPolicy}, "")
			}
			if len(port.Cluster) == 0 {
				objs.add(element{frontend.Socket, class.noEndpoints}, "")
				continue
			}
			usual := pool{service, port, frontend.Kind == state.ClusterIP && service.InternalLocal}
			objs.addPool(frontend.Socket, class.usual, usual)
			if externalLocal {
				objs.addPool(frontend.Socket, class.local, pool{service, port, true})
			}
		}
		for _, list := range [...][]netip.AddrPort{port.Cluster, port.Local} {
			for _, endpoint := range list {
				if l.node.Hairpins(port, endpoint) {
					objs.add(addrElement(hairpins, endpoint.Addr()), "")
				}
			}
		}
	}
	return objs
}

// pool is one of the two endpoint lists of a port.
type pool struct {
	service *state.Service
	port    *state.Port
	local   bool
}

func (p pool) endpoints() []netip.AddrPort {
	if p.local {
		return p.port.Local
	}
	return p.port.Cluster
}

func (objs *objects) addPool(frontend state.Socket, through picker, p pool) {
	list := p.endpoints()
	if len(list) == 0 {
		return
	}
	objs.lists = append(objs.lists, endpointList{through.slotsOf(frontend), list})
	if detour := (element{frontend, through.detours}); p.service.Affinity > 0 {
		objs.add(detour, objs.addAffinity(p))
	} else if len(list) > smallDraw {
		objs.add(detour, objs.addChain(through.largeChain(frontend, len(list))))
	}
}

func firewallChain(node backend.Node, service *state.Service) chain {
	return chain{name: "firewall/" + label(string(service.Name)), render: func(r *rules) {
		for _, prefix := range node.Admitted(service) {
			r.rule().address(sourceAddr, is, prefix).goBack()
		}
		r.rule().drop()
	}}
}

// maxLabel is the longest comment that nft loads, and the longest name of a Service.
const maxLabel = 127

// label returns a name that is safe in a listing. Any that Kubernetes allows is
// returned as it is.
func label(name string) string {
	odd := func(c rune) bool { return (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' && c != '/' }
	if len(name) <= maxLabel && strings.Count(name, "/") <= 1 && !strings.ContainsFunc(name, odd) {
		return name
	}
	return fmt.Sprintf("_%016x", xxh3.HashString(name))
}
