package takeover

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeproxy"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// calicoTable is the table of Calico's nftables data plane.
const calicoTable = "calico"

// warnOfCalico warns once that Calico may depend on a table that the takeover deletes.
// The node does not show whether Calico is set to Auto.
func (m *Monitor) warnOfCalico() {
	var families []state.Family
	for _, f := range m.families {
		families = append(families, f.Family)
	}
	if m.warnedOfCalico || !CalicoMayFollowKubeProxy(families) {
		return
	}
	m.warnedOfCalico = true
	m.Log.Warn("Calico uses nftables on this node, and kube-proxy's nftables table is deleted once kube-proxy has stopped. " +
		"With NFTablesMode=Auto, Calico then restarts in iptables mode. Before you stop kube-proxy, set nftablesMode: Enabled in the FelixConfiguration " +
		"named default or, if the Tigera operator manages that one, in one named node.<this node's name>")
}

// CalicoMayFollowKubeProxy reports whether both Calico and kube-proxy use nftables on this node.
func CalicoMayFollowKubeProxy(families []state.Family) bool {
	return hasTable(families, calicoTable) && hasTable(families, kubeproxy.Table)
}

// hasTable reports whether an nftables table is known to exist in any family.
func hasTable(families []state.Family, name string) bool {
	return slices.ContainsFunc(families, func(family state.Family) bool {
		conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, nfnetlink.Family(family))
		if err != nil {
			return false
		}
		defer conn.Close()
		var request nfnetlink.Builder
		request.String(unix.NFTA_TABLE_NAME, name)
		return conn.Get(unix.NFT_MSG_GETTABLE, request.Attrs(), nil) == nil
	})
}
