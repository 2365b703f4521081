package ipvs

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// KubeProxyServer is one of kube-proxy's virtual servers, with what its ipsets say of it.
type KubeProxyServer struct {
	state.Socket
	NodePort bool
	// Endpoints are the destinations that take new connections.
	Endpoints state.Endpoints
	Affinity  time.Duration
	// Local says that the external traffic policy is Local.
	Local bool
	// Restricted says that only Admitted may reach it.
	Restricted bool
	Admitted   []netip.Prefix
}

// ReadKubeProxy returns the virtual servers that kube-proxy's ipsets record, and that packets can reach.
func ReadKubeProxy(ctx context.Context, family state.Family) (servers []KubeProxyServer, err error) {
	err = withLoadedKernel(family, func(k *kernel) error {
		servers, err = k.kubeProxyServers(ctx)
		return err
	})
	return servers, err
}

func (k *kernel) kubeProxyServers(ctx context.Context) (servers []KubeProxyServer, _ error) {
	recorded, setsErr := k.kubeProxyInventory()
	findErr := k.link.find()
	linkAddrs, otherAddrs, err := k.link.list(addressFamily(k.family))
	if err := errors.Join(setsErr, findErr, err); err != nil {
		return nil, err
	}
	admitted := map[state.Socket][]netip.Prefix{}
	for _, name := range []string{"LOAD-BALANCER-SOURCE-CIDR", "LOAD-BALANCER-SOURCE-IP"} {
		for entry := range recorded.entries[name] {
			admitted[entry.Socket] = append(admitted[entry.Socket], entry.Peer)
		}
	}
	in := func(name string, socket state.Socket) bool {
		return recorded.entries[name].has(ipset.Entry{Socket: socket})
	}
	for _, socket := range recorded.sockets(otherAddrs) {
		config, exists, err := k.table.get(socket)
		var held []destination
		if exists {
			held, err = k.table.destinations(socket)
		}
		if err := errors.Join(err, ctx.Err()); err != nil {
			return nil, err
		} else if !exists || (!linkAddrs.has(socket.Addr) && !otherAddrs.has(socket.Addr)) {
			continue
		}
		s := KubeProxyServer{
			Socket: socket, Endpoints: activeTargets(held), Restricted: in("LOAD-BALANCER-FW", socket), Admitted: admitted[socket],
			NodePort: !recorded.servers.has(socket) || in("NODE-PORT-SCTP-HASH", socket),
			Local:    in("EXTERNAL-IP-LOCAL", socket) || in("LOAD-BALANCER-LOCAL", socket) || in("NODE-PORT-LOCAL-SCTP-HASH", socket),
		}
		if set := localNodePortSets[socket.Protocol]; s.NodePort && set != "" {
			s.Local = in(set, state.Socket{Port: socket.Port})
		}
		if config.flags&flagPersistent != 0 {
			s.Affinity = time.Duration(config.timeout) * time.Second
		}
		servers = append(servers, s)
	}
	return servers, nil
}

var localNodePortSets = map[state.Protocol]string{state.TCP: "NODE-PORT-LOCAL-TCP", state.UDP: "NODE-PORT-LOCAL-UDP"}

func activeTargets(held []destination) state.Endpoints {
	var targets []netip.AddrPort
	for _, d := range held {
		if d.weight > 0 {
			targets = append(targets, d.target)
		}
	}
	return sorted.Of(targets...)
}
