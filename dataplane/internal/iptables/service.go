package iptables

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"net/netip"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// rendering is all the rules of one Service.
type rendering struct {
	chains  map[xtables.Chain]xtables.Rules // its own
	entries []entry
}

// service renders a Service, which may be nil.
func (r *renderer) service(service *state.Service) rendering {
	if service == nil {
		return rendering{}
	}
	out := rendering{chains: map[xtables.Chain]xtables.Rules{}}
	for i := range service.Ports {
		p := portRenderer{renderer: r, out: &out, service: service, port: &service.Ports[i], label: string(service.Name)}
		if p.port.Name != "" {
			p.label += ":" + p.port.Name
		}
		for _, frontend := range p.port.Frontends {
			p.frontend(frontend)
		}
	}
	if service.HealthCheckPort != 0 {
		socket := state.Socket{Addr: r.family.Unspecified(), Protocol: state.TCP, Port: service.HealthCheckPort}
		out.addEntry(healthTree, socket, string(service.Name), "ACCEPT")
	}
	return out
}

func (out *rendering) addEntry(tree xtables.Chain, socket state.Socket, label, target string) {
	match := fmt.Sprintf("-p %s -m %[1]s --dport %d", socket.Protocol, socket.Port)
	if tree == firewallTree {
		match = fmt.Sprintf("-p %s -m conntrack --ctorigdst %s --ctorigdstport %d", socket.Protocol, socket.Addr, socket.Port)
	} else if !socket.Addr.IsUnspecified() {
		match = "-d " + xtables.Host(socket.Addr) + " " + match
	}
	out.entries = append(out.entries, entry{tree, socket, xtables.Rule(match, xtables.Comment(label), "-j", target)})
}

// portRenderer renders one port. Each of its chains is made when something
// first jumps to it.
type portRenderer struct {
	*renderer
	out     *rendering
	service *state.Service
	port    *state.Port
	label   string
}

// chain returns the name of one of the port's chains, and makes it if need be.
// The comment on the rule that leads there names the Service.
func (p *portRenderer) chain(table xtables.Table, kind, detail string, render func(name string) xtables.Rules) string {
	chain := xtables.Chain{Table: table, Name: p.prefix + kind + "-" + shortHash(p.label+"/"+p.port.Protocol.String()+"/"+detail)}
	if _, made := p.out.chains[chain]; !made {
		p.out.chains[chain] = render(chain.Name)
	}
	return chain.Name
}

func shortHash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return base32.StdEncoding.EncodeToString(sum[:10])[:14]
}

func (p *portRenderer) frontend(f state.Frontend) {
	translate, reject, local := addressTree, noExternalTree, p.service.ExternalLocal
	switch f.Kind {
	case state.ClusterIP:
		reject, local = noClusterIPTree, p.service.InternalLocal
	case state.NodePort:
		translate, reject = nodePortTree, noNodePortTree
	}
	addEntry := func(tree xtables.Chain, target string) { p.out.addEntry(tree, f.Socket, p.label, target) }

	restricted := f.Kind == state.LoadBalancerIP && p.service.Restricted
	if restricted {
		addEntry(firewallTree, p.chain(xtables.Filter, "FW", "", p.dropOtherSources))
	}
	if p.port.Cluster.Empty() {
		addEntry(reject, xtables.Reject(p.family))
		return
	}
	noLocalEndpoints := local && p.port.Local.Empty()
	if noLocalEndpoints {
		addEntry(reject, "DROP")
	}
	switch {
	case f.Kind == state.ClusterIP && noLocalEndpoints:
	case f.Kind == state.ClusterIP:
		addEntry(translate, p.endpointsChain(local))
	case restricted:
		addEntry(translate, p.chain(xtables.NAT, "FW", "", p.allowSources))
	default:
		addEntry(translate, p.externalChain())
	}
}

// allowSources passes on only the sources that may reach a load-balancer IP.
func (p *portRenderer) allowSources(string) (rules xtables.Rules) {
	external := p.externalChain()
	for _, source := range p.node.Admitted(p.service) {
		rules += xtables.Rule("-s", source.String(), "-g", external)
	}
	return rules + xtables.Rule("-j DNAT --to-destination", xtables.Blackhole(p.family).String())
}

// dropOtherSources also holds when another program's rule has translated the packet first,
// and for a flow that began before the ranges were narrowed and has had no reply.
func (p *portRenderer) dropOtherSources(string) xtables.Rules {
	// When ranges widen, this chain changes first. Meanwhile nat still diverts the new sources.
	rules := xtables.Rule("-d", xtables.Host(xtables.Blackhole(p.family)), "-j DROP")
	for _, source := range p.node.Admitted(p.service) {
		rules += xtables.Rule("-m conntrack --ctorigsrc", conntrackPrefix(source), "-j RETURN")
	}
	return rules + xtables.Rule("-j DROP")
}

// conntrackPrefix spells a range as the conntrack match prints it.
func conntrackPrefix(prefix netip.Prefix) string {
	if prefix.IsSingleIP() {
		return prefix.Addr().String()
	}
	return prefix.String()
}

// externalChain applies the external traffic policy.
func (p *portRenderer) externalChain() string {
	return p.chain(xtables.NAT, "EXT", "", func(string) (rules xtables.Rules) {
		cluster := "-j " + p.endpointsChain(false)
		if !p.service.ExternalLocal {
			return xtables.Rule(p.mark.Set()) + xtables.Rule(cluster)
		}
		// Pods and the node itself are not external, and so are not held to the policy.
		if p.node.Pods.Exists() {
			source, arrival := xtables.FromPod(p.node.Pods, false)
			rules += xtables.Rule(source, arrival, cluster)
		}
		const fromNode = "-m addrtype --src-type LOCAL"
		rules += xtables.Rule(fromNode, p.mark.Set()) + xtables.Rule(fromNode, cluster)
		if !p.port.Local.Empty() {
			rules += xtables.Rule("-j", p.endpointsChain(true))
		}
		return rules
	})
}

// endpointsChain picks among the local endpoints, or the cluster's.
func (p *portRenderer) endpointsChain(local bool) string {
	kind, endpoints := "SVC", p.port.Cluster
	if local {
		kind, endpoints = "SVL", p.port.Local
	}
	return p.chain(xtables.NAT, kind, "", func(name string) xtables.Rules {
		if local == p.service.InternalLocal {
			return p.masqueradeClusterIP() + p.pick(name, endpoints.Slice())
		}
		return p.pick(name, endpoints.Slice())
	})
}

// masqueradeClusterIP marks traffic that is not from pods for SNAT, so that its
// replies come back through this node.
func (p *portRenderer) masqueradeClusterIP() xtables.Rules {
	destination := "-d " + xtables.Host(p.service.ClusterIP)
	switch pods := p.node.Pods; {
	case p.masqueradeAll:
		return xtables.Rule(destination, p.mark.Set())
	case pods.Exists() && pods.CIDR.Bits() != 0:
		source, arrival := xtables.FromPod(pods, true)
		return xtables.Rule(source, destination, arrival, p.mark.Set())
	}
	// Beside a kube-proxy in IPVS mode the node holds the ClusterIP, and uses it as its source address.
	return xtables.Rule("-s", xtables.Host(p.service.ClusterIP), destination, p.mark.Set())
}
