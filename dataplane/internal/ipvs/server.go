package ipvs

import (
	"iter"
	"net/netip"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// server is the virtual server that one frontend needs. A NodePort has the
// same one on each of the node's addresses.
type server struct {
	service  *state.Service
	port     *state.Port
	kind     state.FrontendKind
	admitted []netip.Prefix // if it is restricted
}

// serversOf yields a Service's frontends. It leaves out addresses that IPVS
// cannot serve, which a load balancer's status is free to name.
func serversOf(node backend.Node, service *state.Service) iter.Seq2[state.Socket, *server] {
	return func(yield func(state.Socket, *server) bool) {
		if service == nil {
			return
		}
		var ranges []netip.Prefix
		if service.Restricted {
			ranges = node.Admitted(service)
		}
		for i := range service.Ports {
			port := &service.Ports[i]
			for _, frontend := range port.Frontends {
				if (frontend.Kind == state.NodePort || bindable(frontend.Addr)) &&
					!yield(frontend.Socket, &server{service, port, frontend.Kind, ranges}) {
					return
				}
			}
		}
	}
}

func bindable(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() || addr.Is4() && addr.IsLinkLocalUnicast()
}

// targets returns the endpoints that take new connections.
//
// IPVS cannot vary them by source. An external frontend with no local endpoint
// therefore gets the cluster's, for the sake of pods and the node itself.
func (s *server) targets() state.Endpoints {
	if s.kind == state.ClusterIP && s.service.InternalLocal || s.externalLocal() && !s.port.Local.Empty() {
		return s.port.Local
	}
	return s.port.Cluster
}

func (s *server) externalLocal() bool { return s.kind != state.ClusterIP && s.service.ExternalLocal }

// onHostIP reports whether the socket's address is that of a machine. It must not
// be bound, or this node could no longer reach that machine.
func (s *server) onHostIP(socket state.Socket) bool {
	return s.kind == state.NodePort || slices.Contains(s.service.HostIPs, socket.Addr)
}

// clusterSocket returns the ClusterIP frontend of the same port, if it has one.
func (s *server) clusterSocket() (state.Socket, bool) {
	i := slices.IndexFunc(s.port.Frontends, func(f state.Frontend) bool { return f.Kind == state.ClusterIP })
	if i < 0 {
		return state.Socket{}, false
	}
	return s.port.Frontends[i].Socket, true
}

// members returns the ipset entries that the server needs at a socket.
func (s *server) members(socket state.Socket) []member {
	entry := socketEntry(socket)
	members := []member{{ownServers, entry}, {serving, entry}}
	if !s.onHostIP(socket) {
		members = append(members, member{ownAddresses, addrEntry(socket.Addr)})
	}
	switch {
	case s.kind == state.ClusterIP:
		members = append(members, member{clusterIPs, entry})
	case !s.service.ExternalLocal:
		members = append(members, member{masqueraded, entry})
	case s.port.Local.Empty() && !s.port.Cluster.Empty():
		members = append(members, member{remote, entry})
	}
	if s.kind == state.LoadBalancerIP && s.service.Restricted {
		members = append(members, member{restricted, entry})
		for _, sources := range s.admitted {
			members = append(members, member{admitted, ipset.Entry{Socket: socket, Peer: sources}})
		}
	}
	return members
}

// membersOf returns the ipset entries that a Service needs whatever its frontends.
func membersOf(node backend.Node, service *state.Service) (members []member) {
	if service == nil {
		return nil
	}
	if service.HealthCheckPort != 0 {
		members = append(members, member{healthPorts, socketEntry(state.Socket{Port: service.HealthCheckPort})})
	}
	for i := range service.Ports {
		port := &service.Ports[i]
		for _, endpoints := range [...]state.Endpoints{port.Cluster, port.Local} {
			for endpoint := range endpoints.All() {
				if addr := endpoint.Addr(); node.Hairpins(port, endpoint) {
					members = append(members, member{hairpins, ipset.Entry{
						Socket: state.Socket{Addr: addr, Protocol: port.Protocol, Port: endpoint.Port()},
						Peer:   netip.PrefixFrom(addr, addr.BitLen()),
					}})
				}
			}
		}
	}
	return members
}

// detour takes packets that pass through this node on their way to a frontend
// on another machine's address. IPVS sees only what is addressed to this node,
// so they are sent to the ClusterIP instead.
type detour struct {
	to state.Socket
	// podsOnly is for the Local policy, under which other sources must go on to
	// the machine that they asked for.
	podsOnly bool
}

// detour returns none if the ClusterIP would give the wrong endpoints.
func (s *server) detour(socket state.Socket) (detour, bool) {
	if s == nil || s.kind == state.NodePort || s.kind == state.ClusterIP || !s.onHostIP(socket) || s.service.InternalLocal {
		return detour{}, false
	}
	to, found := s.clusterSocket()
	return detour{to, s.service.ExternalLocal}, found
}

// serverConfig is a virtual server's settings, without its socket and destinations.
type serverConfig struct {
	scheduler, persistenceEngine string
	flags, timeout, netmask      uint32
}

// The kernel's IP_VS_SVC_F_ flags.
const (
	flagPersistent = 0x1
	flagHashed     = 0x2  // set by the kernel on every server
	flagFallback   = 0x8  // sh and mh: pass over a draining destination instead of refusing
	flagHashPort   = 0x10 // sh and mh: hash the source port as well
)

func newServerConfig(family state.Family, scheduler string, affinity time.Duration) serverConfig {
	t := serverConfig{scheduler: scheduler, netmask: 0xffffffff}
	if family == state.IPv6 {
		t.netmask = 128 // a length, not a mask
	}
	switch scheduler {
	case "sh":
		t.flags = flagFallback
	case "mh":
		t.flags = flagFallback | flagHashPort
	}
	if affinity > 0 {
		t.flags |= flagPersistent
		t.timeout = uint32(affinity / time.Second)
	}
	return t
}

// destination is an endpoint as the kernel holds it.
type destination struct {
	target netip.AddrPort
	weight int
	// misconfigured says that it has a connection limit, or is not reached by NAT.
	misconfigured bool
	connections   int
}

// destinationDiff sorts a virtual server's destinations by what they need.
type destinationDiff struct {
	missing, altered []netip.AddrPort
	// orphans are unwanted and can still take connections. Only TCP drains: with
	// the other protocols a client would stay with a zero-weight destination.
	orphans, draining []destination
}

func diffDestinations(protocol state.Protocol, held []destination, want state.Endpoints) (d destinationDiff) {
	found := make([]bool, want.Len())
	for _, h := range held {
		switch i, wanted := want.Index(h.target); {
		case wanted:
			found[i] = true
			if h.weight != 1 || h.misconfigured {
				d.altered = append(d.altered, h.target)
			}
		case protocol == state.TCP && h.weight == 0:
			d.draining = append(d.draining, h)
		default:
			d.orphans = append(d.orphans, h)
		}
	}
	for i, exists := range found {
		if !exists {
			d.missing = append(d.missing, want.At(i))
		}
	}
	return d
}
