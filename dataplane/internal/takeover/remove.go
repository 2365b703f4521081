package takeover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nftables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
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

// removeFamily deletes a stopped kube-proxy's objects of every mode, in one family.
func (m *Monitor) removeFamily(ctx context.Context, f Family) error {
	defer f.RulesRemoved()
	found, errs := false, []error{nftables.RemoveTable(ctx, f.Family, nftablesTable)}
	for _, variant := range variants {
		// The CNI's port mappings can be set to use kube-proxy's mark, which we honour as it did.
		removed, err := xtables.RemoveIfUsed(ctx, f.Family, variant, kubeProxyOwns, xtables.Chain{Table: xtables.NAT, Name: markMasquerade})
		found, errs = found || removed > 0, append(errs, err)
	}
	if found {
		removeCounters()
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("removing kube-proxy's %s rules: %w", f.Family, err)
	} else if found {
		m.Log.Info("Removed the chains that kube-proxy left", zap.Stringer("family", f.Family))
	}
	// The kernel keeps an ipset while a rule uses it, so the IPVS objects go last.
	return f.BetweenSyncs(ctx, func() error { return ipvs.RemoveKubeProxy(ctx, f.Family, m.ExcludeCIDRs) })
}

// removeCounters deletes kube-proxy's nfacct counters. The kernel keeps one that
// the other family's rules still use, and that family's turn then removes it.
func removeCounters() {
	const deleteCounter, attrName = 3, 1 // NFNL_MSG_ACCT_DEL and NFACCT_NAME
	conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_ACCT, unix.NFPROTO_UNSPEC)
	if err != nil {
		return
	}
	defer conn.Close()
	for _, name := range counterNames {
		var request nfnetlink.Builder
		request.String(attrName, name)
		_ = conn.Get(deleteCounter, request.Attrs(), nil)
	}
}
