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

// hook is where a base chain sees packets. All of ours are NAT chains, which
// see only the first packet of a connection.
type hook struct {
	number   uint32
	priority int32
}

const (
	destNATPriority   = -100
	sourceNATPriority = 100
	// A NAT chain is skipped once an earlier one has translated the packet, so
	// chains at this priority leave another proxy's Services alone.
	unclaimedPriority = destNATPriority + 10
)

// frontendClass is the sets and chains for frontends that are looked up in one way:
// by address and port, or, for NodePorts, by port alone.
type frontendClass struct {
	chain                               string
	frontends, localPolicy, noEndpoints set
	// usual has each frontend's endpoints. local has those for outside clients
	// under externalTrafficPolicy: Local.
	usual, local picker
}

var (
	addressClass = &frontendClass{
		"external", externalFrontends, localPolicy, noEndpoints,
		picker{"pick", detours, endpoints, addressShards},
		picker{"pick-local", localDetours, localEndpoints, 1},
	}
	nodePortClass = &frontendClass{
		"nodeport", nodePortFrontends, nodePortLocalPolicy, nodePortNoEndpoints,
		picker{"pick-nodeport", nodePortDetours, nodePortEndpoints, nodePortShards},
		picker{"pick-nodeport-local", nodePortLocalDetours, nodePortLocalEndpoints, 1},
	}
)

// fixedObjects returns the objects that do not depend on Services.
func (l layout) fixedObjects() objects {
	leadTo := func(target string) func(*rules) { return func(r *rules) { r.rule().goTo(target) } }
	objs := objects{chains: []chain{
		{name: "prerouting", hook: hook{unix.NF_INET_PRE_ROUTING, destNATPriority}, render: leadTo(servicesChain)},
		{name: "output", hook: hook{unix.NF_INET_LOCAL_OUT, destNATPriority}, render: leadTo(servicesChain)},
		{name: "prerouting-late", hook: hook{unix.NF_INET_PRE_ROUTING, unclaimedPriority}, render: leadTo(unclaimedChain)},
		{name: "output-late", hook: hook{unix.NF_INET_LOCAL_OUT, unclaimedPriority}, render: leadTo(unclaimedChain)},
		{name: "postrouting", hook: hook{unix.NF_INET_POST_ROUTING, sourceNATPriority}, render: l.postrouting},
		{name: servicesChain, render: l.services},
		{name: internalChain, render: l.internal},
		{name: unclaimedChain, render: l.unclaimed},
	}}
	for _, class := range []*frontendClass{addressClass, nodePortClass} {
		objs.chains = append(objs.chains, chain{name: class.chain, render: func(r *rules) { l.external(r, class) }})
		objs.chains = slices.Concat(objs.chains, class.usual.chains(class.noEndpoints), class.local.chains(class.noEndpoints))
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
	r.rule().in(nodePortFrontends)
	if l.node.NodePortsEverywhere {
		r.address(destAddr, isNot, loopback[l.family]).local(destAddr, is)
	} else {
		r.in(nodePortAddrs)
	}
	r.goTo(nodePortClass.chain)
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
		name := make([]byte, unix.IFNAMSIZ)
		copy(name, pods.Interface)
		return r.arrivedOn(op, name)
	case pods.InterfacePrefix != "":
		return r.arrivedOn(op, []byte(pods.InterfacePrefix))
	default:
		return r.address(sourceAddr, op, pods.CIDR)
	}
}

// unclaimed rejects unknown ports of ClusterIPs, and drops traffic to unallocated ones.
// It spares addresses that the node holds, since a DNS cache or IPVS may serve those.
func (l layout) unclaimed(r *rules) {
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
