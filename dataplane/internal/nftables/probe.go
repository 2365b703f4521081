package nftables

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// feature is something that our rules need of the kernel, and a rule that needs it.
type feature struct {
	name   string
	render func(*rules)
}

var features = []feature{
	{"random numbers in nftables (module nft_numgen)", func(r *rules) { r.rule().chance(2, 3) }},
	{"DNAT in nftables (module nft_nat)", func(r *rules) { r.rule().draw(endpoints, 1) }},
	{"masquerading in nftables (module nft_masq)", func(r *rules) { r.rule().masquerade() }},
	{"connection tracking in nftables (module nft_ct)", func(r *rules) { r.rule().translated() }},
	{"route lookups in nftables (modules nft_fib_ipv4 and nft_fib_ipv6)", func(r *rules) { r.rule().local(destAddr, is) }},
	{"rejecting in nftables (modules nft_reject_ipv4 and nft_reject_ipv6)", func(r *rules) { r.rule().reject() }},
	{"timed sets in nftables", func(r *rules) { r.rule().setAffinity(1, time.Second) }},
}

// probe has the kernel check a rule for each feature, in a transaction that is
// then discarded. That also makes it load the modules.
func probe(conn *nfnetlink.Conn, family state.Family, features []feature) error {
	if _, err := readTable(conn); errors.Is(err, unix.EPERM) {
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
	w.addSet(endpoints)
	w.addSet(affinity)
	w.putChain(chain{name: "features"})
	need(fmt.Sprintf("nftables for %s (module nf_tables)", family))
	w.putChain(chain{name: "hooked", hook: hook{unix.NF_INET_PRE_ROUTING, unclaimedPriority}})
	need("NAT chains in nftables (module nft_chain_nat)")
	for _, f := range features {
		r := rules{family: family}
		f.render(&r)
		w.addRules("features", &r)
		need(f.name)
	}
	const earlyReject = "rejecting in the prerouting hook (use Linux 5.13 or later)"
	r := rules{family: family}
	r.rule().reject()
	w.addRules("hooked", &r)
	need(earlyReject)

	err := w.Try()
	rejection, ok := errors.AsType[nfnetlink.Rejection](err)
	if !ok {
		return err
	}
	lack := needs[0]
	if first := rejection[0].Message; first >= 0 {
		lack = needs[first]
	} else if _, err := readTable(conn); err == nil || errors.Is(err, unix.ENOENT) {
		// The kernel checks rules against hooks last, and that error names no message.
		lack = earlyReject
	}
	return fmt.Errorf("this kernel lacks %s: %w", lack, rejection[0].Errno)
}
