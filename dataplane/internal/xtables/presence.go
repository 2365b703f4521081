package xtables

import (
	"fmt"
	"maps"
	"slices"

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
	found := false
	err := withNFT(family, func(c nftConn) error {
		chains, err := c.chains()
		found = slices.ContainsFunc(slices.Collect(maps.Keys(chains)), owns)
		return err
	})
	return found || (err != nil && !nfnetlink.Unsupported(err))
}

// HasChain reports whether a chain exists, and runs no program. With the legacy
// variant it copies the chain's whole table. With nft it takes constant time, and
// also finds the chains of tables that iptables did not make.
func HasChain(family state.Family, variant Variant, chain Chain) (found bool, _ error) {
	if variant == Legacy {
		return hasLegacyChain(family, chain)
	}
	err := withNFT(family, func(c nftConn) (err error) {
		found, err = c.has(chain)
		return err
	})
	if err != nil && !nfnetlink.Unsupported(err) {
		return false, fmt.Errorf("looking for the chain %s: %w", chain, err)
	}
	return found, nil
}
