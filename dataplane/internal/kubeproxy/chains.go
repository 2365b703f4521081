package kubeproxy

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"time"

	"go4.org/netipx"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// This file has what iptables and nftables modes share: the chains of a Service
// have the same roles in both, and only the spelling of their rules differs.

// layout lists every rule that kube-proxy writes, by the start of its chain's name.
// The named groups of a rule say what it does, and chain.add reads them.
type layout map[string][]*regexp.Regexp

func patterns(rules ...string) (compiled []*regexp.Regexp) {
	for _, rule := range rules {
		compiled = append(compiled, regexp.MustCompile("^"+rule+"$"))
	}
	return compiled
}

// rule is one rule that a layout knows.
type rule struct {
	pattern *regexp.Regexp
	groups  []string
}

// match fails for a rule or a chain that the layout does not list.
func (l layout) match(chain, text string) (rule, error) {
	for prefix, known := range l {
		if !strings.HasPrefix(chain, prefix) {
			continue
		}
		for _, pattern := range known {
			if groups := pattern.FindStringSubmatch(text); groups != nil {
				return rule{pattern, groups}, nil
			}
		}
	}
	return rule{}, fmt.Errorf("the chain %s has a rule that is not of a known layout: %s", chain, text)
}

// is reports whether the rule's pattern has a group, even if that matched nothing.
func (r rule) is(group string) bool { return r.pattern.SubexpIndex(group) >= 0 }

func (r rule) get(group string) string {
	if i := r.pattern.SubexpIndex(group); i >= 0 {
		return r.groups[i]
	}
	return ""
}

// socket returns the frontend that a rule matches. With no address, that is a NodePort.
func (r rule) socket(family state.Family) (state.Socket, error) {
	addr, addrErr := netip.ParseAddr(cmp.Or(r.get("addr"), family.Unspecified().String()))
	port, portErr := strconv.ParseUint(r.get("port"), 10, 16)
	for _, protocol := range []state.Protocol{state.TCP, state.UDP, state.SCTP} {
		// A protocol is printed as a number where /etc/protocols is missing.
		if name := r.get("protocol"); name == protocol.String() || name == strconv.Itoa(int(protocol)) {
			return state.Socket{Addr: addr, Protocol: protocol, Port: uint16(port)}, cmp.Or(addrErr, portErr)
		}
	}
	return state.Socket{}, fmt.Errorf("%q is not a Service's protocol", r.get("protocol"))
}

// masquerade reads a rule that marks all packets, or those that are not from a range or a link.
func (r rule) masquerade() (m Masquerade, err error) {
	m.On = true
	if link := r.get("link"); strings.HasSuffix(link, "+") || strings.HasSuffix(link, "*") {
		m.Except.InterfacePrefix = link[:len(link)-1]
	} else if text := r.get("range"); text != "" {
		var sources netipx.IPRange
		sources, err = parseRange(text)
		m.Except.CIDR, _ = sources.Prefix()
	} else {
		m.Except = backend.PodDetector{Interface: link}
	}
	return m, err
}

// parseRange reads an address, a CIDR, or two addresses with a dash.
func parseRange(text string) (netipx.IPRange, error) {
	if prefix, err := netip.ParsePrefix(text); err == nil {
		return netipx.RangeOfPrefix(prefix), nil
	} else if addr, err := netip.ParseAddr(text); err == nil {
		return netipx.IPRangeFrom(addr, addr), nil
	}
	return netipx.ParseIPRange(text)
}

// chain is what one chain of a Service does.
type chain struct {
	// endpoint is where an endpoint's chain sends a packet.
	endpoint netip.AddrPort
	// picks are the endpoints' chains among which a picker chooses.
	picks      []string
	affinity   time.Duration
	masquerade Masquerade
	// These are where the other chains send packets from pods, from the node, and the rest.
	fromPods, fromNode, next string
	// admitted is set in a firewall's chain.
	admitted *netipx.IPSetBuilder
	// ended says that a rule has taken every packet, so that later ones count for nothing.
	ended bool
}

var endpointChain = regexp.MustCompile(`KUBE-SEP-\w+|endpoint-[^\s,]+`)

// add takes in the next rule. setTimeouts are those of nftables' affinity sets.
func (c *chain) add(r rule, family state.Family, setTimeouts map[string]time.Duration) (err error) {
	switch {
	case c.ended:
	case r.is("endpoint"):
		c.endpoint, err = netip.ParseAddrPort(r.get("endpoint"))
		c.ended = true
	case r.is("masquerade"):
		c.masquerade, err = r.masquerade()
	case r.is("picks"):
		seconds, _ := strconv.Atoi(r.get("seconds")) // the pattern admits only digits
		c.affinity = max(c.affinity, time.Duration(seconds)*time.Second, setTimeouts[r.get("set")])
		c.picks, c.ended = append(c.picks, endpointChain.FindAllString(r.get("picks"), -1)...), r.get("some") == ""
	case r.is("sources"):
		c.admitted, c.next = cmp.Or(c.admitted, &netipx.IPSetBuilder{}), r.get("next")
		all := netip.PrefixFrom(family.Unspecified(), 0).String()
		for text := range strings.SplitSeq(strings.Trim(cmp.Or(r.get("sources"), all), "{ }"), ", ") {
			sources, parseErr := parseRange(text)
			c.admitted.AddRange(sources)
			err = cmp.Or(err, parseErr)
		}
	case r.is("pods"):
		c.fromPods = r.get("pods")
	case r.is("node"):
		c.fromNode = r.get("node")
	case r.is("next"):
		c.next, c.ended = r.get("next"), true
	}
	return err
}

// chains are those of all Services, by name.
type chains struct {
	all   map[string]*chain
	pools map[string]state.Endpoints // of the pickers, each worked out once
}

func newChains() chains { return chains{map[string]*chain{}, map[string]state.Endpoints{}} }

// named returns a chain, which is empty if it is new.
func (cs chains) named(name string) *chain {
	if cs.all[name] == nil {
		cs.all[name] = &chain{}
	}
	return cs.all[name]
}

func hasPrefix(name string, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return false
}

// follow fills in a route from the chain that its frontend leads to.
func (cs chains) follow(route *Route, name string) error {
	if c := cs.named(name); hasPrefix(name, "KUBE-FW-") {
		admitted, err := cmp.Or(c.admitted, &netipx.IPSetBuilder{}).IPSet()
		if route.Admitted, name = admitted, c.next; err != nil {
			return err
		}
	}
	outside, inside := name, name
	route.Local = hasPrefix(name, "KUBE-SVL-", "local-")
	if c := cs.named(name); hasPrefix(name, "KUBE-EXT-", "external-") {
		outside, inside, route.Local = c.next, cmp.Or(c.fromNode, c.next), !c.masquerade.On
		if c.fromPods != "" && c.fromPods != inside {
			return fmt.Errorf("the chain %s sends pods and the node different ways, which no known layout does", name)
		}
	}
	route.Endpoints, route.FromNode = cs.pool(outside), cs.pool(inside)
	route.Affinity, route.Masquerade = cs.named(cmp.Or(outside, inside)).affinity, cs.named(inside).masquerade
	return nil
}

func (cs chains) pool(picker string) state.Endpoints {
	if _, known := cs.pools[picker]; !known {
		var endpoints []netip.AddrPort
		for _, name := range cs.named(picker).picks {
			if endpoint := cs.named(name).endpoint; endpoint.IsValid() {
				endpoints = append(endpoints, endpoint)
			}
		}
		cs.pools[picker] = sorted.Of(endpoints...)
	}
	return cs.pools[picker]
}

// routes gathers one route for each frontend. The first wins, as it does in the kernel.
type routes struct {
	list  []Route
	index map[state.Socket]int
}

func (rs *routes) add(route Route) {
	if rs.index == nil {
		rs.index = map[state.Socket]int{}
	}
	if _, known := rs.index[route.Socket]; !known {
		rs.index[route.Socket], rs.list = len(rs.list), append(rs.list, route)
	}
}

// find returns nil if the frontend has no route yet.
func (rs *routes) find(frontend state.Socket) *Route {
	if i, known := rs.index[frontend]; known {
		return &rs.list[i]
	}
	return nil
}

// serviceIn finds namespace/name at the start of a comment, or after the hash in a chain's name.
var serviceIn = regexp.MustCompile(`^(?:[a-z]+-[A-Z0-9]{8}-)?([a-z0-9-]+/[a-z0-9-]+)`)

func serviceOf(text string) state.Name {
	if match := serviceIn.FindStringSubmatch(text); match != nil {
		return state.Name(match[1])
	}
	return ""
}
