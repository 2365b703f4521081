package kubeproxy

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// inSet matches one of kube-proxy's ipsets, in either family.
func inSet(name string) string { return `-m set --match-set KUBE-(?:6-)?` + name + ` ` }

var ipvsServices = layout{NATServices.Name: patterns(
	`-s (?:127.0.0.0/8|::1/128) -j RETURN`,
	`(?P<masquerade>)(?:! -s (?P<range>\S+) |! -i (?P<link>\S+) )?`+inSet("CLUSTER-IP")+`dst,dst `+mark,
	// With no way to tell pods apart, only the node's own connections are rewritten, and only for IPVS's sake.
	inSet("CLUSTER-IP")+`src,dst `+mark,
	inSet("LOAD-BALANCER")+`dst,dst -j KUBE-LOAD-BALANCER`,
	inSet("EXTERNAL-IP")+`dst,dst `+mark,
	inSet("EXTERNAL-IP(?:-LOCAL)?")+`dst,dst (?:-m physdev ! --physdev-is-in -m addrtype ! --src-type LOCAL |`+toLocal+`)-j ACCEPT`,
	toLocal+`-j KUBE-NODE-PORT`,
	inSet("(?:CLUSTER-IP|LOAD-BALANCER)")+`dst,dst -j ACCEPT`,
)}

// readIPVS takes the routes from the virtual servers, and from the nat chain KUBE-SERVICES only whose source is rewritten.
func readIPVS(ctx context.Context, family state.Family, services xtables.Rules) (*Rules, error) {
	var entry chain
	for text := range uncommented(services) {
		r, err := ipvsServices.match(NATServices.Name, text)
		if err == nil {
			err = entry.add(r, family, nil)
		}
		if err != nil {
			return nil, err
		}
	}
	if len(host.NotLoaded(host.IPSet)) > 0 {
		return nil, errors.New("kube-proxy has the chains of IPVS mode, and no ipset")
	}
	servers, err := ipvs.ReadKubeProxy(ctx, family)
	if err != nil {
		return nil, err
	}
	out := &Rules{Mode: IPVS}
	for _, s := range servers {
		route := Route{Socket: s.Socket, Endpoints: s.Endpoints, FromNode: s.Endpoints, Local: s.Local, Affinity: s.Affinity, Masquerade: entry.masquerade}
		if s.Restricted {
			route.Admitted = setOf(s.Admitted...)
		}
		if s.NodePort {
			route.Addr = family.Unspecified()
			if !slices.Contains(out.NodePortAddrs, s.Addr) {
				out.NodePortAddrs = append(out.NodePortAddrs, s.Addr)
			}
		}
		out.Routes = append(out.Routes, route)
	}
	return out, nil
}

func setOf(prefixes ...netip.Prefix) *netipx.IPSet {
	var b netipx.IPSetBuilder
	for _, prefix := range prefixes {
		b.AddPrefix(prefix)
	}
	set, _ := b.IPSet() // it fails only for an invalid prefix, which it leaves out
	return set
}
