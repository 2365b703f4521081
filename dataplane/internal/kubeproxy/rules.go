// Package kubeproxy reads kube-proxy's rules back from the kernel, in any of its
// modes, and compares them with a view. It writes nothing, and makes the kernel load no module.
//
// iptables.go, nftables.go and ipvs.go each turn one layout into Rules. The first two
// accept only the rules that they list, so another layout is an error and never a
// match. expect.go turns a view into the same form, and compare.go names what differs.
package kubeproxy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"go4.org/netipx"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Mode is a value of --proxy-mode.
type Mode string

const (
	IPTables Mode = "iptables"
	IPVS     Mode = "ipvs"
	NFTables Mode = "nftables"
)

// Table is the table of nftables mode.
const Table = "kube-proxy"

// MarkChain is the one chain of kube-proxy's that others are known to jump to.
var MarkChain = xtables.Chain{Table: xtables.NAT, Name: "KUBE-MARK-MASQ"}

// The chains at which packets enter kube-proxy's rules.
var (
	NFTablesServices = xtables.Chain{Table: Table, Name: "services"}
	NATServices      = xtables.Chain{Table: xtables.NAT, Name: "KUBE-SERVICES"}
)

// The chains of iptables and IPVS modes. KUBE-FIREWALL is not among them, since the kubelet has it too.
var (
	chainNames = []string{
		"KUBE-SERVICES", "KUBE-POSTROUTING", "KUBE-NODEPORTS", MarkChain.Name, "KUBE-EXTERNAL-SERVICES", "KUBE-FORWARD",
		"KUBE-PROXY-FIREWALL", "KUBE-PROXY-CANARY", "KUBE-NODE-PORT", "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL",
		"KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER",
	}
	chainPrefixes = []string{"KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-", "KUBE-XLB-"}
)

// Owns reports whether an iptables chain is kube-proxy's.
func Owns(chain xtables.Chain) bool {
	return slices.Contains(chainNames, chain.Name) ||
		slices.ContainsFunc(chainPrefixes, func(prefix string) bool { return strings.HasPrefix(chain.Name, prefix) })
}

// Rules are what kube-proxy does in one IP family.
type Rules struct {
	Mode Mode
	// Routes has one for each frontend. IPVS has a NodePort once for each of its addresses.
	Routes []Route
	// NodePortAddrs are the addresses on which NodePorts answer.
	NodePortAddrs []netip.Addr
}

// Route is what happens to a new connection to one frontend.
type Route struct {
	state.Socket
	// Service is empty where the rules name none.
	Service state.Name
	// Endpoints take the connections from elsewhere, and FromNode those of the node itself.
	Endpoints, FromNode state.Endpoints
	// Local says that the traffic policy is Local. IPVS does not record that for a ClusterIP.
	Local    bool
	Affinity time.Duration
	// Admitted is nil if every source is.
	Admitted *netipx.IPSet
	// Masquerade counts only at a ClusterIP. Elsewhere it follows from the policy.
	Masquerade Masquerade
	// Repeated says that a later rule for the same frontend of the same Service is never reached.
	Repeated bool
}

// Masquerade says whose source is rewritten.
type Masquerade struct {
	On     bool
	Except backend.PodDetector
}

func (m Masquerade) String() string {
	switch pods := m.Except; {
	case !m.On:
		return "for nobody"
	case pods.CIDR.IsValid():
		return "except from " + pods.CIDR.String()
	case pods.Interface != "":
		return "except from the interface " + pods.Interface
	case pods.InterfacePrefix != "":
		return "except from interfaces that start with " + pods.InterfacePrefix
	}
	return "for everyone"
}

// Variants returns the variants of iptables that can be asked about without loading a module.
// The nft variant's absence also means that there is no nftables table.
func Variants() []xtables.Variant {
	if len(host.NotLoaded(host.NFTables)) > 0 {
		return []xtables.Variant{xtables.Legacy}
	}
	return []xtables.Variant{xtables.NFT, xtables.Legacy}
}

// Read returns kube-proxy's rules in one family, or nil if it has none.
func Read(ctx context.Context, family state.Family) (*Rules, error) {
	addrs, err := host.Addresses()
	if err != nil {
		return nil, err
	}
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return state.FamilyOf(addr) != family })
	var places []string
	var read func() (*Rules, error)
	offer := func(place string, variant xtables.Variant, entry xtables.Chain, reader func() (*Rules, error)) {
		found, lookErr := xtables.HasChain(family, variant, entry)
		if err = errors.Join(err, lookErr); found {
			places, read = append(places, place), reader
		}
	}
	for _, variant := range Variants() {
		offer("iptables-"+string(variant), variant, NATServices, func() (*Rules, error) { return readIPTables(ctx, family, variant, addrs) })
		if variant == xtables.NFT {
			offer("nftables", variant, NFTablesServices, func() (*Rules, error) { return readNFTables(ctx, family, addrs) })
		}
	}
	switch {
	case err != nil || len(places) == 0:
		return nil, err
	case len(places) > 1:
		return nil, fmt.Errorf("kube-proxy has rules in both %s, and either may take a packet", strings.Join(places, " and "))
	}
	return read()
}
