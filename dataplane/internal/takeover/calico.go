package takeover

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
)

// calicoTable is the table of Calico's nftables data plane.
const calicoTable = "calico"

// warnOfCalico warns once that Calico may depend on a table that the takeover deletes.
// The node does not show whether Calico is set to Auto.
func (m *Monitor) warnOfCalico() {
	if m.warnedOfCalico || !m.hasTable(calicoTable) || !m.hasTable(nftablesTable) {
		return
	}
	m.warnedOfCalico = true
	m.Log.Warn("Calico uses nftables on this node, and kube-proxy's nftables table is deleted once kube-proxy has stopped. " +
		"With NFTablesMode=Auto, Calico then restarts in iptables mode. Before you stop kube-proxy, set nftablesMode: Enabled in the FelixConfiguration " +
		"named default or, if the Tigera operator manages that one, in one named node.<this node's name>")
}

// hasTable reports whether an nftables table is known to exist in any family.
func (m *Monitor) hasTable(name string) bool {
	return slices.ContainsFunc(m.families, func(f Family) bool {
		conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, nfnetlink.Family(f.Family))
		if err != nil {
			return false
		}
		defer conn.Close()
		var request nfnetlink.Builder
		request.String(unix.NFTA_TABLE_NAME, name)
		return conn.Get(unix.NFT_MSG_GETTABLE, request.Attrs(), nil) == nil
	})
}
