package takeover

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeproxy"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nftables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
)

var counterNames = []string{"ct_state_invalid_dropped_pkts", "localhost_nps_accepted_pkts"}

// drain lets the connections end that a kube-proxy in IPVS mode has left, in all families at once.
func (m *Monitor) drain(ctx context.Context) error {
	if m.Drainer == nil {
		return nil
	}
	var drains errgroup.Group
	for _, f := range m.families {
		drains.Go(func() error { return m.Drainer.DrainKubeProxy(ctx, f.Family, kubeproxy.Owns, kubeproxy.MarkChain) })
	}
	return drains.Wait()
}

// removeFamily deletes a stopped kube-proxy's objects of every mode, in one family.
func (m *Monitor) removeFamily(ctx context.Context, f Family) error {
	defer f.RulesRemoved()
	found, errs := false, []error{nftables.RemoveTable(ctx, f.Family, kubeproxy.Table)}
	for _, variant := range variants {
		// The CNI's port mappings can be set to use kube-proxy's mark, which we honour as it did.
		removed, err := xtables.RemoveIfUsed(ctx, f.Family, variant, kubeproxy.Owns, kubeproxy.MarkChain)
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
