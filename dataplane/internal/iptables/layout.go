package iptables

import (
	"maps"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// The chains that built-in chains jump to.
const (
	services    = prefix + "SERVICES"
	postrouting = prefix + "POSTROUTING"
	input       = prefix + "INPUT"
	forward     = prefix + "FORWARD"
	output      = prefix + "OUTPUT"
)

// The comments of the rules whose packets are counted in metrics.
const (
	invalidCounter   = "switchyard-invalid"
	localhostCounter = "switchyard-localhost"
)

var hooks = []xtables.Hook{
	xtables.NewHook(xtables.NAT, "PREROUTING", services),
	xtables.NewHook(xtables.NAT, "OUTPUT", services),
	xtables.NewHook(xtables.NAT, "POSTROUTING", postrouting),
	xtables.NewHook(xtables.Filter, "INPUT", input),
	xtables.NewHook(xtables.Filter, "FORWARD", forward),
	xtables.NewHook(xtables.Filter, "OUTPUT", output),
}

// These are the roots of the dispatch trees. The nat table cannot reject or drop, so
// such a packet is left untranslated there. Unless another program's rule then translates
// it, the filter table catches it. The firewall catches a packet however it was translated.
var (
	addressTree  = xtables.Chain{Table: xtables.NAT, Name: prefix + "ADDR"}
	nodePortTree = xtables.Chain{Table: xtables.NAT, Name: prefix + "PORT"}

	noClusterIPTree = xtables.Chain{Table: xtables.Filter, Name: prefix + "NOSVC"}
	noExternalTree  = xtables.Chain{Table: xtables.Filter, Name: prefix + "NOEXT"}
	noNodePortTree  = xtables.Chain{Table: xtables.Filter, Name: prefix + "NOPORT"}
	firewallTree    = xtables.Chain{Table: xtables.Filter, Name: prefix + "FIREWALL"}
	healthTree      = xtables.Chain{Table: xtables.Filter, Name: prefix + "HEALTH"}

	trees = []xtables.Chain{addressTree, nodePortTree, noClusterIPTree, noExternalTree, noNodePortTree, firewallTree, healthTree}
)

// renderer turns Services into rules. Its methods are pure.
type renderer struct {
	prefix        string // starts the names of Services' own chains
	family        state.Family
	mark          xtables.Mark
	masqueradeAll bool
	localhost     bool // NodePorts may answer on loopback
	localnetOpen  bool // route_localnet has been on, so localnetGuard is needed
	dropInvalid   bool
	node          backend.Node
}

func newRenderer(settings backend.Settings, options Options) renderer {
	// Before Linux 6.1 conntrack calls a packet outside the TCP window invalid,
	// and such a reply would leave untranslated and reset the connection.
	liberal, _ := host.TCPBeLiberal.Get()
	ipv4 := settings.Family == state.IPv4
	return renderer{
		prefix: prefix, family: settings.Family,
		mark: xtables.Mark(settings.MasqueradeMark), masqueradeAll: settings.MasqueradeAll,
		localhost: ipv4 && options.LocalhostNodePorts, localnetOpen: ipv4 && localnetOpen(),
		dropInvalid: liberal == 0 && !options.TCPBeLiberal,
	}
}

func (r *renderer) onLoopback() bool { return r.localhost && r.node.NodePortsOnLoopback }

// fixedChains returns the chains that do not depend on Services.
func (r *renderer) fixedChains() map[xtables.Chain]xtables.Rules {
	var guard, invalid, count xtables.Rules
	if r.onLoopback() {
		count = xtables.Rule("-m conntrack --ctstate NEW -m conntrack --ctstate DNAT --ctorigdst 127.0.0.0/8", xtables.Comment(localhostCounter))
	}
	if r.onLoopback() || r.localnetOpen {
		guard = localnetGuard
	}
	if r.dropInvalid {
		invalid = xtables.Rule("-m conntrack --ctstate INVALID", xtables.Comment(invalidCounter), "-j DROP")
	}
	reject := func(trees ...xtables.Chain) (rules xtables.Rules) {
		for _, tree := range trees {
			rules += xtables.Rule("-m conntrack --ctstate NEW -m conntrack ! --ctstate DNAT -j", tree.Name)
		}
		return rules
	}
	firewall := xtables.Rule("-m conntrack --ctstate NEW -j", firewallTree.Name)
	drain := xtables.NewDrain(r.family, prefix, r.node.Drain)
	chains := map[xtables.Chain]xtables.Rules{
		{Table: xtables.NAT, Name: services}:    xtables.Rule("-j", addressTree.Name) + r.nodePortJumps() + drain.Jump,
		{Table: xtables.NAT, Name: postrouting}: r.mark.Masquerade(),
		{Table: xtables.Filter, Name: input}:    drain.Input + guard + reject(noExternalTree, noNodePortTree) + firewall + xtables.Rule("-j", healthTree.Name),
		{Table: xtables.Filter, Name: forward}:  invalid + reject(noClusterIPTree, noExternalTree) + firewall + r.mark.AcceptForwarded(),
		{Table: xtables.Filter, Name: output}:   count + reject(noClusterIPTree) + firewall,
	}
	maps.Copy(chains, drain.Chains)
	return chains
}

func (r *renderer) nodePortJumps() (rules xtables.Rules) {
	jump := "-j " + nodePortTree.Name
	if r.node.NodePortsEverywhere {
		except := "! -d 127.0.0.0/8"
		if r.onLoopback() {
			except = ""
		} else if r.family == state.IPv6 {
			except = "! -d ::1/128"
		}
		return xtables.Rule(except, "-m addrtype --dst-type LOCAL", jump)
	}
	for _, addr := range r.node.NodePortAddrs {
		rules += xtables.Rule("-d", xtables.Host(addr), jump)
	}
	if r.onLoopback() {
		rules += xtables.Rule("-d 127.0.0.1/32", jump)
	}
	return rules
}
