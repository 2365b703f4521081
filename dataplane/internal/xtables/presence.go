package xtables

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// mayHave reports false only if the kernel certainly has no chain that owns
// accepts. It runs no program, which spares most hosts the listing of tables
// that have nothing to find.
func mayHave(family state.Family, variant Variant, owns func(Chain) bool) bool {
	if variant == Legacy {
		tables, err := legacyTables(family)
		return len(tables) > 0 || err != nil
	}
	count, err := countNFTChains(family, owns)
	return count > 0 || (err != nil && !nfnetlink.Unsupported(err))
}

// HasChain reports whether a chain exists, and runs no program. With the legacy
// variant it copies the chain's whole table. With nft it takes constant time, and
// also finds the chains of tables that iptables did not make.
func HasChain(family state.Family, variant Variant, chain Chain) (bool, error) {
	if variant == Legacy {
		return hasLegacyChain(family, chain)
	}
	conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, nfnetlink.Family(family))
	if err == nil {
		defer conn.Close()
		var request nfnetlink.Builder
		request.String(unix.NFTA_CHAIN_TABLE, string(chain.Table))
		request.String(unix.NFTA_CHAIN_NAME, chain.Name)
		err = conn.Get(unix.NFT_MSG_GETCHAIN, request.Attrs(), nil)
	}
	if errors.Is(err, unix.ENOENT) || nfnetlink.Unsupported(err) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("looking for the chain %s: %w", chain, err)
	}
	return true, nil
}

func countNFTChains(family state.Family, owns func(Chain) bool) (count int, _ error) {
	conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, nfnetlink.Family(family))
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	err = conn.Dump(unix.NFT_MSG_GETCHAIN, nil, func(a nfnetlink.Attrs) {
		if owns(Chain{Table(a.Get(unix.NFTA_CHAIN_TABLE).Text()), a.Get(unix.NFTA_CHAIN_NAME).Text()}) {
			count++
		}
	})
	return count, err
}
