package xtables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// DropsForwarded reports whether the policy of the filter table's FORWARD chain is DROP.
func DropsForwarded(ctx context.Context, family state.Family, variant Variant) (drops bool, err error) {
	if variant == Legacy {
		return legacyDropsForwarded(ctx, family)
	}
	const verdictDrop = 0
	err = withNFT(family, func(c nftConn) error {
		return c.Get(unix.NFT_MSG_GETCHAIN, naming(Chain{Filter, "FORWARD"}, unix.NFTA_CHAIN_NAME), func(a nfnetlink.Attrs) {
			policy := a.Get(unix.NFTA_CHAIN_POLICY)
			drops = policy != nil && policy.Uint32() == verdictDrop
		})
	})
	if err != nil && !errors.Is(err, unix.ENOENT) && !nfnetlink.Unsupported(err) {
		return false, fmt.Errorf("reading the FORWARD policy: %w", err)
	}
	return drops, nil
}

func legacyDropsForwarded(ctx context.Context, family state.Family) (bool, error) {
	if tables, err := legacyTables(family); !slices.Contains(tables, string(Filter)) {
		return false, err
	}
	program, err := Open(ctx, family, Legacy)
	if err != nil {
		return false, err
	}
	saved, err := run(ctx, nil, program.name+"-save", "-t", string(Filter))
	return bytes.Contains(saved, []byte("\n:FORWARD DROP ")), err
}

// These read rules as iptables -S prints them.
var (
	dropsAll = regexp.MustCompile(`^(-m comment --comment ("(\\.|[^"\\])*"|\S+) )?-j (DROP|REJECT)\b`)
	// The proxies' own chains accept no new connection of a pod's that keeps its source.
	mayAccept   = regexp.MustCompile(`(^| )-[jg] `)
	neverAccept = regexp.MustCompile(`(^| )-j (SWY|KUBE-(FORWARD|SERVICES|EXTERNAL-SERVICES|PROXY-FIREWALL)|DROP|REJECT|LOG)`)
)

// BlanketDrop returns the rule or the policy of the filter table's FORWARD chain that drops every packet,
// with no rule ahead of it that might accept a pod's. It returns "" if there is none.
func BlanketDrop(ctx context.Context, family state.Family, variant Variant) (policy string, _ error) {
	forward := Chain{Filter, "FORWARD"}
	if exists, err := HasChain(family, variant, forward); !exists {
		return "", err
	}
	program, err := Open(ctx, family, variant)
	if err != nil {
		return "", err
	}
	printed, err := program.print(ctx, []Chain{forward})
	for line := range strings.Lines(string(printed)) {
		switch rule, isRule := strings.CutPrefix(strings.TrimSpace(line), "-A FORWARD "); {
		case rule == "-P FORWARD DROP":
			policy = rule
		case isRule && dropsAll.MatchString(rule):
			return rule, nil
		case isRule && mayAccept.MatchString(rule) && !neverAccept.MatchString(rule):
			return "", nil
		}
	}
	return policy, err
}
