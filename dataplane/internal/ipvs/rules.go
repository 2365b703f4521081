package ipvs

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	chainPrefix   = "SWYV-"
	servicesChain = chainPrefix + "SERVICES"
	detoursChain  = chainPrefix + "DETOURS"
)

// Entry is a chain that the mode has whenever it has any rule.
var Entry = xtables.Chain{Table: xtables.NAT, Name: servicesChain}

// hooks lead from each built-in chain to ours of the same name.
var hooks = []xtables.Hook{
	hook(xtables.NAT, "PREROUTING"), hook(xtables.NAT, "OUTPUT"), hook(xtables.NAT, "POSTROUTING"),
	hook(xtables.Filter, "INPUT"), hook(xtables.Filter, "FORWARD"), hook(xtables.Filter, "OUTPUT"),
	hook(xtables.Mangle, "PREROUTING"), hook(xtables.Mangle, "OUTPUT"),
}

func hook(table xtables.Table, builtin string) xtables.Hook {
	return xtables.NewHook(table, builtin, chainPrefix+builtin)
}

// directions tell the set match to look up a packet's destination, and its
// source as the peer.
var directions = map[ipset.Type]string{
	ipset.Addrs: "dst", ipset.Ports: "dst", ipset.Sockets: "dst,dst",
	ipset.SocketAddrs: "dst,dst,src", ipset.SocketNets: "dst,dst,src",
}

// render returns all our chains. Only detours add to the number of rules.
func render(settings backend.Settings, node backend.Node, detours map[state.Socket]detour) map[xtables.Chain]xtables.Rules {
	family, mark, rule := settings.Family, xtables.Mark(settings.MasqueradeMark), xtables.Rule
	pods, drain := node.Pods, xtables.NewDrain(family, chainPrefix, node.Drain)
	match := func(not string, r role) string {
		return fmt.Sprintf("-m set %s--match-set %s %s", not, r.in(family).Name, directions[roles[r].kind])
	}
	in := func(r role) string { return match("", r) }
	notIn := func(r role) string { return match("! ", r) }
	unadmitted := in(restricted) + " " + notIn(admitted)
	// Source ranges are checked in mangle, before any rule can translate the packet. They are
	// checked again in nat, in case another program's rule accepts it ahead of ours in mangle.
	dropUnadmitted := "-m conntrack ! --ctstate RELATED,ESTABLISHED " + unadmitted + " -j DROP"
	divertUnadmitted := rule(unadmitted, "-j DNAT --to-destination", xtables.Blackhole(family).String())
	dropDiverted := rule("-d", xtables.Host(xtables.Blackhole(family)), "-m conntrack --ctstate DNAT -j DROP")

	var snatClusterIPs xtables.Rules
	if settings.MasqueradeAll {
		snatClusterIPs = rule(in(clusterIPs), mark.Set())
	} else if pods.Exists() && pods.CIDR.Bits() != 0 { // iptables-nft cannot negate a range of length zero
		notPodSource, notPodLink := xtables.FromPod(pods, true)
		snatClusterIPs = rule(notPodSource, notPodLink, in(clusterIPs), mark.Set())
	}

	nat := func(name string) xtables.Chain { return xtables.Chain{Table: xtables.NAT, Name: name} }
	filter := func(name string) xtables.Chain { return xtables.Chain{Table: xtables.Filter, Name: name} }
	mangle := func(name string) xtables.Chain { return xtables.Chain{Table: xtables.Mangle, Name: name} }
	chains := map[xtables.Chain]xtables.Rules{
		mangle(chainPrefix + "PREROUTING"): rule("! -i lo", dropUnadmitted),
		mangle(chainPrefix + "OUTPUT"):     rule(dropUnadmitted),

		nat(chainPrefix + "PREROUTING"): rule(notIn(ownServers), "-j RETURN") + divertUnadmitted +
			rule("-m addrtype ! --dst-type LOCAL", in(serving), "-g", detoursChain) +
			rule("-j", servicesChain),

		nat(chainPrefix + "OUTPUT"): drain.Jump + rule(notIn(ownServers), "-j RETURN") + divertUnadmitted +
			// The node connects to a bound address with that address as its source.
			// An endpoint on another node cannot reply to it, so these need SNAT.
			rule(in(remote), mark.Set()) +
			rule(in(clusterIPs), "-m set --match-set", ownAddresses.in(family).Name, "src", mark.Set()) +
			rule("-j", servicesChain),

		nat(servicesChain): snatClusterIPs +
			rule(in(masqueraded), mark.Set()) +
			// Bound addresses are local, so a pod's hostPort rule would take these next.
			rule(in(serving), "-j ACCEPT"),

		nat(detoursChain): renderDetours(mark, pods, detours),

		nat(chainPrefix + "POSTROUTING"): rule("! -o lo", in(hairpins), mark.Set()) + mark.Masquerade(),

		filter(chainPrefix + "INPUT"): drain.Input + rule("-p tcp", in(healthPorts), "-j ACCEPT") +
			// Without this, a daemon that listens on all addresses answers on every Service's.
			rule("-m conntrack --ctstate NEW", in(ownAddresses), notIn(ownServers), "-j", xtables.Reject(family)),

		filter(chainPrefix + "FORWARD"): dropDiverted + mark.AcceptForwarded(),

		filter(chainPrefix + "OUTPUT"): dropDiverted,
	}
	maps.Copy(chains, drain.Chains)
	return chains
}

func renderDetours(mark xtables.Mark, pods backend.PodDetector, detours map[state.Socket]detour) xtables.Rules {
	var rules strings.Builder
	for _, from := range slices.SortedFunc(maps.Keys(detours), state.Socket.Compare) {
		d := detours[from]
		addr := "-d " + xtables.Host(from.Addr)
		port := fmt.Sprintf("-p %s -m %[1]s --dport %d", from.Protocol, from.Port)
		target := "-j DNAT --to-destination " + d.to.AddrPort().String()
		if !d.podsOnly {
			rules.WriteString(string(xtables.Rule(addr, port, mark.Set()) + xtables.Rule(addr, port, target)))
		} else if pods.Exists() {
			podSource, podLink := xtables.FromPod(pods, false)
			rules.WriteString(string(xtables.Rule(podSource, addr, podLink, port, target)))
		}
	}
	return xtables.Rules(rules.String())
}
