package iptables

import (
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
)

const (
	// maxFlat is the most endpoints that one chain picks among. More are split
	// into groups, so that neither a packet nor a change has to pass them all.
	maxFlat = 256
	groups  = 64
)

// pick returns the rules, for the chain of that name, that send a connection
// to the endpoint its source used last, or else to one at random.
func (p *portRenderer) pick(name string, endpoints []netip.AddrPort) xtables.Rules {
	var b strings.Builder
	if p.service.Affinity > 0 {
		for _, endpoint := range endpoints {
			chain := p.endpointChain(endpoint)
			fmt.Fprintf(&b, "-m recent --rcheck --seconds %d --reap %s -j %s\n", p.service.Affinity/time.Second, p.recentList(chain), chain)
		}
	}
	if len(endpoints) <= maxFlat {
		p.draw(&b, endpoints)
		return xtables.Rules(b.String())
	}
	var grouped [groups][]netip.AddrPort
	for _, endpoint := range endpoints {
		a := endpoint.Addr().As16()
		group := (int(a[15]) + 7*int(a[14]) + 13*int(a[13])) % groups
		grouped[group] = append(grouped[group], endpoint)
	}
	left := len(endpoints)
	for i, group := range grouped {
		if len(group) == 0 {
			continue
		}
		var inner strings.Builder
		p.draw(&inner, group)
		chain := fmt.Sprintf("%s-%02d", name, i)
		p.out.chains[xtables.Chain{Table: xtables.NAT, Name: chain}] = xtables.Rules(inner.String())
		b.WriteString(chance(len(group), left) + "-j " + chain + "\n")
		left -= len(group)
	}
	return xtables.Rules(b.String())
}

// draw writes a rule for each endpoint, such that all are equally likely.
func (p *portRenderer) draw(b *strings.Builder, endpoints []netip.AddrPort) {
	protocol := "-p " + p.port.Protocol.String() + " "
	for i, endpoint := range endpoints {
		match := chance(1, len(endpoints)-i)
		if p.service.Affinity > 0 || p.node.Hairpins(p.port, endpoint) {
			b.WriteString(match + "-j " + p.endpointChain(endpoint) + "\n")
		} else {
			b.WriteString(protocol + match + "-j DNAT --to-destination " + endpoint.String() + "\n")
		}
	}
}

// chance returns a match that passes some out of all packets, followed by a space.
func chance(some, all int) string {
	if some == all {
		return ""
	}
	// The kernel stores a fraction of 2^31, so only such a value reads back unchanged.
	probability := math.Round(float64(some)/float64(all)*(1<<31)) / (1 << 31)
	return "-m statistic --mode random --probability " + strconv.FormatFloat(probability, 'f', 11, 64) + " "
}

// endpointChain is for an endpoint that needs more than DNAT. Its name, which
// is also that of its affinity list, depends on nothing but the port and the
// endpoint, so the list outlives other changes and the agent itself.
func (p *portRenderer) endpointChain(endpoint netip.AddrPort) string {
	return p.chain(xtables.NAT, "SEP", endpoint.String(), func(name string) (rules xtables.Rules) {
		if p.node.Hairpins(p.port, endpoint) {
			rules = xtables.Rule("-s", xtables.Host(endpoint.Addr()), p.mark.Set())
		}
		var remember string
		if p.service.Affinity > 0 {
			remember = "-m recent --set " + p.recentList(name)
		}
		return rules + xtables.Rule("-p", p.port.Protocol.String(), remember, "-j DNAT --to-destination", endpoint.String())
	})
}

func (p *portRenderer) recentList(name string) string {
	mask := "255.255.255.255"
	if p.service.ClusterIP.Is6() {
		mask = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"
	}
	return "--name " + name + " --mask " + mask + " --rsource"
}
