package iptables

import (
	"context"
	"strings"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/host"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
)

// routeLocalnet lets packets from 127.0.0.1 be sent on to an endpoint. It also
// lets neighbours reach daemons on loopback, which localnetGuard prevents.
const routeLocalnet host.Sysctl = "net/ipv4/conf/all/route_localnet"

var localnetGuard = xtables.Rule("! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP")

// Prepare sets route_localnet, which the agent cannot do later without full privileges.
// Until the agent has written its rules, only the kubelet's rule protects loopback.
func Prepare(options Options) error {
	if options.LocalhostNodePorts {
		return routeLocalnet.Set(1)
	}
	return nil
}

// openLocalnet fails no sync, because only NodePorts on 127.0.0.1 depend on it.
func (b *Backend) openLocalnet() {
	b.renderer.localnetOpen = true
	err := routeLocalnet.Set(1)
	if err != nil && !b.localnetRefused {
		b.log.Warn("NodePorts do not answer on 127.0.0.1; all else is forwarded as usual", zap.Error(err))
	}
	b.localnetRefused = err != nil
}

func localnetOpen() bool {
	value, err := routeLocalnet.Get()
	return err == nil && value != 0
}

// closeLocalnet turns route_localnet off if only our rule protects loopback.
func closeLocalnet(ctx context.Context, program *xtables.Program) error {
	if !localnetOpen() {
		return nil
	}
	ours, theirs := xtables.Chain{Table: xtables.Filter, Name: input}, xtables.Chain{Table: xtables.Filter, Name: "KUBE-FIREWALL"}
	chains, err := program.Chains(ctx, func(c xtables.Chain) bool { return c == ours || c == theirs })
	if err != nil || !strings.Contains(string(chains[ours]), string(localnetGuard)) || chains[theirs] != "" {
		return err
	}
	return routeLocalnet.Set(0)
}
