package xtables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Table is an iptables table.
type Table string

const (
	NAT    Table = "nat"
	Filter Table = "filter"
	Mangle Table = "mangle"
)

// Tables are those in which both modes have rules. IPVS mode has some in mangle too.
var Tables = [...]Table{NAT, Filter}

var allTables = [...]Table{Mangle, NAT, Filter}

type Chain struct {
	Table Table
	Name  string
}

func (c Chain) String() string { return fmt.Sprintf("%s chain %s", c.Table, c.Name) }

// Rules is the content of a chain: one rule on each line, without "-A CHAIN".
//
// Reading back compares text, so each rule must be spelled as iptables-save
// prints it: -s, -d, -i and -p first and in that order, addresses with a
// length, and default options written out.
type Rules string

func (r Rules) Len() int { return strings.Count(string(r), "\n") }

// Rule joins the parts of one rule, leaving out those that are empty.
func Rule(parts ...string) Rules {
	return Rules(strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), " ") + "\n")
}

// Host spells one address as -s and -d take it.
func Host(addr netip.Addr) string { return netip.PrefixFrom(addr, addr.BitLen()).String() }

// Comment returns a match that labels a rule. Anything that could end the
// quotation or the line becomes an underscore.
func Comment(text string) string {
	const maxLength = 255
	text = strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' || strings.ContainsRune(`"'\`, r) {
			return '_'
		}
		return r
	}, text)
	text = text[:min(len(text), maxLength)]
	if strings.Trim(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-") == "" && text != "" {
		return "-m comment --comment " + text
	}
	return `-m comment --comment "` + text + `"`
}

// FromPod returns the match for packets from pods, as the part that goes
// before -d and the part that goes after it. Negated, it matches all others.
func FromPod(pods backend.PodDetector, negated bool) (beforeDestination, afterDestination string) {
	not := ""
	if negated {
		not = "! "
	}
	switch {
	case pods.CIDR.IsValid() && pods.CIDR.Bits() == 0 && !negated:
		return "", ""
	case pods.CIDR.IsValid():
		return not + "-s " + pods.CIDR.String(), ""
	case pods.InterfacePrefix != "":
		return "", not + "-i " + pods.InterfacePrefix + "+"
	}
	return "", not + "-i " + pods.Interface
}

// Reject returns the target that answers with "port unreachable".
func Reject(family state.Family) string {
	return "REJECT --reject-with " + [...]string{state.IPv4: "icmp", state.IPv6: "icmp6"}[family] + "-port-unreachable"
}

// blackholes are reserved addresses that no host has (RFC 7600 and RFC 6666).
var blackholes = [...]netip.Addr{state.IPv4: netip.MustParseAddr("192.0.0.8"), state.IPv6: netip.MustParseAddr("100::")}

// Blackhole returns where the nat table, which cannot drop, sends a packet that the source
// ranges forbid. No later rule can then translate it, and no ACCEPT can deliver it.
func Blackhole(family state.Family) netip.Addr { return blackholes[family] }

// Mark is the bit of the packet mark that asks for SNAT.
type Mark uint32

// Set returns the target that sets the bit and carries on.
func (m Mark) Set() string { return fmt.Sprintf("-j MARK --set-xmark %#x/%#x", uint32(m), uint32(m)) }

// Masquerade returns the rules, for nat's POSTROUTING, that act on the bit.
// They clear it so that a packet that is encapsulated is not rewritten twice.
func (m Mark) Masquerade() Rules {
	return Rule(fmt.Sprintf("-m mark ! --mark %#x/%#x -j RETURN", uint32(m), uint32(m))) +
		Rule(fmt.Sprintf("-j MARK --set-xmark %#x/0x0", uint32(m))) +
		Rule("-j MASQUERADE --random-fully")
}

// AcceptForwarded returns the rules that let Services survive a FORWARD policy of DROP.
func (m Mark) AcceptForwarded() Rules {
	return Rule(fmt.Sprintf("-m mark --mark %#x/%#x -j ACCEPT", uint32(m), uint32(m))) +
		Rule("-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT")
}
