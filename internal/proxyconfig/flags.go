package proxyconfig

import (
	"time"

	"github.com/spf13/pflag"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
)

// FieldedFlags returns flags that stand for the fields of c, with their current values as defaults.
func FieldedFlags(c *kubeproxy.KubeProxyConfiguration) *pflag.FlagSet {
	f := pflag.NewFlagSet("", pflag.ContinueOnError)
	text := func(p *string, name, usage string) { f.StringVar(p, name, *p, usage) }
	list := func(p *[]string, name, usage string) { f.StringSliceVar(p, name, *p, usage) }
	toggle := func(p *bool, name, usage string) { f.BoolVar(p, name, *p, usage) }
	number := func(p *int32, name, usage string) { f.Int32Var(p, name, *p, usage) }
	period := func(p *time.Duration, name, usage string) { f.DurationVar(p, name, *p, usage) }

	text((*string)(&c.Mode), "proxy-mode", "auto, iptables, ipvs or nftables. nftables is much the fastest, and auto chooses it where the kernel can run it.")
	text(&c.HostnameOverride, "hostname-override", "The name of this machine's Node, if that is not its host name.")
	text(&c.BindAddress, "bind-address", "Stands in for the Node's own IP in source ranges and for --nodeport-addresses=primary. It binds nothing.")
	text(&c.ClientConnection.Kubeconfig, "kubeconfig", "The kubeconfig file for the API server at which the replicas are looked up.")

	text(&c.ClusterCIDR, "cluster-cidr", "The range of all pods; for two families, two with a comma. It changes two things: ClusterIP traffic from "+
		"outside the range gets this node's address as its source, so that replies come back this way; and pods may reach any endpoint "+
		"through a Service whose externalTrafficPolicy is Local. It does not limit who can reach a Service.")
	toggle(&c.IPTables.MasqueradeAll, "masquerade-all", "Give all ClusterIP traffic this node's address as its source, that of pods too. "+
		"Endpoints then no longer see who is calling, and network policies that select clients stop matching.")
	number(c.IPTables.MasqueradeBit, "iptables-masquerade-bit", "The bit of the packet mark, from 0 to 31, that asks for a packet's source to be rewritten.")
	text((*string)(&c.DetectLocalMode), "detect-local-mode", "How packets from pods are told from others, for the two purposes under --cluster-cidr: "+
		"ClusterCIDR, NodeCIDR (the Node's own pod range), BridgeInterface or InterfaceNamePrefix.")
	text(&c.DetectLocal.BridgeInterface, "pod-bridge-interface", "With BridgeInterface, packets that arrive on this interface are from pods.")
	text(&c.DetectLocal.InterfaceNamePrefix, "pod-interface-name-prefix", "With InterfaceNamePrefix, packets that arrive on an interface whose name starts so are from pods.")
	list(&c.NodePortAddresses, "nodeport-addresses", "NodePorts answer only on the host's addresses in these CIDRs. primary stands for the Node's own IPs, "+
		"localhost for 127.0.0.1 and all for every address. The default is all, or in nftables mode primary.")
	toggle(c.IPTables.LocalhostNodePorts, "iptables-localhost-nodeports", "In iptables mode, let NodePorts answer on 127.0.0.1. This sets the sysctl route_localnet.")

	const (
		sync    = "the least time between audits of the kernel. A change that has waited twice as long fails /healthz and /livez."
		minSync = "a pause after each write, which delays changes by up to that long."
	)
	period(&c.IPTables.SyncPeriod.Duration, "iptables-sync-period", "In iptables and nftables modes, "+sync)
	period(&c.IPTables.MinSyncPeriod.Duration, "iptables-min-sync-period", "In iptables and nftables modes, "+minSync)
	period(&c.IPVS.SyncPeriod.Duration, "ipvs-sync-period", "In IPVS mode, "+sync)
	period(&c.IPVS.MinSyncPeriod.Duration, "ipvs-min-sync-period", "In IPVS mode, "+minSync)
	text(&c.IPVS.Scheduler, "ipvs-scheduler", "How IPVS picks an endpoint: rr (the default), wrr, lc, wlc, sh, mh or any other that the kernel has.")
	toggle(&c.IPVS.StrictARP, "ipvs-strict-arp", "In IPVS mode, do not answer ARP for Services' addresses. Load balancers that work by ARP need this.")
	list(&c.IPVS.ExcludeCIDRs, "ipvs-exclude-cidrs", "Virtual servers in these CIDRs are never deleted.")
	period(&c.IPVS.TCPTimeout.Duration, "ipvs-tcp-timeout", "IPVS forgets a TCP connection that is idle this long; 0 leaves the kernel's setting.")
	period(&c.IPVS.TCPFinTimeout.Duration, "ipvs-tcpfin-timeout", "The same after a FIN.")
	period(&c.IPVS.UDPTimeout.Duration, "ipvs-udp-timeout", "The same for a UDP flow.")

	number(c.Conntrack.MaxPerCore, "conntrack-max-per-core", "Let the host track this many connections for each core; 0 leaves its limit alone.")
	number(c.Conntrack.Min, "conntrack-min", "Let it track at least this many, unless --conntrack-max-per-core is 0.")
	period(&c.Conntrack.TCPEstablishedTimeout.Duration, "conntrack-tcp-timeout-established", "A TCP connection that is idle this long breaks; 0 leaves the kernel's setting.")
	period(&c.Conntrack.TCPCloseWaitTimeout.Duration, "conntrack-tcp-timeout-close-wait", "The same for one that is half closed.")
	period(&c.Conntrack.UDPTimeout.Duration, "conntrack-udp-timeout", "The same for a UDP flow that has had no answer.")
	period(&c.Conntrack.UDPStreamTimeout.Duration, "conntrack-udp-timeout-stream", "The same for one that has.")
	toggle(&c.Conntrack.TCPBeLiberal, "conntrack-tcp-be-liberal", "Translate TCP packets outside the window too, where iptables mode would drop them.")

	text(&c.HealthzBindAddress, "healthz-bind-address", "The address for /healthz and /livez; empty for none.")
	text(&c.MetricsBindAddress, "metrics-bind-address", "The address for /metrics, /readyz, /proxyMode and /configz; empty for none.")
	toggle(&c.BindAddressHardFail, "bind-address-hard-fail", "Exit if either of those cannot be bound, rather than trying again every second.")
	toggle(&c.EnableProfiling, "profiling", "Serve /debug/pprof/ and /debug/flags/v beside /metrics.")
	number(c.OOMScoreAdj, "oom-score-adj", "The agent's OOM score, from -1000 to 1000.")
	text(&c.Logging.Format, "logging-format", "The form of log lines: text or json.")
	f.Uint32VarP((*uint32)(&c.Logging.Verbosity), "v", "v", uint32(c.Logging.Verbosity), "How much to log. From 4 on, every sync is logged.")
	return f
}

// IdleFlags are typed, so that a value which kube-proxy would refuse is refused here too.
func IdleFlags() *pflag.FlagSet {
	f := pflag.NewFlagSet("", pflag.ContinueOnError)
	for _, name := range []string{
		"boot-id-file", "machine-id-file", "kube-api-content-type", "show-hidden-metrics-for-version", "vmodule",
		"log-json-info-buffer-size", "log-text-info-buffer-size", "proxy-port-range",
	} {
		f.String(name, "", "")
	}
	f.Bool("log-json-split-stream", false, "")
	f.Bool("log-text-split-stream", false, "")
	f.Duration("config-sync-period", 0, "")
	f.Duration("log-flush-frequency", 0, "")
	f.Int32("kube-api-burst", 0, "")
	f.Float32("kube-api-qps", 0, "")
	f.VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
	return f
}

// CompleteFromFlags fills in the section of nftables mode, which has no flags of its own, and none at all for the bit.
func CompleteFromFlags(c *kubeproxy.KubeProxyConfiguration) {
	from, to := c.IPTables, &c.NFTables
	to.MasqueradeAll, to.SyncPeriod, to.MinSyncPeriod = from.MasqueradeAll, from.SyncPeriod, from.MinSyncPeriod
}

// Given returns the names of the flags in a set that the command line has.
func Given(flags *pflag.FlagSet) (names []string) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			names = append(names, "--"+flag.Name)
		}
	})
	return names
}
