//go:build integration

package node

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/google/go-cmp/cmp"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// kernel is what the host's own tools show of each facility, as sorted lines
// from which all that has no bearing on packets is left out.
type kernel map[proxy.Mode][]string

// readKernel tries again when a tool fails, as they do if an object goes while it is being listed.
func (s *stage) readKernel() (k kernel) {
	s.t.Helper()
	harness.Eventually(s.t, func() (failures error) {
		k = listKernel(func(program string, args ...string) string {
			output, err := s.node.Run(program, args...)
			if failures = errors.Join(failures, err); err != nil {
				return ""
			}
			return output
		})
		return failures
	})
	return k
}

func listKernel(run func(program string, args ...string) string) kernel {
	k := kernel{
		proxy.IPTablesNFT:    iptablesLines(run("sh", "-ec", `for t in nat filter; do iptables-nft-save -t $t; ip6tables-nft-save -t $t; done`)),
		proxy.IPTablesLegacy: iptablesLines(run("sh", "-ec", `iptables-legacy-save; ip6tables-legacy-save`)),
	}
	for table := range strings.Lines(run("nft", "list", "tables")) {
		if name := strings.Fields(table)[2]; !slices.Contains([]string{"nat", "filter", "mangle"}, name) { // those are iptables-nft's
			k[proxy.NFTables] = append(k[proxy.NFTables], nftLines(run("nft", "--stateless", "list "+table))...)
		}
	}
	if slices.Contains(modes, proxy.IPVS) {
		k[proxy.IPVS] = ipvsLines(run("cat", "/proc/net/ip_vs"))
		k[proxy.IPVS] = append(k[proxy.IPVS], ipsetLine.FindAllString(run("ipset", "save"), -1)...)
		k[proxy.IPVS] = append(k[proxy.IPVS], addressLine.FindAllString(run("ip", "-oneline", "address"), -1)...)
	}
	for _, lines := range k {
		slices.Sort(lines)
	}
	return k
}

// awaitKernel waits until the kernel is as it once was.
func (s *stage) awaitKernel(when string, want kernel) {
	s.t.Helper()
	harness.Eventually(s.t, func() error {
		if diff := cmp.Diff(want, s.readKernel()); diff != "" {
			return fmt.Errorf("%s, the kernel differs (-want +got):\n%s", when, diff)
		}
		return nil
	})
}

var (
	ipsetLine   = regexp.MustCompile(`(?m)^(create \S+|add .*)`)
	addressLine = regexp.MustCompile(`kube-ipvs0 +inet6? \S+`)
	// Which slot an endpoint has, and which ID stands for it under affinity, depend on history.
	nftSlot       = regexp.MustCompile(` \. \d+ : (\S+ \. \d+)$`)
	nftAffinityID = regexp.MustCompile(`(?:tcp|udp|sctp) \. ([0-9a-f]+:[0-9a-f]+) : (\S+ \. \d+)`)
)

// iptablesLines numbers each rule within its chain, since their order matters.
func iptablesLines(listing string) (lines []string) {
	var table string
	var rules map[string]int
	for line := range strings.Lines(listing) {
		switch words := strings.Fields(line); {
		case line[0] == '*':
			table, rules = words[0], map[string]int{}
		case line[0] == ':' && words[1] == "-":
			lines = append(lines, table+" "+words[0])
		case words[0] == "-A":
			rules[words[1]]++
			lines = append(lines, fmt.Sprint(table, " ", words[1], " ", rules[words[1]], words[2:]))
		}
	}
	return lines
}

// nftLines gives a line for each chain, set, rule and element of a table.
func nftLines(listing string) (lines []string) {
	var endpointsByID []string
	for _, match := range nftAffinityID.FindAllStringSubmatch(listing, -1) {
		endpointsByID = append(endpointsByID, " "+match[1]+" ", " "+match[2]+" ", " "+match[1]+",", " "+match[2]+",")
	}
	table, body, _ := strings.Cut(strings.NewReplacer(endpointsByID...).Replace(listing), "{\n")
	lines = append(lines, table)
	for block := range strings.SplitSeq(body, "\n\t}\n") {
		name, content, _ := strings.Cut(strings.TrimSpace(block), " {\n")
		rules, elements, _ := strings.Cut(content, "elements = {")
		for i, rule := range strings.Split(strings.TrimSpace(rules), "\n") {
			lines = append(lines, fmt.Sprint(table, name, " ", i, " ", strings.TrimSpace(rule)))
		}
		if elements == "" || strings.Contains(rules, "dynamic") { // what packets have added
			continue
		}
		for element := range strings.SplitSeq(strings.TrimSuffix(elements, "}"), ",") {
			lines = append(lines, table+name+" "+nftSlot.ReplaceAllString(strings.TrimSpace(element), " : $1"))
		}
	}
	return lines
}

// ipvsLines leaves out connection counts, and destinations that only drain.
func ipvsLines(listing string) (lines []string) {
	const headings = 3
	var server string
	for _, line := range slices.Collect(strings.Lines(listing))[headings:] {
		if words := strings.Fields(line); words[0] != "->" {
			server = strings.Join(words, " ")
			lines = append(lines, server)
		} else if words[3] != "0" {
			lines = append(lines, fmt.Sprint(server, words[:4]))
		}
	}
	return lines
}
