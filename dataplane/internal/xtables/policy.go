package xtables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// DropsForwarded reports whether the policy of the filter table's FORWARD chain is DROP.
func DropsForwarded(ctx context.Context, family state.Family, variant Variant) (drops bool, err error) {
	if variant == Legacy {
		return legacyDropsForwarded(ctx, family)
	}
	const verdictDrop = 0
	err = withNFT(family, func(c nftConn) error {
		return c.Get(unix.NFT_MSG_GETCHAIN, naming(Chain{Filter, "FORWARD"}, unix.NFTA_CHAIN_NAME), func(a nfnetlink.Attrs) {
			policy := a.Get(unix.NFTA_CHAIN_POLICY)
			drops = policy != nil && policy.Uint32() == verdictDrop
		})
	})
	if err != nil && !errors.Is(err, unix.ENOENT) && !nfnetlink.Unsupported(err) {
		return false, fmt.Errorf("reading the FORWARD policy: %w", err)
	}
	return drops, nil
}

func legacyDropsForwarded(ctx context.Context, family state.Family) (bool, error) {
	if tables, err := legacyTables(family); !slices.Contains(tables, string(Filter)) {
		return false, err
	}
	program, err := Open(ctx, family, Legacy)
	if err != nil {
		return false, err
	}
	saved, err := run(ctx, nil, program.name+"-save", "-t", string(Filter))
	return bytes.Contains(saved, []byte("\n:FORWARD DROP ")), err
}
