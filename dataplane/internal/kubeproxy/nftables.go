package kubeproxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"regexp"
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Parts of rules, as nft prints them.
const (
	source     = `ip6? saddr `
	byFrontend = `ip6? daddr \. meta l4proto \. th dport vmap `
	byNodePort = `(?:ip6? daddr @nodeport-ips|(?:fib daddr type local )?(?P<everywhere>ip6?) daddr != \S+) meta l4proto \. th dport vmap `
	nftMark    = `jump mark-for-masquerade`
	baseChain  = `type (?:nat|filter) hook \w+ priority [^;]+; policy accept;`
)

var (
	nftablesPicker = patterns(
		`(?P<masquerade>)ip6? daddr \S+ (?:\w+ dport \d+ )?(?:`+source+`!= (?P<range>\S+) |iifname != "(?P<link>[^"]+)" )?`+nftMark,
		source+`(?P<some>@)(?P<set>\S+) goto (?P<picks>endpoint-\S+)`,
		`numgen random mod \d+ vmap \{ (?P<picks>\d+ : goto endpoint-[^\s,]+(?:, \d+ : goto endpoint-[^\s,]+)*) \}`,
	)
	nftablesChains = layout{
		"service-":  nftablesPicker,
		"local-":    nftablesPicker,
		"endpoint-": patterns(source+`\S+ `+nftMark, `update @\S+ \{ `+source+`\}`, `meta l4proto \w+ dnat to (?P<endpoint>\S+)`),
		"firewall-": patterns(source + `!= (?P<sources>\{ .* \}|\S+) drop`),
		"external-": patterns(
			`(?P<masquerade>)`+nftMark,
			`(?:`+source+`|iifname )\S+ goto (?P<pods>service-\S+)`,
			`fib saddr type local `+nftMark,
			`fib saddr type local goto (?P<node>service-\S+)`,
			`goto (?P<next>(?:service|local)-\S+)`,
		),

		"nat-":                     patterns(baseChain, `jump (?:(?P<enters>services)|masquerading)`),
		"filter-":                  patterns(baseChain, `(?:ct state new )?jump [a-z-]+-check`),
		"services":                 patterns(`(?P<enters>ip6?) daddr \. meta l4proto \. th dport vmap @service-ips`, `(?P<nodePorts>)`+byNodePort+`@service-nodeports`),
		"firewall-check":           patterns(byFrontend + `@firewall-ips`),
		"service-endpoints-check":  patterns(byFrontend + `@no-endpoint-services`),
		"nodeport-endpoints-check": patterns(byNodePort + `@no-endpoint-nodeports`),
		"cluster-ips-check":        patterns(`ip6? daddr @cluster-ips reject.*`, `ip6? daddr (?:\{ .* \}|\S+) drop`),
		"masquerading":             patterns(`meta mark & \w+ == \w+ return`, `meta mark set meta mark \^ \w+`, `masquerade fully-random`),
		"mark-for-masquerade":      patterns(`meta mark set meta mark \| \w+`),
		"reject-chain":             patterns(`reject.*`),
	}
	mapElements = layout{"": patterns(
		`(?:(?P<addr>\S+) \. )?(?P<protocol>\w+) \. (?P<port>\d+)(?: comment "(?P<comment>[^"]*)")? : (?:(?P<drop>drop)|goto (?P<next>\S+))`,
	)}

	nftObject  = regexp.MustCompile(`^\t(chain|set|map) "?([^\s"]+)"? \{$`)
	nftComment = regexp.MustCompile(` ?comment "[^"]*"$`)
)

func readNFTables(ctx context.Context, family state.Family, hostAddrs []netip.Addr) (*Rules, error) {
	listing, err := exec.CommandContext(ctx, "nft", "list", "table", [...]string{state.IPv4: "ip", state.IPv6: "ip6"}[family], Table).Output()
	if failure, ran := errors.AsType[*exec.ExitError](err); ran {
		return nil, fmt.Errorf("nft cannot list kube-proxy's table: %w: %s", err, failure.Stderr)
	} else if err != nil {
		return nil, fmt.Errorf("listing kube-proxy's table: %w", err)
	}
	return parseNFTables(family, string(listing), hostAddrs)
}

// nftTable is a listing, cut into its objects.
type nftTable struct {
	chains   map[string][]string // their rules
	elements map[string][]string // of sets and maps
	timeouts map[string]time.Duration
}

func cutTable(listing string) (t nftTable, err error) {
	t = nftTable{map[string][]string{}, map[string][]string{}, map[string]time.Duration{}}
	var kind, name string
	inElements := false
	for line := range strings.Lines(listing) {
		text := strings.TrimSpace(line)
		first, opensElements := strings.CutPrefix(text, "elements = { ")
		switch object := nftObject.FindStringSubmatch(strings.TrimSuffix(line, "\n")); {
		case object != nil:
			kind, name = object[1], object[2]
		case opensElements || inElements:
			some, last := strings.CutSuffix(first, " }")
			t.elements[name], inElements = append(t.elements[name], strings.Split(strings.TrimSuffix(some, ","), ", ")...), !last
		case text == "}":
			kind = ""
		case text == "" || strings.HasPrefix(text, "comment ") || strings.HasPrefix(line, "table "):
		case kind == "chain":
			t.chains[name] = append(t.chains[name], nftComment.ReplaceAllString(text, ""))
		case kind == "":
			return t, fmt.Errorf("kube-proxy's table has something that is not of a known layout: %s", text)
		case strings.HasPrefix(text, "timeout "):
			// The API allows at most one day, which is the one unit that Go lacks.
			if t.timeouts[name], err = time.ParseDuration(strings.Replace(strings.TrimPrefix(text, "timeout "), "1d", "24h", 1)); err != nil {
				return t, fmt.Errorf("the set %s: %w", name, err)
			}
		}
	}
	return t, nil
}

func parseNFTables(family state.Family, listing string, hostAddrs []netip.Addr) (*Rules, error) {
	table, err := cutTable(listing)
	if err != nil {
		return nil, err
	}
	all, enters, out := newChains(), map[string]bool{}, &Rules{Mode: NFTables}
	for name, texts := range table.chains {
		for _, text := range texts {
			r, err := nftablesChains.match(name, text)
			if err == nil {
				err = all.named(name).add(r, family, table.timeouts)
			}
			if err == nil && r.is("nodePorts") {
				out.NodePortAddrs, err = table.nodePortAddrs(r, hostAddrs)
			}
			if err != nil {
				return nil, err
			}
			enters[name] = enters[name] || r.get("enters") != ""
		}
	}
	if !enters["nat-prerouting"] || !enters["nat-output"] || !enters[NFTablesServices.Name] {
		return nil, errors.New("no chain leads to the map service-ips, so kube-proxy's rules are not in use")
	}
	out.Routes, err = table.routes(family, all)
	return out, err
}

func (t nftTable) nodePortAddrs(r rule, hostAddrs []netip.Addr) (addrs []netip.Addr, _ error) {
	if r.get("everywhere") != "" {
		return hostAddrs, nil
	}
	for _, text := range t.elements["nodeport-ips"] {
		addr, err := netip.ParseAddr(text)
		if err != nil {
			return nil, fmt.Errorf("the set nodeport-ips: %w", err)
		}
		addrs = append(addrs, addr)
	}
	return addrs, nil
}

// routes reads the maps. A frontend is refused only if nothing has translated it, and its firewall comes on top of either.
func (t nftTable) routes(family state.Family, all chains) ([]Route, error) {
	var found routes
	for _, name := range []string{"service-ips", "service-nodeports", "no-endpoint-services", "no-endpoint-nodeports", "firewall-ips"} {
		for _, text := range t.elements[name] {
			r, err := mapElements.match(name, text)
			if err != nil {
				return nil, fmt.Errorf("the map %s has an element that is not of a known layout: %s", name, text)
			}
			route := Route{Service: serviceOf(cmp.Or(r.get("comment"), r.get("next"))), Local: r.get("drop") != ""}
			route.Socket, err = r.socket(family)
			switch next, known := r.get("next"), found.find(route.Socket); {
			case err != nil:
			case name != "firewall-ips":
				if strings.HasPrefix(name, "service-") {
					err = all.follow(&route, next)
				}
				found.add(route)
			case known != nil && all.named(next).admitted != nil:
				known.Admitted, err = all.named(next).admitted.IPSet()
			}
			if err != nil {
				return nil, err
			}
		}
	}
	return found.list, nil
}
