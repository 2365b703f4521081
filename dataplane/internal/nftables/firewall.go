package nftables

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// firewallChain drops a packet for a restricted frontend unless a range admits it. It looks
// the source up once for each length that a range can have. A set of intervals would
// need one lookup, but the kernel copies such a set whole for each change.
var firewallChain = chain{name: "firewall", drawsFrom: admitted, render: func(r *rules) {
	longest := r.family.Unspecified().BitLen()
	for _, wholeBytes := range [...]bool{true, false} { // the usual lengths come first
		for length := longest; length > 0; length-- {
			if (length%8 == 0) == wholeBytes {
				r.rule().admits(net.CIDRMask(length, longest)).goBack()
			}
		}
	}
	// A commit may have lifted the restriction since the packet came here.
	r.rule().in(restricted).drop()
}}

func checkSource(r *rules) { r.in(restricted).jump(firewallChain.name) }

// firewallHooks check source ranges before any program can translate the packet, and
// until the flow has had a reply. They exist only while some Service has ranges.
var firewallHooks = []chain{
	{name: "filter-prerouting", hook: hook{unix.NF_INET_PRE_ROUTING, firewallPriority}, render: func(r *rules) {
		// The node's own packets were checked on their way out, before their source was rewritten.
		checkSource(r.rule().isNew().arrivedOn(isNot, linkName("lo")))
	}},
	{name: "filter-output", hook: hook{unix.NF_INET_LOCAL_OUT, firewallPriority}, render: func(r *rules) { checkSource(r.rule().isNew()) }},
}

// maxAdmissions bounds one Service's source ranges, counted once for each frontend that they guard.
const maxAdmissions = 200_000

// firewall is a Service's restricted frontends, and the sources that may reach them.
type firewall struct {
	frontends []key
	ranges    []netip.Prefix
}

func (v version) firewall() (f firewall) {
	if v.service == nil || !v.service.Restricted {
		return f
	}
	for _, port := range v.service.Ports {
		for _, frontend := range port.Frontends {
			if frontend.Kind == state.LoadBalancerIP {
				f.frontends = append(f.frontends, frontendKey(frontend))
			}
		}
	}
	f.ranges = v.node.Admitted(v.service)
	return f
}

func (f firewall) check() error {
	if len(f.frontends)*len(f.ranges) > maxAdmissions {
		return fmt.Errorf("its %d source ranges on %d frontends are more than the %d pairs that nftables mode takes", len(f.ranges), len(f.frontends), maxAdmissions)
	}
	return nil
}

// addAdmissions adds the objects for v's source ranges, unless other has the same.
func (objs *objects) addAdmissions(v, other version) {
	f, others := v.firewall(), other.firewall()
	if len(f.frontends) == 0 || slices.Equal(f.frontends, others.frontends) && slices.Equal(f.ranges, others.ranges) {
		return
	}
	objs.chains = append(objs.chains, firewallHooks...)
	if f.check() != nil {
		f.ranges = nil
	}
	for _, frontend := range f.frontends {
		objs.add(restricted, frontend, "")
		for _, sources := range f.ranges {
			objs.add(admitted, frontend+rangeKey(sources), "")
		}
	}
}

func rangeKey(prefix netip.Prefix) key {
	first, last := prefix.Masked().Addr(), prefix.Addr().AsSlice()
	for i, b := range net.CIDRMask(prefix.Bits(), first.BitLen()) {
		last[i] |= ^b
	}
	return addrKey(first) + key(last)
}
