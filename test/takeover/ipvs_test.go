//go:build integration && fullkernel

package takeover

import (
	"testing"

	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestKubeProxyThatStartsSecondKeepsItsRulesWithIPVS(t *testing.T) {
	startSecond(t, []route{{proxy.IPVS, proxy.IPVS}, {proxy.IPVS, proxy.NFTables}})
}

func TestTakeoverAndRollbackWithIPVS(t *testing.T) {
	travel(t, []route{
		{proxy.IPVS, proxy.IPVS},
		{proxy.IPVS, proxy.NFTables},
		{proxy.IPVS, proxy.IPTablesNFT},
		{proxy.IPTablesNFT, proxy.IPVS},
	})
}
