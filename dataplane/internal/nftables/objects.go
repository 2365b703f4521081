package nftables

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// objects is elements and chains that are needed. Some, such as a hairpin, may be
// listed more than once, and other Services may need them too.
type objects struct {
	members []member
	lists   []endpointList
	chains  []chain
}

// endpointList is what one frontend has in one map of endpoints.
type endpointList struct {
	element
	endpoints state.Endpoints
}

func (objs *objects) add(s *set, k key, v value) {
	objs.members = append(objs.members, member{element{s, k}, v})
}

func (objs objects) all(yield func(object) bool) {
	for _, m := range objs.members {
		if !yield(object{element: m.element}) {
			return
		}
	}
	for _, l := range objs.lists {
		if !yield(object{element: l.element}) {
			return
		}
	}
	for _, c := range objs.chains {
		if !yield(object{chain: c.name}) {
			return
		}
	}
}

// version is all that decides one Service's objects. The zero version has none.
type version struct {
	node     *backend.Node
	service  *state.Service
	affinity *affinity
}

func (v version) objects() objects { return v.beyond(version{}) }

// beyond returns v's objects, less most of those that other has too. What it leaves out
// is what other.beyond(v) does, so the two say how to get from one version to the other.
// It leaves out whatever can be numerous, so that a change costs what has changed.
func (v version) beyond(other version) (objs objects) {
	if v.service == nil {
		return objs
	}
	objs.addFrontends(v.service)
	for r := range routes(v.service) {
		objs.addEndpoints(r)
	}
	objs.addAdmissions(v, other)
	objs.addAffinity(v, other)
	for i := range v.service.Ports {
		otherPort := &state.Port{}
		if other.service != nil && i < len(other.service.Ports) && other.node.PodCIDR == v.node.PodCIDR {
			otherPort = &other.service.Ports[i]
		}
		objs.addHairpins(v.node, &v.service.Ports[i], otherPort)
	}
	return objs
}

func classOf(frontend state.Frontend) *frontendClass {
	if frontend.Kind == state.NodePort {
		return nodePortClass
	}
	return addressClass
}

func (objs *objects) addFrontends(service *state.Service) {
	name := value(label(string(service.Name)))
	objs.add(clusterIPs, addrKey(service.ClusterIP), "")
	for _, port := range service.Ports {
		for _, frontend := range port.Frontends {
			class, k := classOf(frontend), frontendKey(frontend)
			if frontend.Kind == state.ClusterIP {
				objs.add(internalFrontends, k, name)
			} else {
				objs.add(class.frontends, k, name)
			}
			// The policy is written even without endpoints, so that it applies to the first one.
			if frontend.Kind != state.ClusterIP && service.ExternalLocal {
				objs.add(class.localPolicy, k, "")
			}
			if port.Cluster.Empty() {
				objs.add(class.noEndpoints, k, "")
			}
		}
	}
}

// addHairpins adds the hairpins that a port needs and another does not.
func (objs *objects) addHairpins(node *backend.Node, port, other *state.Port) {
	needs := func(p *state.Port, e netip.AddrPort) bool {
		return node.Hairpins(p, e) && (p.Cluster.Has(e) || p.Local.Has(e))
	}
	var only []netip.AddrPort
	for _, pair := range [...][2]state.Endpoints{{port.Cluster, other.Cluster}, {port.Local, other.Local}, {port.Unplaced, other.Unplaced}} {
		for e := range pair[0].Without(pair[1]) {
			if needs(port, e) && !needs(other, e) {
				only = append(only, e)
			}
		}
	}
	slices.SortFunc(only, netip.AddrPort.Compare)
	for _, endpoint := range slices.Compact(only) {
		objs.add(hairpins, addrKey(endpoint.Addr())+addrKey(endpoint.Addr()), "")
	}
}

// route is the way from a frontend, through a picker, to one of a port's two sets of endpoints.
type route struct {
	picker   *picker
	frontend key
	socket   state.Socket
	port     *state.Port
	local    bool
}

func (r route) endpoints() state.Endpoints {
	if r.local {
		return r.port.Local
	}
	return r.port.Cluster
}

// routes yields those of a Service's routes that have endpoints.
func routes(service *state.Service) iter.Seq[route] {
	return func(yield func(route) bool) {
		offer := func(r route) bool { return r.port.Cluster.Empty() || r.endpoints().Empty() || yield(r) }
		for i := range service.Ports {
			port := &service.Ports[i]
			for _, frontend := range port.Frontends {
				class, k, internal := classOf(frontend), frontendKey(frontend), frontend.Kind == state.ClusterIP
				if !offer(route{class.usual, k, frontend.Socket, port, internal && service.InternalLocal}) {
					return
				}
				if !internal && service.ExternalLocal && !offer(route{class.local, k, frontend.Socket, port, true}) {
					return
				}
			}
		}
	}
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
