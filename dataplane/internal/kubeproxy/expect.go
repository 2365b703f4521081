package kubeproxy

import (
	"fmt"
	"net/netip"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Agent is what Switchyard's agent would do in one IP family.
type Agent struct {
	Family state.Family
	Mode   Mode
	View   *state.View
	Node   backend.Node

	MasqueradeAll, IgnoreExternalIPs bool
	// LocalhostNodePorts says that the mode and its settings let NodePorts answer on 127.0.0.1.
	LocalhostNodePorts bool
	// NodePortsByDefault says that the user has left the NodePorts' addresses to the mode,
	// and NodePortsOnPrimary that the user has asked for the Node's own.
	NodePortsByDefault, NodePortsOnPrimary bool
}

// claim is one frontend of the view.
type claim struct {
	state.Frontend
	service *state.Service
	port    *state.Port
}

// claims returns the view's frontends, and those that some Service has been refused.
func (a Agent) claims() (claims map[state.Socket]claim, contested map[state.Socket]state.Name, _ error) {
	claims, contested = map[state.Socket]claim{}, map[state.Socket]state.Name{}
	for name, entry := range a.View[state.Cluster].All() {
		service, err := a.View.Stack(name).Resolve(a.Family)
		if err != nil {
			return nil, nil, fmt.Errorf("reading the Service %s in the view: %w", name, err)
		} else if service == nil {
			continue
		}
		spec, _ := state.DecodeSpec(entry.Header()) // Resolve has read it
		for _, socket := range spec.Conflicts {
			contested[socket] = max(contested[socket], name)
		}
		for i := range service.Ports {
			for _, frontend := range service.Ports[i].Frontends {
				if frontend.Kind != state.ExternalIP || !a.IgnoreExternalIPs {
					claims[frontend.Socket] = claim{frontend, service, &service.Ports[i]}
				}
			}
		}
	}
	return claims, contested, nil
}

// route returns what Switchyard does with the frontend in one mode.
func (a Agent) route(c claim, mode Mode) Route {
	r := Route{Socket: c.Socket, Service: c.service.Name, Affinity: c.service.Affinity, Endpoints: c.port.Cluster, FromNode: c.port.Cluster}
	switch {
	case c.Kind == state.ClusterIP && c.service.InternalLocal:
		r.Endpoints, r.FromNode, r.Local = c.port.Local, c.port.Local, mode != IPVS
	case c.Kind == state.ClusterIP || !c.service.ExternalLocal:
	case mode != IPVS:
		r.Endpoints, r.Local = c.port.Local, true
	case c.port.Local.Empty():
		r.Local = true
	default:
		r.Endpoints, r.FromNode, r.Local = c.port.Local, c.port.Local, true
	}
	if c.Kind == state.LoadBalancerIP && c.service.Restricted {
		r.Admitted = setOf(c.service.SourceRanges...)
	}
	if r.Masquerade.On = a.MasqueradeAll || a.Node.Pods.Exists(); !a.MasqueradeAll {
		r.Masquerade.Except = a.Node.Pods
	}
	return r
}

func (a Agent) nodePortAddrs() []netip.Addr {
	if a.Node.NodePortsOnLoopback && a.LocalhostNodePorts {
		return append([]netip.Addr{loopback}, a.Node.NodePortAddrs...)
	}
	return a.Node.NodePortAddrs
}
