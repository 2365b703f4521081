package nftables

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const tableName = "switchyard"

// These name a chain that the mode has whenever it has any rule.
const EntryTable, EntryChain = tableName, servicesChain

// The chains that every node has, besides base chains and those of the pickers.
const (
	servicesChain  = "services"
	internalChain  = "internal"
	unclaimedChain = "unclaimed"
)

// layout decides which objects a node needs. It is not changed once it is in use.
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
	// drawsFrom is set if only the packets of Services with elements in that set come here.
	drawsFrom *set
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
	drainPriority     = -104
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
	frontends, localPolicy, noEndpoints *set
	// usual has each frontend's endpoints. local has those for outside clients
	// under externalTrafficPolicy: Local.
	usual, local *picker
}

var (
	addressClass = &frontendClass{
		chain: "external", refuse: "refuse",
		frontends:   &set{name: "external-frontends", key: addressKey},
		localPolicy: &set{name: "local-policy", key: addressKey},
		noEndpoints: &set{name: "no-endpoints", key: addressKey},
		usual:       newPicker("pick", "", addressKey, addressShards),
		local:       newPicker("pick-local", "local-", addressKey, 1),
	}
	nodePortClass = &frontendClass{
		chain: "nodeport", refuse: "refuse-nodeport",
		frontends:   &set{name: "nodeport-frontends", key: nodePortKey},
		localPolicy: &set{name: "nodeport-local-policy", key: nodePortKey},
		noEndpoints: &set{name: "nodeport-no-endpoints", key: nodePortKey},
		usual:       newPicker("pick-nodeport", "nodeport-", nodePortKey, nodePortShards),
		local:       newPicker("pick-nodeport-local", "nodeport-local-", nodePortKey, 1),
	}
)

func (c *frontendClass) innerSets() []*set {
	return slices.Concat(c.local.sets(), c.usual.sets(), []*set{c.noEndpoints, c.localPolicy})
}

// fixedObjects returns the objects that depend on neither Services nor the node.
func (l *layout) fixedObjects() objects {
	leadTo := func(target string) func(*rules) { return func(r *rules) { r.rule().goTo(target) } }
	objs := objects{chains: []chain{
		{name: "nat-prerouting", hook: hook{unix.NF_INET_PRE_ROUTING, destNATPriority}, render: leadTo(servicesChain)},
		{name: "nat-output", hook: hook{unix.NF_INET_LOCAL_OUT, destNATPriority}, render: leadTo(servicesChain)},
		{name: "last-prerouting", hook: hook{unix.NF_INET_PRE_ROUTING, unclaimedPriority}, render: leadTo(unclaimedChain)},
		{name: "last-output", hook: hook{unix.NF_INET_LOCAL_OUT, unclaimedPriority}, render: leadTo(unclaimedChain)},
		{name: "nat-postrouting", hook: hook{unix.NF_INET_POST_ROUTING, sourceNATPriority}, render: l.postrouting},
		firewallChain,
	}}
	for _, class := range []*frontendClass{addressClass, nodePortClass} {
		objs.chains = slices.Concat(objs.chains, class.usual.chains(l.masqueradeMark), class.local.chains(l.masqueradeMark), []chain{
			{name: class.refuse, render: func(r *rules) {
				r.rule().in(class.noEndpoints).reject()
				r.rule().drop()
			}},
		})
	}
	return objs
}

// nodeObjects returns the objects that depend on the node alone.
func (l *layout) nodeObjects() objects {
	objs := objects{chains: []chain{
		{name: servicesChain, render: l.services},
		{name: internalChain, render: l.internal},
		{name: unclaimedChain, render: l.unclaimed},
		{name: addressClass.chain, render: func(r *rules) { l.external(r, addressClass) }},
		{name: nodePortClass.chain, render: func(r *rules) { l.external(r, nodePortClass) }},
	}}
	objs.chains = append(objs.chains, drainChains(l.node.Drain)...)
	if !l.node.NodePortsEverywhere {
		for _, addr := range l.node.NodePortAddrs {
			objs.add(nodePortAddrs, addrKey(addr), "")
		}
	}
	return objs
}

var loopback = [...]netip.Prefix{state.IPv4: netip.MustParsePrefix("127.0.0.0/8"), state.IPv6: netip.MustParsePrefix("::1/128")}

func (l *layout) services(r *rules) {
	r.rule().in(internalFrontends).goTo(internalChain)
	r.rule().in(addressClass.frontends).goTo(addressClass.chain)
	l.toNodePort(r.rule()).goTo(nodePortClass.chain)
}

func (l *layout) toNodePort(r *rules) *rules {
	r.in(nodePortClass.frontends)
	if l.node.NodePortsEverywhere {
		return r.address(destAddr, isNot, loopback[l.family]).local(destAddr, is)
	}
	return r.in(nodePortAddrs)
}

// linkName pads a name, so that it matches no longer one.
func linkName(name string) []byte {
	return append([]byte(name), make([]byte, unix.IFNAMSIZ-len(name))...)
}

func (l *layout) internal(r *rules) {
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

func (l *layout) external(r *rules, class *frontendClass) {
	if class == addressClass {
		// The packet may have passed the firewall's own hook just before this frontend was added.
		checkSource(r.rule())
	}
	r.rule().notIn(class.localPolicy).mark(l.masqueradeMark).goTo(class.usual.chain)
	if l.node.Pods.Exists() {
		l.fromPod(r.rule(), is).goTo(class.usual.chain)
	}
	r.rule().local(sourceAddr, is).mark(l.masqueradeMark).goTo(class.usual.chain)
	r.rule().goTo(class.local.chain)
}

func (l *layout) fromPod(r *rules, op comparison) *rules {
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
func (l *layout) unclaimed(r *rules) {
	r.rule().in(internalFrontends).goTo(addressClass.refuse)
	r.rule().in(addressClass.frontends).goTo(addressClass.refuse)
	l.toNodePort(r.rule()).goTo(nodePortClass.refuse)
	r.rule().in(clusterIPs).local(destAddr, isNot).reject()
	for _, prefix := range l.node.ServiceCIDRs {
		r.rule().address(destAddr, is, prefix).local(destAddr, isNot).drop()
	}
}

func (l *layout) postrouting(r *rules) {
	// An affinity ID must not decide the packet's place in a queue.
	r.rule().translated().in(clients).clearPriority()
	// The mark is cleared so that an encapsulated packet is not masqueraded twice.
	r.rule().marked(l.masqueradeMark).unmark(l.masqueradeMark).masquerade()
	r.rule().translated().in(hairpins).masquerade()
}
