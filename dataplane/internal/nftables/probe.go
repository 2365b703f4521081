package nftables

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
)

// feature is something that our rules need of the kernel, and a rule that needs it.
type feature struct {
	name   string
	render func(*rules)
}

var features = []feature{
	{"random numbers in nftables (module nft_numgen)", func(r *rules) { r.rule().inWith(addressClass.usual.over, 1) }},
	{"DNAT in nftables (module nft_nat)", func(r *rules) { r.rule().draw(affinityEndpoints, 0) }},
	{"masquerading in nftables (module nft_masq)", func(r *rules) { r.rule().masquerade() }},
	{"connection tracking in nftables (module nft_ct)", func(r *rules) { r.rule().translated() }},
	{"route lookups in nftables (modules nft_fib_ipv4 and nft_fib_ipv6)", func(r *rules) { r.rule().local(destAddr, is) }},
	{"rejecting in nftables (modules nft_reject_ipv4 and nft_reject_ipv6)", func(r *rules) { r.rule().reject() }},
	{"timed sets in nftables", func(r *rules) { r.rule().remember(time.Second) }},
}

// probe has the kernel check a rule for each feature, in a transaction that is
// then discarded. That also makes it load the modules.
func probe(conn reader, features []feature) error {
	family := conn.family
	if _, err := conn.table(); errors.Is(err, unix.EPERM) {
		return fmt.Errorf("nftables mode needs the capability CAP_NET_ADMIN: %w", err)
	}
	w := writer{Batch: conn.NewBatch(), table: tableName + "-probe", family: family}
	var needs []string
	need := func(name string) {
		for len(needs) < len(w.subjects) {
			needs = append(needs, name)
		}
	}
	w.putTable()
	for _, s := range []*set{clients, affinityEndpoints, addressClass.usual.over} {
		w.addSet(s)
	}
	w.putChain(chain{name: "features"})
	need(fmt.Sprintf("nftables for %s (module nf_tables)", family))
	w.putChain(chain{name: "hooked", hook: hook{unix.NF_INET_PRE_ROUTING, unclaimedPriority}})
	need("NAT chains in nftables (module nft_chain_nat)")
	try := func(chainName string, f feature) {
		rule, _ := (&rules{family: family}).of(chain{render: f.render}).Cut()
		w.addRule(chainName, rule)
		need(f.name)
	}
	for _, f := range features {
		try("features", f)
	}
	const earlyReject = "rejecting in the prerouting hook (use Linux 5.13 or later)"
	try("hooked", feature{earlyReject, func(r *rules) { r.rule().reject() }})

	err := w.Try()
	rejection, ok := errors.AsType[nfnetlink.Rejection](err)
	if !ok {
		return err
	}
	lack := needs[0]
	if first := rejection[0].Message; first >= 0 {
		lack = needs[first]
	} else if _, err := conn.table(); err == nil || errors.Is(err, unix.ENOENT) {
		// The kernel checks rules against hooks last, and that error names no message.
		lack = earlyReject
	}
	return fmt.Errorf("this kernel lacks %s: %w", lack, rejection[0].Errno)
}
