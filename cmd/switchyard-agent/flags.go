package main

import (
	"cmp"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	cliflag "k8s.io/component-base/cli/flag"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/switchyard-proxy/switchyard/dataplane"
	"github.com/switchyard-proxy/switchyard/internal/proxyconfig"
)

// awaitVariable gives the default of --await-kube-proxy. The chart sets it, because
// an older agent ignores an unknown variable and refuses an unknown flag.
const awaitVariable = "SWITCHYARD_AWAIT_KUBE_PROXY"

// hostRootVariable says where the host's files are mounted. It is no flag, for the same reason.
const hostRootVariable = "SWITCHYARD_HOST_ROOT"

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
	cleanup, initOnly, shadow bool
	healthzPort, metricsPort  uint16
	// awaitKubeProxy is the flag, which wins over awaitVariable if it is given.
	awaitKubeProxy *pflag.Flag
}

func newOptions() *options {
	o := &options{agent: dataplane.DefaultConfig(), proxy: &kubeproxy.KubeProxyConfiguration{}, idle: proxyconfig.IdleFlags()}
	o.agent.HostRoot = cmp.Or(os.Getenv(hostRootVariable), o.agent.HostRoot)
	proxyconfig.SetDefaults(o.proxy)
	o.fielded = proxyconfig.FieldedFlags(o.proxy)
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
	f.Uint16Var(&a.DrainPort, "drain-port", 0, "The port at which pods' preStop hooks can ask for /drain, which answers once no node sends to the pod. Off by default; 10283 is usual.")
	f.DurationVar(&a.DrainTimeout, "drain-timeout", a.DrainTimeout, "The longest that /drain waits for the nodes.")
	f.BoolVar(&a.RepairDrift, "repair-drift", a.RepairDrift, "Look for changes that others make to the agent's rules, and undo them.")
	f.DurationVar(&a.IPVS.DrainTimeout, "ipvs-drain-timeout", a.IPVS.DrainTimeout,
		"When this agent's mode replaces IPVS, kube-proxy's or its own, how long open connections get to end there; 0 breaks them at once.")
	f.StringVar(&a.IPTables.Variant, "iptables-variant", a.IPTables.Variant, "nft, legacy, or auto for the one that the kubelet uses.")

	f.StringVar(&o.configFile, "config", "", "A KubeProxyConfiguration file. It replaces every flag that it has a field for, "+
		"except --hostname-override, --feature-gates and the logging flags. When it changes the agent exits, to be restarted.")
	f.Var(cliflag.NewMapStringBool(&o.gates), "feature-gates", "kube-proxy's feature gates, as NAME=true or NAME=false. "+
		"With "+proxyconfig.ExternalIPsGate+"=false, Services' external IPs are not forwarded. No other gate has an effect.")
	f.StringVar(&o.writeConfigTo, "write-config-to", "", "Write the configuration to this file and exit.")
	f.BoolVar(&o.cleanup, "cleanup", false, "Remove Switchyard's rules of every mode, and its checkpoint, and exit. Services stop working unless another proxy runs.")
	f.BoolVar(&o.cleanup, "cleanup-iptables", false, "The old name of --cleanup.")
	f.BoolVar(&a.AwaitKubeProxy, "await-kube-proxy", false, "With --cleanup, first wait until a running kube-proxy has written its rules. "+
		"The default comes from $"+awaitVariable+".")
	o.awaitKubeProxy = f.Lookup("await-kube-proxy")
	f.BoolVar(&o.initOnly, "init-only", false, "Check the host, set its sysctls and exit. After that the agent needs no full privileges.")
	f.BoolVar(&o.shadow, "shadow", false, "Follow the control plane and change nothing on this node, so that switchyard check and switchyard diff can ask it before a switch.")
	f.Uint16Var(&o.healthzPort, "healthz-port", defaultHealthzPort, "The port if --healthz-bind-address has none; 0 for no server.")
	f.Uint16Var(&o.metricsPort, "metrics-port", defaultMetricsPort, "The port if --metrics-bind-address has none; 0 for no server.")
	for _, old := range []string{"cleanup-iptables", "healthz-port", "metrics-port"} {
		f.Lookup(old).Hidden = true
	}
	f.VarPF(new(versionFlag), "version", "", "Print the release and exit.").NoOptDefVal = "true"
	f.AddFlagSet(o.fielded)
	f.AddFlagSet(o.idle)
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
