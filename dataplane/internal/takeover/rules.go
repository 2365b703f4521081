package takeover

import (
	"errors"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeproxy"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

var (
	variants = []xtables.Variant{xtables.NFT, xtables.Legacy}

	// signatureChains has one chain for each iptables table. Nobody but kube-proxy makes
	// them, and the removal spares none of them.
	signatureChains = []xtables.Chain{{Table: xtables.Mangle, Name: "KUBE-PROXY-CANARY"}, kubeproxy.NATServices, {Table: xtables.Filter, Name: "KUBE-FORWARD"}}
)

// hasRules reports whether a kube-proxy in any mode has rules in one family.
//
// A legacy table can only be read whole, and nat and filter grow with the
// Services, so those are read only if thorough is set. A running kube-proxy shows
// without them: it keeps its canary in mangle, or in IPVS mode its ipsets.
func hasRules(family state.Family, thorough bool) (bool, error) {
	var errs []error
	has := func(found bool, err error) bool {
		errs = append(errs, err)
		return found
	}
	if has(xtables.HasChain(family, xtables.NFT, kubeproxy.NFTablesServices)) || has(ipvs.HasKubeProxySets(family)) {
		return true, nil
	}
	for _, chain := range signatureChains {
		for _, variant := range variants {
			cheap := variant == xtables.NFT || chain.Table == xtables.Mangle
			if (cheap || thorough) && has(xtables.HasChain(family, variant, chain)) {
				return true, nil
			}
		}
	}
	return false, errors.Join(errs...)
}
