package ipvs

import (
	"fmt"
	"maps"
	"net/netip"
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

// hooks lead from each built-in chain to ours of the same name.
var hooks = []xtables.Hook{
	hook(xtables.NAT, "PREROUTING"), hook(xtables.NAT, "OUTPUT"), hook(xtables.NAT, "POSTROUTING"),
	hook(xtables.Filter, "INPUT"), hook(xtables.Filter, "FORWARD"), hook(xtables.Filter, "OUTPUT"),
}

func hook(table xtables.Table, builtin string) xtables.Hook {
	return xtables.NewHook(table, builtin, chainPrefix+builtin)
}

// blackholes are reserved addresses that no host has (RFC 7600 and RFC 6666).
//
// IPVS translates the node's own packets after the nat table, which cannot drop, and
// before the filter table, which then no longer sees the frontend. So nat sends a
// packet that the source ranges forbid to a blackhole, and filter drops it there.
var blackholes = [...]netip.Addr{state.IPv4: netip.MustParseAddr("192.0.0.8"), state.IPv6: netip.MustParseAddr("100::")}

// directions tell the set match to look up a packet's destination, and its
// source as the peer.
var directions = map[ipset.Type]string{
	ipset.Addrs: "dst", ipset.Ports: "dst", ipset.Sockets: "dst,dst",
	ipset.SocketAddrs: "dst,dst,src", ipset.SocketNets: "dst,dst,src",
}

// render returns all our chains. Only detours add to the number of rules.
func render(settings backend.Settings, pods backend.PodDetector, detours map[state.Socket]detour) map[xtables.Chain]xtables.Rules {
	family, mark, rule := settings.Family, xtables.Mark(settings.MasqueradeMark), xtables.Rule
	match := func(not string, r role) string {
		return fmt.Sprintf("-m set %s--match-set %s %s", not, r.in(family).Name, directions[roles[r].kind])
	}
	in := func(r role) string { return match("", r) }
	notIn := func(r role) string { return match("! ", r) }
	unadmitted := in(restricted) + " " + notIn(admitted)
	dropUnadmitted := rule("-m conntrack ! --ctstate RELATED,ESTABLISHED", unadmitted, "-j DROP")

	var snatClusterIPs xtables.Rules
	if settings.MasqueradeAll {
		snatClusterIPs = rule(in(clusterIPs), mark.Set())
	} else if pods.Exists() && pods.CIDR.Bits() != 0 { // iptables-nft cannot negate a range of length zero
		notPodSource, notPodLink := xtables.FromPod(pods, true)
		snatClusterIPs = rule(notPodSource, notPodLink, in(clusterIPs), mark.Set())
	}

	nat := func(name string) xtables.Chain { return xtables.Chain{Table: xtables.NAT, Name: name} }
	filter := func(name string) xtables.Chain { return xtables.Chain{Table: xtables.Filter, Name: name} }
	return map[xtables.Chain]xtables.Rules{
		nat(chainPrefix + "PREROUTING"): rule(notIn(ownServers), "-j RETURN") +
			rule("-m addrtype ! --dst-type LOCAL", in(serving), "-g", detoursChain) +
			rule("-j", servicesChain),

		nat(chainPrefix + "OUTPUT"): rule(notIn(ownServers), "-j RETURN") +
			rule(unadmitted, "-j DNAT --to-destination", blackholes[family].String()) +
			// The node connects to a bound address with that address as its source.
			// An endpoint on another node cannot reply to it, so these need SNAT.
			rule(in(remote), mark.Set()) +
			rule(in(clusterIPs), "-m set --match-set", ownAddresses.in(family).Name, "src", mark.Set()) +
			rule("-j", servicesChain),

		nat(servicesChain): snatClusterIPs +
			rule(in(masqueraded), mark.Set()) +
			// Bound addresses are local, so a pod's hostPort rule would take these next.
			rule(in(serving), "-j ACCEPT"),

		nat(detoursChain): rule(unadmitted, "-j RETURN") + renderDetours(mark, pods, detours),

		nat(chainPrefix + "POSTROUTING"): rule("! -o lo", in(hairpins), mark.Set()) + mark.Masquerade(),

		filter(chainPrefix + "INPUT"): dropUnadmitted +
			rule("-p tcp", in(healthPorts), "-j ACCEPT") +
			// Without this, a daemon that listens on all addresses answers on every Service's.
			rule("-m conntrack --ctstate NEW", in(ownAddresses), notIn(ownServers), "-j", xtables.Reject(family)),

		filter(chainPrefix + "FORWARD"): dropUnadmitted + mark.AcceptForwarded(),

		filter(chainPrefix + "OUTPUT"): rule("-d", xtables.Host(blackholes[family]), "-m conntrack --ctstate DNAT -j DROP"),
	}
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
