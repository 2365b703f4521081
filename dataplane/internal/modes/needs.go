package modes

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/internal/proxyconfig"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// needs is what a mode asks of the kernel, in a form that can be checked without trying it.
type needs struct {
	kernel  *version.Version // nil if any will do
	modules []host.Module
}

var (
	conntrackMatch = host.Module{Name: "xt_conntrack", Symbol: "conntrack_mt_check"}
	natTarget      = host.Module{Name: "xt_nat", Symbol: "xt_nat_checkentry"}

	iptablesNeeds = needs{modules: []host.Module{
		conntrackMatch, natTarget, {Name: "xt_statistic", Symbol: "statistic_mt"}, {Name: "xt_recent", Symbol: "recent_mt"},
	}}
	ipvsNeeds = needs{modules: []host.Module{
		conntrackMatch, natTarget, host.IPSet, {Name: "xt_set", Symbol: "set_match_v1"},
		{Name: "ip_vs", Symbol: "register_ip_vs_scheduler"}, {Name: "dummy", Symbol: "dummy_xmit"},
	}}
	nftablesNeeds = needs{kernel: proxyconfig.NFTablesKernel, modules: []host.Module{
		host.NFTables, {Name: "nft_chain_nat", Symbol: "nft_nat_do_chain"}, {Name: "nft_nat", Symbol: "nft_nat_eval"},
		{Name: "nft_masq", Symbol: "nft_masq_init"}, {Name: "nft_ct", Symbol: "nft_ct_get_eval"}, {Name: "nft_numgen", Symbol: "nft_ng_random_eval"},
		{Name: "nft_fib_ipv4", Symbol: "nft_fib4_eval"}, {Name: "nft_reject_ipv4", Symbol: "nft_reject_ipv4_eval"},
	}}
)

// All returns every mode.
func All() []Mode { return slices.Clone(table) }

// Lacks says what the kernel lacks for the mode, or returns "". Unlike Open, it changes nothing and loads no module.
func (m Mode) Lacks(ctx context.Context) string {
	if running, err := version.ParseGeneric(host.KernelRelease()); err == nil && m.needs.kernel != nil && running.LessThan(m.needs.kernel) {
		return fmt.Sprintf("Linux %s or newer", m.needs.kernel)
	}
	var names []string
	for _, module := range host.Unavailable(ctx, m.needs.modules...) {
		names = append(names, "the module "+module.Name)
	}
	return strings.Join(names, ", ")
}

// Foresee is Choose for an agent that must change nothing.
func Foresee(ctx context.Context) Mode {
	mode, _ := Lookup("nftables") // both are in the table
	if mode.Lacks(ctx) != "" {
		mode, _ = Lookup("iptables")
	}
	return mode
}

// HostFamilies returns the IP families that the kernel has.
func HostFamilies() []state.Family {
	return slices.DeleteFunc(slices.Clone(state.Families[:]), func(family state.Family) bool { return checkKernel(family) != nil })
}
