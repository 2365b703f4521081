package dataplane

import (
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
)

func TestOnlyNFTablesModeKeepsNodePortsToTheNodesOwnIPsByDefault(t *testing.T) {
	for _, c := range []struct {
		config Config
		want   bool
	}{
		{Config{Mode: IPTables}, false},
		{Config{Mode: IPVS}, false},
		{Config{Mode: NFTables}, true},
		{Config{Mode: NFTables, NodePortCIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}}, false},
	} {
		mode, err := modes.Lookup(string(c.config.Mode))
		a := agent{Config: c.config, mode: mode}
		if got := a.nodeSettings(modes.Backends{}).NodePortsOnPrimary; err != nil || got != c.want {
			t.Errorf("%s mode with ranges %v: got %t, %v", c.config.Mode, c.config.NodePortCIDRs, got, err)
		}
	}
}
