package main

import (
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
	cliflag "k8s.io/component-base/cli/flag"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/switchyard-proxy/switchyard/dataplane"
)

// awaitVariable gives the default of --await-kube-proxy. The chart sets it, because
// an older agent ignores an unknown variable and refuses an unknown flag.
const awaitVariable = "SWITCHYARD_AWAIT_KUBE_PROXY"

// externalIPsGate is the one feature gate of kube-proxy's that has an effect.
const externalIPsGate = "AllowServiceExternalIPs"

const defaultHealthzPort, defaultMetricsPort = 10256, 10249

// options is what the command line says.
type options struct {
	// agent has the settings that kube-proxy's file has no field for.
	agent dataplane.Config
	// proxy has those that it has, and fielded is their flags.
	proxy   *kubeproxy.KubeProxyConfiguration
	fielded *pflag.FlagSet
	// idle has the flags of kube-proxy that mean nothing here.
	idle *pflag.FlagSet
	// gates count beside a file too, so that one which closes a hole is never lost.
	gates map[string]bool

	configFile, writeConfigTo string
	cleanup, initOnly         bool
	healthzPort, metricsPort  uint16
	// awaitKubeProxy is the flag, which wins over awaitVariable if it is given.
	awaitKubeProxy *pflag.Flag
}

func newOptions() *options {
	o := &options{agent: dataplane.DefaultConfig(), proxy: &kubeproxy.KubeProxyConfiguration{}, idle: idleFlags()}
	setDefaults(o.proxy)
	o.fielded = fieldedFlags(o.proxy)
	return o
}

func (o *options) addTo(f *pflag.FlagSet) {
	a := &o.agent
	f.SetNormalizeFunc(cliflag.WordSepNormalizeFunc)
	f.StringSliceVar(&a.ControlPlane, "control-plane", nil,
		"The replicas to dial, as HOST:PORT. By default they are remembered from the last run, or looked up at the API server.")
	f.StringVar(&a.ControlPlaneService, "control-plane-service", a.ControlPlaneService, "The replicas' Service, as NAMESPACE/NAME.")
	f.StringVar(&a.Master, "master", "", "The API server's real URL, at which the replicas are looked up. Its ClusterIP will not do: that depends on this agent.")
	f.StringVar(&a.TokenFile, "token-file", a.TokenFile, "The service-account token, for the audience switchyard, that proves which node this is.")
	f.StringVar(&a.CAFile, "ca-file", a.CAFile, "The CAs that sign replicas. While the file is missing they are read from the API server.")
	f.BoolVar(&a.Insecure, "insecure", false, "Use no TLS and no authentication. For labs only.")
	f.StringVar(&a.StateDir, "state-dir", a.StateDir, "The folder for the checkpoint, from which a rebooted node forwards until it reaches a replica.")
	f.StringVar(&a.StatusAddress, "status-bind-address", "", "A further HOST:PORT for /readyz, /metrics and a /healthz that says only that the agent runs, which works while kube-proxy holds the usual ports.")
	f.BoolVar(&a.RepairDrift, "repair-drift", a.RepairDrift, "Look for changes that others make to the agent's rules, and undo them.")
	f.StringVar(&a.IPTables.Variant, "iptables-variant", a.IPTables.Variant, "nft, legacy, or auto for the one that the kubelet uses.")

	f.StringVar(&o.configFile, "config", "", "A KubeProxyConfiguration file. It replaces every flag that it has a field for, "+
		"except --hostname-override, --feature-gates and the logging flags. When it changes the agent exits, to be restarted.")
	f.Var(cliflag.NewMapStringBool(&o.gates), "feature-gates", "kube-proxy's feature gates, as NAME=true or NAME=false. "+
		"With "+externalIPsGate+"=false, Services' external IPs are not forwarded. No other gate has an effect.")
	f.StringVar(&o.writeConfigTo, "write-config-to", "", "Write the configuration to this file and exit.")
	f.BoolVar(&o.cleanup, "cleanup", false, "Remove Switchyard's rules of every mode, and its checkpoint, and exit. Services stop working unless another proxy runs.")
	f.BoolVar(&o.cleanup, "cleanup-iptables", false, "The old name of --cleanup.")
	f.BoolVar(&a.AwaitKubeProxy, "await-kube-proxy", false, "With --cleanup, first wait until a running kube-proxy has written its rules. "+
		"The default comes from $"+awaitVariable+".")
	o.awaitKubeProxy = f.Lookup("await-kube-proxy")
	f.BoolVar(&o.initOnly, "init-only", false, "Check the host, set its sysctls and exit. After that the agent needs no full privileges.")
	f.Uint16Var(&o.healthzPort, "healthz-port", defaultHealthzPort, "The port if --healthz-bind-address has none; 0 for no server.")
	f.Uint16Var(&o.metricsPort, "metrics-port", defaultMetricsPort, "The port if --metrics-bind-address has none; 0 for no server.")
	for _, old := range []string{"cleanup-iptables", "healthz-port", "metrics-port"} {
		f.Lookup(old).Hidden = true
	}
	f.VarPF(new(versionFlag), "version", "", "Print the release and exit.").NoOptDefVal = "true"
	f.AddFlagSet(o.fielded)
	f.AddFlagSet(o.idle)
}

// fieldedFlags returns flags that stand for the fields of c, with their current values as defaults.
func fieldedFlags(c *kubeproxy.KubeProxyConfiguration) *pflag.FlagSet {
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

// idleFlags are typed, so that a value which kube-proxy would refuse is refused here too.
func idleFlags() *pflag.FlagSet {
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

// versionFlag is a boolean that also takes kube-proxy's other two forms: raw,
// and a version to report, which has no effect.
type versionFlag bool

func (v *versionFlag) Type() string   { return "bool" }
func (v *versionFlag) String() string { return strconv.FormatBool(bool(*v)) }

func (v *versionFlag) Set(text string) (err error) {
	if *v = text == "raw"; text != "raw" && !strings.HasPrefix(text, "v") {
		*(*bool)(v), err = strconv.ParseBool(text)
	}
	return err
}
