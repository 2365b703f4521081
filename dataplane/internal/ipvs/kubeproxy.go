package ipvs

import (
	"context"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// kubeProxySets are the ipsets of kube-proxy's IPVS mode, without their prefix.
// Other programs also start names with KUBE-, so only these are touched.
var kubeProxySets = []string{
	"CLUSTER-IP", "EXTERNAL-IP", "EXTERNAL-IP-LOCAL", "IPVS-IPS", "LOOP-BACK", "HEALTH-CHECK-NODE-PORT",
	"LOAD-BALANCER", "LOAD-BALANCER-LOCAL", "LOAD-BALANCER-FW", "LOAD-BALANCER-SOURCE-IP", "LOAD-BALANCER-SOURCE-CIDR",
	"NODE-PORT-TCP", "NODE-PORT-UDP", "NODE-PORT-SCTP-HASH",
	"NODE-PORT-LOCAL-TCP", "NODE-PORT-LOCAL-UDP", "NODE-PORT-LOCAL-SCTP-HASH",
}

func kubeProxySetName(family state.Family, suffix string) string {
	const maxLength = 31
	name := "KUBE-" + suffix
	if family == state.IPv6 {
		name = "KUBE-6-" + suffix
	}
	return name[:min(len(name), maxLength)]
}

// HasKubeProxySets reports whether a kube-proxy in IPVS mode has ipsets in one
// family. It makes them before it touches a virtual server.
func HasKubeProxySets(family state.Family) (found bool, err error) {
	err = withLoadedKernel(family, func(k *kernel) (err error) {
		found, err = k.hasKubeProxySets()
		return err
	})
	return found, err
}

func (k *kernel) hasKubeProxySets() (bool, error) {
	names, err := k.sets.Names()
	return slices.ContainsFunc(kubeProxySets, func(suffix string) bool {
		return slices.Contains(names, kubeProxySetName(k.family, suffix))
	}), err
}

// kubeProxyRuns also notices a kube-proxy that has started since the caller last looked.
func (b *Backend) kubeProxyRuns() bool {
	if running := b.options.KubeProxyRunning; running != nil && running() {
		return true
	}
	if absent := b.options.KubeProxyAbsent; absent == nil || !absent() {
		return false
	}
	found, _ := b.kernel.hasKubeProxySets() // the write meets the same error, and reports it
	return found
}

// kubeProxyInventory reads what kube-proxy has made from its ipsets.
func (k *kernel) kubeProxyInventory() (inventory, error) {
	found := inventory{entries: map[string]set[ipset.Entry]{}, servers: set[state.Socket]{}, addrs: set[netip.Addr]{}}
	names, err := k.sets.Names()
	if err != nil {
		return found, err
	}
	for _, suffix := range kubeProxySets {
		name := kubeProxySetName(k.family, suffix)
		if !slices.Contains(names, name) {
			continue
		}
		found.sets = append(found.sets, name)
		entries, err := k.entries(name)
		if err != nil {
			return found, err
		}
		found.entries[suffix] = entries
		for entry := range entries {
			switch suffix {
			case "CLUSTER-IP", "EXTERNAL-IP", "EXTERNAL-IP-LOCAL", "LOAD-BALANCER":
				found.servers.add(entry.Socket)
				found.addrs.add(entry.Addr)
			case "IPVS-IPS":
				found.addrs.add(entry.Addr)
			case "NODE-PORT-SCTP-HASH":
				found.servers.add(entry.Socket)
			case "NODE-PORT-TCP":
				found.servers.add(state.Socket{Protocol: state.TCP, Port: entry.Port})
			case "NODE-PORT-UDP":
				found.servers.add(state.Socket{Protocol: state.UDP, Port: entry.Port})
			}
		}
	}
	return found, nil
}

// RemoveKubeProxy deletes what a kube-proxy in IPVS mode left in one family: its
// ipsets, and the virtual servers and addresses that they record. It spares
// those that a Backend has adopted, and servers in the excluded ranges.
//
// kube-proxy must have stopped, and its iptables chains must be gone. It must
// not be called during a Commit in the same family.
func RemoveKubeProxy(ctx context.Context, family state.Family, exclude []netip.Prefix) error {
	return withLoadedKernel(family, func(k *kernel) error {
		kubeProxy, err := k.kubeProxyInventory()
		if err != nil || len(kubeProxy.sets) == 0 {
			return err
		}
		ours, err := k.ourInventory()
		if err != nil {
			return err
		}
		if err := k.deleteListed(ctx, kubeProxy, ours, exclude); err != nil {
			return err
		}
		if err := k.destroy(ctx, kubeProxy.sets); err != nil {
			return err
		}
		return k.releaseLink()
	})
}
