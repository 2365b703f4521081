package dataplane

import (
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
)

func TestOnlyNFTablesModeKeepsNodePortsToTheNodesOwnIPsByDefault(t *testing.T) {
	for name, want := range map[Mode]bool{IPTables: false, IPVS: false, NFTables: true} {
		mode, err := modes.Lookup(string(name))
		a := agent{Config: Config{Mode: name}, mode: mode}
		if got := a.nodeSettings(nil); err != nil || got.PrimaryByDefault != want || got.NodePortsOnPrimary {
			t.Errorf("%s mode: got %+v, %v", name, got, err)
		}
	}
}
