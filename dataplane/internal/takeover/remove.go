package takeover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nftables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// markMasquerade is the one chain of kube-proxy's that others are known to jump to.
const markMasquerade = "KUBE-MARK-MASQ"

// The chains of kube-proxy's iptables and IPVS modes. KUBE-FIREWALL is not among
// them, since the kubelet has it too.
var (
	chainNames = []string{
		"KUBE-SERVICES", "KUBE-POSTROUTING", "KUBE-NODEPORTS", markMasquerade, "KUBE-EXTERNAL-SERVICES", "KUBE-FORWARD",
		"KUBE-PROXY-FIREWALL", "KUBE-PROXY-CANARY", "KUBE-NODE-PORT", "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL",
		"KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER",
	}
	chainPrefixes = []string{"KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-", "KUBE-XLB-"}
	counterNames  = []string{"ct_state_invalid_dropped_pkts", "localhost_nps_accepted_pkts"}
)

func kubeProxyOwns(chain xtables.Chain) bool {
	return slices.Contains(chainNames, chain.Name) ||
		slices.ContainsFunc(chainPrefixes, func(prefix string) bool { return strings.HasPrefix(chain.Name, prefix) })
}

// RemoveRules deletes a stopped kube-proxy's iptables chains and nftables table
// in one family, and reports whether it had any chains. Its IPVS objects can go
// only after this, and are package ipvs's to remove.
func RemoveRules(ctx context.Context, family state.Family) (found bool, _ error) {
	errs := []error{nftables.RemoveTable(ctx, family, nftablesTable)}
	for _, variant := range variants {
		had, err := removeChains(ctx, family, variant)
		found, errs = found || had, append(errs, err)
	}
	if found {
		removeCounters()
	}
	if err := errors.Join(errs...); err != nil {
		return found, fmt.Errorf("removing kube-proxy's %s rules: %w", family, err)
	}
	return found, nil
}

func removeChains(ctx context.Context, family state.Family, variant xtables.Variant) (found bool, _ error) {
	if !xtables.MayHave(family, variant, kubeProxyOwns) {
		return false, nil
	}
	program, err := xtables.Open(ctx, family, variant)
	if errors.Is(err, xtables.ErrMissing) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	// The CNI's port mappings can be set to use its mark, which we honour as it did.
	removed, err := program.Remove(ctx, kubeProxyOwns, xtables.Chain{Table: xtables.NAT, Name: markMasquerade})
	return len(removed) > 0, err
}

// removeCounters deletes kube-proxy's nfacct counters. The kernel keeps one that
// the other family's rules still use, and that family's turn then removes it.
func removeCounters() {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return
	}
	defer conn.Close()
	const (
		deleteCounter = 3 // NFNL_MSG_ACCT_DEL
		attrName      = 1 // NFACCT_NAME
	)
	for _, name := range counterNames {
		attributes, _ := netlink.MarshalAttributes([]netlink.Attribute{{Type: attrName, Data: append([]byte(name), 0)}})
		_, _ = conn.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_ACCT<<8 | deleteCounter, Flags: netlink.Request | netlink.Acknowledge},
			Data:   append(make([]byte, 4), attributes...),
		})
	}
}
