package kubeproxy

import (
	"context"
	"fmt"
	"iter"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Parts of rules, as iptables-save prints them.
const (
	toAddr     = `-d (?P<addr>[^/ ]+)/(?:32|128) `
	ofProtocol = `-p (?P<protocol>\w+) `
	toPort     = `-m \w+ --dport (?P<port>\d+) `
	toLocal    = `-m addrtype --dst-type LOCAL `
	remembered = `--name \S+ --mask \S+ --rsource `
	mark       = `-j KUBE-MARK-MASQ`
)

var (
	natNodePorts   = xtables.Chain{Table: xtables.NAT, Name: "KUBE-NODEPORTS"}
	refusingChains = []xtables.Chain{{Table: xtables.Filter, Name: "KUBE-SERVICES"}, {Table: xtables.Filter, Name: "KUBE-EXTERNAL-SERVICES"}}

	iptablesPicker = patterns(
		`(?P<masquerade>)(?:! -s (?P<range>\S+) )?-d \S+ (?:! -i (?P<link>\S+) )?-p \w+ -m \w+ --dport \d+ `+mark,
		`(?P<some>-m recent) --rcheck --seconds (?P<seconds>\d+) --reap `+remembered+`-j (?P<picks>KUBE-SEP-\w+)`,
		`(?P<some>-m statistic --mode random --probability \S+ )?-j (?P<picks>KUBE-SEP-\w+)`,
	)
	serviceChains = layout{
		"KUBE-SVC-": iptablesPicker,
		"KUBE-SVL-": iptablesPicker,
		"KUBE-SEP-": patterns(`-s \S+ `+mark, `-p \w+ (?:-m recent --set `+remembered+`)?-m \w+ -j DNAT --to-destination (?P<endpoint>\S+)`),
		"KUBE-FW-":  patterns(`(?:-s (?P<sources>\S+) )?-j (?P<next>KUBE-EXT-\w+)`, ``),
		"KUBE-EXT-": patterns(
			`(?P<masquerade>)`+mark,
			`-[si] \S+ -j (?P<pods>KUBE-SVC-\w+)`,
			`-m addrtype --src-type LOCAL `+mark,
			`-m addrtype --src-type LOCAL -j (?P<node>KUBE-SVC-\w+)`,
			`-j (?P<next>KUBE-SV[CL]-\w+)`,
		),
	}
	dispatchChains = layout{
		NATServices.Name: patterns(
			toAddr+ofProtocol+toPort+`-j (?P<next>KUBE-(?:SVC|SVL|EXT|FW)-\w+)`,
			`(?P<everywhere>)(?P<notLoopback>! -d (?:127.0.0.0/8|::1/128) )?`+toLocal+`-j KUBE-NODEPORTS`,
			toAddr+`-j KUBE-NODEPORTS`,
		),
		natNodePorts.Name: patterns(
			ofProtocol+toPort+`-j (?P<next>KUBE-EXT-\w+)`,
			// This one only counts what the rule after it would take.
			`(?P<counts>)-d 127.0.0.0/8 -p \w+ -m \w+ --dport \d+ -m nfacct --nfacct-name +\S+ -j KUBE-EXT-\w+`,
		),
	}
	refusals = layout{"KUBE-": patterns(`(?:` + toAddr + `)?` + ofProtocol + `(?:` + toLocal + `)?` + toPort + `-j (?:(?P<drop>DROP)|REJECT --reject-with \S+)`)}

	iptablesComment = regexp.MustCompile(`-m comment --comment (?:"((?:[^"\\]|\\.)*)"|(\S+)) ?`)
	loopback        = netip.AddrFrom4([4]byte{127, 0, 0, 1})
)

// uncommented yields each rule without its comment, and the comment.
func uncommented(rules xtables.Rules) iter.Seq2[string, string] {
	return func(yield func(rule, comment string) bool) {
		for line := range strings.Lines(string(rules)) {
			var comment string
			if match := iptablesComment.FindStringSubmatch(line); match != nil {
				line, comment = strings.Replace(line, match[0], "", 1), match[1]+match[2]
			}
			if !yield(strings.TrimSpace(line), comment) {
				return
			}
		}
	}
}

// readIPTables also reads IPVS mode, which has a chain KUBE-SERVICES too.
func readIPTables(ctx context.Context, family state.Family, variant xtables.Variant, hostAddrs []netip.Addr) (*Rules, error) {
	program, err := xtables.Open(ctx, family, variant)
	if err != nil {
		return nil, err
	}
	listed, hooks, err := program.List(ctx, Owns)
	if err != nil {
		return nil, err
	}
	// The chain stays empty in a family that kube-proxy cannot write.
	services := listed[NATServices]
	if services == "" {
		return nil, nil
	}
	for _, builtin := range []string{"PREROUTING", "OUTPUT"} {
		from := xtables.Chain{Table: xtables.NAT, Name: builtin}
		if !slices.ContainsFunc(hooks, func(h xtables.Hook) bool { return h.From == from && h.To() == NATServices }) {
			return nil, fmt.Errorf("the %s does not jump to %s, so kube-proxy's rules are not in use", from, NATServices.Name)
		}
	}
	if strings.Contains(string(services), "--match-set KUBE-") || strings.Contains(string(services), "-j KUBE-NODE-PORT\n") {
		return readIPVS(ctx, family, services)
	}
	return parseIPTables(family, listed, hostAddrs)
}

func parseIPTables(family state.Family, listed map[xtables.Chain]xtables.Rules, hostAddrs []netip.Addr) (*Rules, error) {
	all := newChains()
	for name, rules := range listed {
		if name.Table != xtables.NAT || !hasPrefix(name.Name, chainPrefixes...) {
			continue
		}
		for text := range uncommented(rules) {
			r, err := serviceChains.match(name.Name, text)
			if err == nil {
				err = all.named(name.Name).add(r, family, nil)
			}
			if err != nil {
				return nil, err
			}
		}
	}
	d := dispatch{family: family, chains: all, hostAddrs: hostAddrs}
	for _, name := range slices.Concat([]xtables.Chain{NATServices, natNodePorts}, refusingChains) {
		known := dispatchChains
		if name.Table == xtables.Filter {
			known = refusals
		}
		for text, comment := range uncommented(listed[name]) {
			r, err := known.match(name.Name, text)
			if err == nil {
				err = d.add(r, serviceOf(comment))
			}
			if err != nil {
				return nil, err
			}
		}
	}
	return &Rules{Mode: IPTables, Routes: d.routes.list, NodePortAddrs: d.nodePortAddrs}, nil
}

// dispatch reads the rules that match frontends.
type dispatch struct {
	family    state.Family
	chains    chains
	hostAddrs []netip.Addr

	routes        routes
	nodePortAddrs []netip.Addr
}

func (d *dispatch) add(r rule, service state.Name) error {
	switch {
	case r.is("counts"):
		return nil
	case r.is("everywhere"):
		d.nodePortAddrs = append(d.nodePortAddrs, d.hostAddrs...)
		if d.family == state.IPv4 && r.get("notLoopback") == "" {
			d.nodePortAddrs = append(d.nodePortAddrs, loopback)
		}
		return nil
	case !r.is("port"):
		addr, err := netip.ParseAddr(r.get("addr"))
		d.nodePortAddrs = append(d.nodePortAddrs, addr)
		return err
	}
	frontend, err := r.socket(d.family)
	route := Route{Socket: frontend, Service: service, Local: r.get("drop") != ""}
	if err == nil && r.is("next") {
		if first := d.routes.find(frontend); first != nil && first.Service == service {
			first.Repeated = true
		}
		err = d.chains.follow(&route, r.get("next"))
	}
	d.routes.add(route)
	return err
}
