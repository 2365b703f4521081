package nftables

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const tableName = "switchyard"

// The chains that every node has, besides base chains and those of the pickers.
const (
	servicesChain  = "services"
	internalChain  = "internal"
	unclaimedChain = "unclaimed"
)

// layout decides which objects a node and its Services need.
type layout struct {
	family         state.Family
	masqueradeMark uint32
	masqueradeAll  bool
	node           backend.Node
}

// chain is a chain and the way to render its rules.
type chain struct {
	name   string
	hook   hook // zero unless it is a base chain
	render func(*rules)
	// affinityPort is the port whose affinity IDs the rules contain, if they contain any.
	affinityPort portName
}

// hook is where a base chain sees packets. The kernel cannot move a chain, so one
// that gets another priority needs another name, or an upgrade would remake the table.
type hook struct {
	number   uint32
	priority int32
}

// Of two chains with one priority the newer runs first, so none of ours has the priority of
// iptables' NAT. A NAT chain sees only a flow's first packet, and only if no earlier one
// has translated it. So we refuse last, when a host port or another proxy has had its turn.
const (
	firewallPriority  = -110
	destNATPriority   = -105
	unclaimedPriority = 1000
	sourceNATPriority = 95
)

func (h hook) chainType() string {
	if h.priority == firewallPriority {
		return "filter"
	}
	return "nat"
}

// frontendClass is the sets and chains for frontends that are looked up in one way:
// by address and port, or, for NodePorts, by port alone.
type frontendClass struct {
	chain, refuse                       string
	frontends, localPolicy, noEndpoints set
	// usual has each frontend's endpoints. local has those for outside clients
	// under externalTrafficPolicy: Local.
	usual, local picker
}

var (
	addressClass = &frontendClass{
		"external", "refuse", externalFrontends, localPolicy, noEndpoints,
		picker{"pick", detours, endpoints, addressShards},
		picker{"pick-local", localDetours, localEndpoints, 1},
	}
	nodePortClass = &frontendClass{
		"nodeport", "refuse-nodeport", nodePortFrontends, nodePortLocalPolicy, nodePortNoEndpoints,
		picker{"pick-nodeport", nodePortDetours, nodePortEndpoints, nodePortShards},
		picker{"pick-nodeport-local", nodePortLocalDetours, nodePortLocalEndpoints, 1},
	}
)

// fixedObjects returns the objects that do not depend on Services.
func (l layout) fixedObjects() objects {
	leadTo := func(target string) func(*rules) { return func(r *rules) { r.rule().goTo(target) } }
	objs := objects{chains: []chain{
		{name: "nat-prerouting", hook: hook{unix.NF_INET_PRE_ROUTING, destNATPriority}, render: leadTo(servicesChain)},
		{name: "nat-output", hook: hook{unix.NF_INET_LOCAL_OUT, destNATPriority}, render: leadTo(servicesChain)},
		{name: "last-prerouting", hook: hook{unix.NF_INET_PRE_ROUTING, unclaimedPriority}, render: leadTo(unclaimedChain)},
		{name: "last-output", hook: hook{unix.NF_INET_LOCAL_OUT, unclaimedPriority}, render: leadTo(unclaimedChain)},
		{name: "nat-postrouting", hook: hook{unix.NF_INET_POST_ROUTING, sourceNATPriority}, render: l.postrouting},
		{name: servicesChain, render: l.services},
		{name: internalChain, render: l.internal},
		{name: unclaimedChain, render: l.unclaimed},
	}}
	for _, class := range []*frontendClass{addressClass, nodePortClass} {
		objs.chains = slices.Concat(objs.chains, class.usual.chains(l.masqueradeMark), class.local.chains(l.masqueradeMark), []chain{
			{name: class.chain, render: func(r *rules) { l.external(r, class) }},
			{name: class.refuse, render: func(r *rules) {
				r.rule().in(class.noEndpoints).reject()
				r.rule().drop()
			}},
		})
	}
	if !l.node.NodePortsEverywhere {
		for _, addr := range l.node.NodePortAddrs {
			objs.add(addrElement(nodePortAddrs, addr), "")
		}
	}
	return objs
}

var loopback = [...]netip.Prefix{state.IPv4: netip.MustParsePrefix("127.0.0.0/8"), state.IPv6: netip.MustParsePrefix("::1/128")}

func (l layout) services(r *rules) {
	r.rule().in(internalFrontends).goTo(internalChain)
	r.rule().in(externalFrontends).goTo(addressClass.chain)
	l.toNodePort(r.rule()).goTo(nodePortClass.chain)
}

func (l layout) toNodePort(r *rules) *rules {
	r.in(nodePortFrontends)
	if l.node.NodePortsEverywhere {
		return r.address(destAddr, isNot, loopback[l.family]).local(destAddr, is)
	}
	return r.in(nodePortAddrs)
}

// firewallHooks check source ranges before any program can translate the packet, and
// until the flow has had a reply. They exist only while some Service has ranges.
var firewallHooks = []chain{
	{name: "filter-prerouting", hook: hook{unix.NF_INET_PRE_ROUTING, firewallPriority}, render: func(r *rules) {
		// The node's own packets were checked on their way out, before their source was rewritten.
		r.rule().isNew().arrivedOn(isNot, linkName("lo")).follow(firewalls)
	}},
	{name: "filter-output", hook: hook{unix.NF_INET_LOCAL_OUT, firewallPriority}, render: func(r *rules) { r.rule().isNew().follow(firewalls) }},
}

// linkName pads a name, so that it matches no longer one.
func linkName(name string) []byte {
	return append([]byte(name), make([]byte, unix.IFNAMSIZ-len(name))...)
}

func (l layout) internal(r *rules) {
	switch {
	case l.masqueradeAll:
		r.rule().mark(l.masqueradeMark)
	case l.node.Pods.Exists():
		l.fromPod(r.rule(), isNot).mark(l.masqueradeMark)
	default:
		// Beside a kube-proxy in IPVS mode the node holds the ClusterIPs, and uses one as its source address.
		r.rule().comesFrom(clusterIPs).mark(l.masqueradeMark)
	}
	r.rule().goTo(addressClass.usual.chain)
}

func (l layout) external(r *rules, class *frontendClass) {
	if class == addressClass {
		// The packet may have passed the firewall's own hook just before this frontend was added.
		r.rule().follow(firewalls)
	}
	r.rule().notIn(class.localPolicy).mark(l.masqueradeMark).goTo(class.usual.chain)
	if l.node.Pods.Exists() {
		l.fromPod(r.rule(), is).goTo(class.usual.chain)
	}
	r.rule().local(sourceAddr, is).mark(l.masqueradeMark).goTo(class.usual.chain)
	r.rule().goTo(class.local.chain)
}

func (l layout) fromPod(r *rules, op comparison) *rules {
	switch pods := l.node.Pods; {
	case pods.Interface != "":
		return r.arrivedOn(op, linkName(pods.Interface))
	case pods.InterfacePrefix != "":
		return r.arrivedOn(op, []byte(pods.InterfacePrefix))
	default:
		return r.address(sourceAddr, op, pods.CIDR)
	}
}

// unclaimed refuses what was meant for a Service and found no endpoint. It also rejects
// unknown ports of ClusterIPs, and drops traffic to unallocated ones. For those two it
// spares addresses that the node holds, since a DNS cache or IPVS may serve them.
func (l layout) unclaimed(r *rules) {
	r.rule().in(internalFrontends).goTo(addressClass.refuse)
	r.rule().in(externalFrontends).goTo(addressClass.refuse)
	l.toNodePort(r.rule()).goTo(nodePortClass.refuse)
	r.rule().in(clusterIPs).local(destAddr, isNot).reject()
	for _, prefix := range l.node.ServiceCIDRs {
		r.rule().address(destAddr, is, prefix).local(destAddr, isNot).drop()
	}
}

func (l layout) postrouting(r *rules) {
	// The mark is cleared so that an encapsulated packet is not masqueraded twice.
	r.rule().marked(l.masqueradeMark).unmark(l.masqueradeMark).masquerade()
	r.rule().translated().in(hairpins).masquerade()
}
