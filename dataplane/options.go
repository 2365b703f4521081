package dataplane

import (
	"context"
	"fmt"
	"net/netip"
	"os"

	"google.golang.org/grpc"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/examine"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/iptables"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeapi"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nodeinfo"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/stream"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
)

// streamOptions says how to find replicas and how to authenticate to them. It
// fails if the settings could never lead to one.
func (a *agent) streamOptions() (stream.Options, error) {
	api := kubeapi.New(a.Master, a.Kubeconfig, state.Name(a.ControlPlaneService))
	noAPI := api.Check()
	options := stream.Options{
		Node: a.Node, Mode: a.mode.Name, Shadow: a.Task == Shadow, Addresses: a.ControlPlane, Discover: api.Replicas,
		ReportDue: a.reportDue, Log: a.Logger, Metrics: a.registry,
	}
	if len(a.ControlPlane) == 0 && noAPI != nil {
		return options, fmt.Errorf("cannot find the control plane without --control-plane: %w", noAPI)
	}
	if a.Insecure {
		options.DialOptions = func(context.Context) ([]grpc.DialOption, error) { return trust.InsecureDialOptions(), nil }
		return options, nil
	}
	token := trust.TokenFile(a.TokenFile)
	if _, err := token(); err != nil {
		return options, fmt.Errorf("%w: pass --token-file, or in a lab --insecure", err)
	}
	options.DialOptions = func(ctx context.Context) ([]grpc.DialOption, error) {
		// On a first install the kubelet takes up to a minute to show a new ConfigMap.
		bundle, err := os.ReadFile(a.CAFile)
		if len(bundle) == 0 && noAPI == nil {
			bundle, err = api.Bundle(ctx)
		}
		if err != nil {
			return nil, fmt.Errorf("getting the control plane's CA (--ca-file): %w", err)
		}
		return trust.DialOptions(bundle, token)
	}
	return options, nil
}

func (a *agent) modeOptions() modes.Options {
	variant := xtables.Variant(a.IPTables.Variant)
	return modes.Options{
		MasqueradeBit: a.MasqueradeBit, MasqueradeAll: a.MasqueradeAll, Log: a.Logger, Metrics: a.registry,
		IPTables: iptables.Options{Variant: variant, LocalhostNodePorts: a.IPTables.LocalhostNodePorts, TCPBeLiberal: a.Conntrack.TCPBeLiberal},
		IPVS: ipvs.Options{
			Variant: variant, Scheduler: a.IPVS.Scheduler, StrictARP: a.IPVS.StrictARP, ExcludeCIDRs: a.IPVS.ExcludeCIDRs,
			TCPTimeout: a.IPVS.TCPTimeout, TCPFinTimeout: a.IPVS.TCPFinTimeout, UDPTimeout: a.IPVS.UDPTimeout,
			KubeProxyRunning: a.kubeProxy.Running, KubeProxyAbsent: a.kubeProxy.Absent,
		},
	}
}

// requiredFamily is the family that the agent cannot start without.
func (a *agent) requiredFamily() state.Family {
	if a.NodeIP.Is6() {
		return state.IPv6
	}
	return state.IPv4
}

// kubeProxyAddresses are the agent's own, since it has kube-proxy's configuration.
func (a *agent) kubeProxyAddresses() takeover.Addresses {
	return takeover.Addresses{Health: a.HealthzAddress, Metrics: a.MetricsAddress}
}

func (a *agent) examiner(desiredState *desired.State, client *stream.Client) *examine.Examiner {
	return examine.New(examine.Options{
		Mode: a.mode, Shadow: a.Task == Shadow, Node: a.nodeSettings(nil),
		MasqueradeAll: a.MasqueradeAll, IgnoreExternalIPs: a.IgnoreExternalIPs, LocalhostNodePorts: a.IPTables.LocalhostNodePorts,
		KubeProxy: a.kubeProxyAddresses(), HostRoot: a.HostRoot, Desired: desiredState, Stream: client,
	})
}

func (a *agent) drainer(desiredState *desired.State) *ipvs.Drainer {
	return &ipvs.Drainer{
		Timeout: a.IPVS.DrainTimeout, Exclude: a.IPVS.ExcludeCIDRs, Changed: a.reportDue.Raise, Log: a.Logger,
		NodeAddrs: func() []netip.Addr {
			node, _ := desiredState.Stack(state.Unnamed).Node() // the reconciler reports a record that cannot be read
			return append([]netip.Addr{a.NodeIP}, node.Addrs...)
		},
	}
}

func (a *agent) nodeSettings(unsupported map[state.Family]error) nodeinfo.Settings {
	settings := nodeinfo.Settings{
		NodeIP: a.NodeIP, Unsupported: unsupported, NodePortCIDRs: a.NodePortCIDRs,
		NodePortsOnPrimary: a.NodePortsOnPrimary, PrimaryByDefault: a.mode.NodePortsOnPrimary,
	}
	switch a.DetectLocal {
	case ClusterCIDR:
		settings.ClusterCIDRs = a.ClusterCIDRs
	case NodeCIDR:
		settings.UseNodeCIDR = true
	case BridgeInterface:
		settings.PodInterface = a.PodInterface
	case InterfaceNamePrefix:
		settings.PodInterfacePrefix = a.PodInterface
	}
	return settings
}
