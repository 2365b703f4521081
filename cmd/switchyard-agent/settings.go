package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	netutils "k8s.io/utils/net"

	"github.com/switchyard-proxy/switchyard/dataplane"
	"github.com/switchyard-proxy/switchyard/internal/proxyconfig"
)

// settings is the command line and the file, put together and checked.
type settings struct {
	agent    dataplane.Config
	proxy    *kubeproxy.KubeProxyConfiguration
	warnings []string
}

func (o *options) resolve(file source) (settings, error) {
	s, err := o.combine(file)
	if err == nil || !o.cleanup || o.configFile == "" {
		return s, err
	}
	// A bad file may be the very reason for a rollback, so it must not stop the clean-up.
	flagsOnly := *o
	flagsOnly.configFile = ""
	s, flagsErr := flagsOnly.combine(source{})
	s.warnings = append(s.warnings, fmt.Sprintf("Cleaning up without the configuration file: %v", err))
	return s, flagsErr
}

func (o *options) combine(file source) (settings, error) {
	s := settings{agent: o.agent, proxy: o.proxy.DeepCopy()}
	if o.configFile == "" {
		proxyconfig.CompleteFromFlags(s.proxy)
	} else if err := s.load(o, file); err != nil {
		return s, fmt.Errorf("--config %s: %w", o.configFile, err)
	}
	s.addGates(o.gates)
	switch {
	case o.cleanup && o.initOnly:
		return s, errors.New("--cleanup and --init-only cannot go together")
	case o.shadow && (o.cleanup || o.initOnly):
		return s, errors.New("--shadow changes nothing on the node, so it cannot go with --cleanup or --init-only")
	case o.agent.AwaitKubeProxy && !o.cleanup:
		return s, errors.New("--await-kube-proxy needs --cleanup")
	case o.cleanup:
		s.agent.Task = dataplane.Cleanup
		if text := os.Getenv(awaitVariable); text != "" && !o.awaitKubeProxy.Changed {
			var err error
			if s.agent.AwaitKubeProxy, err = strconv.ParseBool(text); err != nil {
				return s, fmt.Errorf("$%s is %q, and must be true or false", awaitVariable, text)
			}
		}
	case o.initOnly:
		s.agent.Task = dataplane.InitOnly
	case o.shadow:
		s.agent.Task = dataplane.Shadow
	}
	err := cmp.Or(s.translate(o), s.agent.Check())
	if err != nil && o.configFile != "" {
		return s, fmt.Errorf("--config %s (a field is named by its flag): %w", o.configFile, err)
	}
	s.warnings = append(s.warnings, proxyconfig.Ignored(s.proxy, s.idleFlags(o), o.configFile == "")...)
	return s, err
}

// idleFlags names the flags that were given and have no effect. The settings must have been translated.
func (s *settings) idleFlags(o *options) []string {
	names := proxyconfig.Given(o.idle)
	// An address that has a port of its own wins over these old flags.
	port := func(flag string, number, usual uint16, address string) {
		if used, _ := netip.ParseAddrPort(address); number != usual && number != used.Port() {
			names = append(names, flag)
		}
	}
	port("--healthz-port", o.healthzPort, defaultHealthzPort, s.agent.HealthzAddress)
	port("--metrics-port", o.metricsPort, defaultMetricsPort, s.agent.MetricsAddress)
	return names
}

// load replaces the fielded flags by the file, as kube-proxy does.
func (s *settings) load(o *options, file source) (err error) {
	if file.err != nil {
		return file.err
	}
	if s.proxy, s.warnings, err = proxyconfig.Decode(file.content); err != nil {
		return err
	}
	fromFile := proxyconfig.FieldedFlags(s.proxy)
	o.fielded.VisitAll(func(flag *pflag.Flag) {
		field := fromFile.Lookup(flag.Name).Value
		switch {
		case !flag.Changed || flag.Value.String() == field.String():
		case slices.Contains([]string{"hostname-override", "v", "logging-format"}, flag.Name):
			err = errors.Join(err, field.Set(cmp.Or(flag.Value.String(), field.String())))
		default:
			s.warnings = append(s.warnings, fmt.Sprintf("--%s=%s is ignored: --config replaces it, with %q", flag.Name, flag.Value, field))
		}
	})
	// kubeadm's file names a kubeconfig that only kube-proxy's pod is sure to have.
	if path := &s.proxy.ClientConnection.Kubeconfig; *path != "" && o.agent.Master != "" {
		if _, missing := os.Stat(*path); errors.Is(missing, os.ErrNotExist) {
			s.warnings, *path = append(s.warnings, fmt.Sprintf("There is no %s; using --master and the pod's own credentials", *path)), ""
		}
	}
	return err
}

// addGates lays --feature-gates over the file's. If either turns external IPs off, they are off.
func (s *settings) addGates(gates map[string]bool) {
	for gate, on := range gates {
		if s.proxy.FeatureGates == nil {
			s.proxy.FeatureGates = map[string]bool{}
		}
		if gate == proxyconfig.ExternalIPsGate && on && !allowsExternalIPs(s.proxy) {
			s.warnings = append(s.warnings, "--feature-gates="+gate+"=true is ignored: --config turns that gate off")
		} else {
			s.proxy.FeatureGates[gate] = on
		}
	}
}

func allowsExternalIPs(c *kubeproxy.KubeProxyConfiguration) bool {
	on, given := c.FeatureGates[proxyconfig.ExternalIPsGate]
	return on || !given
}

// translate fills the agent's configuration from kube-proxy's.
func (s *settings) translate(o *options) error {
	a, p := &s.agent, s.proxy
	a.Node = cmp.Or(strings.ToLower(strings.TrimSpace(p.HostnameOverride)), a.Node)
	a.Kubeconfig, a.Mode, a.BindHardFail = p.ClientConnection.Kubeconfig, dataplane.Mode(cmp.Or(p.Mode, "iptables")), p.BindAddressHardFail
	ofMode := proxyconfig.InEffect(p)
	a.MasqueradeAll, a.MasqueradeBit, a.SyncPeriod, a.MinSyncPeriod = ofMode.MasqueradeAll, ofMode.MasqueradeBit, ofMode.SyncPeriod, ofMode.MinSyncPeriod
	a.DetectLocal, a.PodInterface = dataplane.DetectLocal(cmp.Or(p.DetectLocalMode, "ClusterCIDR")), p.DetectLocal.BridgeInterface
	if a.DetectLocal == dataplane.InterfaceNamePrefix {
		a.PodInterface = p.DetectLocal.InterfaceNamePrefix
	}
	a.IgnoreExternalIPs = !allowsExternalIPs(p)
	a.IPTables.LocalhostNodePorts = *p.IPTables.LocalhostNodePorts
	a.IPVS = dataplane.IPVSConfig{
		Scheduler: p.IPVS.Scheduler, StrictARP: p.IPVS.StrictARP, DrainTimeout: a.IPVS.DrainTimeout,
		TCPTimeout: p.IPVS.TCPTimeout.Duration, TCPFinTimeout: p.IPVS.TCPFinTimeout.Duration, UDPTimeout: p.IPVS.UDPTimeout.Duration,
	}
	a.Conntrack = dataplane.ConntrackConfig{
		MaxPerCore: int(*p.Conntrack.MaxPerCore), Min: int(*p.Conntrack.Min), TCPBeLiberal: p.Conntrack.TCPBeLiberal,
		TCPEstablishedTimeout: p.Conntrack.TCPEstablishedTimeout.Duration, TCPCloseWaitTimeout: p.Conntrack.TCPCloseWaitTimeout.Duration,
		UDPTimeout: p.Conntrack.UDPTimeout.Duration, UDPStreamTimeout: p.Conntrack.UDPStreamTimeout.Duration,
	}

	var nodePortRanges []string
	for _, entry := range p.NodePortAddresses {
		keyword := map[string][]string{"primary": nil, "localhost": {"127.0.0.0/8", "::1/128"}, "all": {"0.0.0.0/0", "::/0"}}
		if ranges, known := keyword[entry]; known {
			nodePortRanges, a.NodePortsOnPrimary = append(nodePortRanges, ranges...), a.NodePortsOnPrimary || entry == "primary"
		} else {
			nodePortRanges = append(nodePortRanges, entry)
		}
	}
	var bad problems
	a.NodeIP = bad.addr("--bind-address", p.BindAddress)
	a.ClusterCIDRs = bad.prefixes("--cluster-cidr", strings.FieldsFunc(p.ClusterCIDR, func(r rune) bool { return r == ',' }))
	a.NodePortCIDRs = bad.prefixes("--nodeport-addresses", nodePortRanges)
	a.IPVS.ExcludeCIDRs = bad.prefixes("--ipvs-exclude-cidrs", p.IPVS.ExcludeCIDRs)
	a.HealthzAddress = bad.listenAddress("--healthz-bind-address", p.HealthzBindAddress, o.healthzPort)
	a.MetricsAddress = bad.listenAddress("--metrics-bind-address", p.MetricsBindAddress, o.metricsPort)
	if score := *p.OOMScoreAdj; score < -1000 || score > 1000 {
		bad = append(bad, fmt.Errorf("--oom-score-adj is %d, and must be from -1000 to 1000", score))
	}
	if format := p.Logging.Format; format != "text" && format != "json" {
		bad = append(bad, fmt.Errorf("--logging-format is %q, and must be text or json", format))
	}
	return errors.Join(bad...)
}

// problems parses values as leniently as kube-proxy, and collects those that it cannot.
type problems []error

func (p *problems) addr(flag, text string) netip.Addr {
	addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	if !ok {
		*p = append(*p, fmt.Errorf("%s: %q is not an IP address", flag, text))
	}
	return addr.Unmap()
}

func (p *problems) prefixes(flag string, texts []string) (prefixes []netip.Prefix) {
	for _, text := range texts {
		if _, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text)); err != nil {
			*p = append(*p, fmt.Errorf("%s: %q is not a CIDR", flag, text))
		} else {
			prefixes = append(prefixes, netip.MustParsePrefix(network.String()))
		}
	}
	return prefixes
}

func (p *problems) listenAddress(flag, text string, port uint16) string {
	if text == "" || port == 0 {
		return ""
	}
	host, portText, err := net.SplitHostPort(text)
	if err != nil {
		host, portText = strings.Trim(text, "[]"), strconv.Itoa(int(port))
	}
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		*p = append(*p, fmt.Errorf("%s: %q is not a port", flag, portText))
	}
	return netip.AddrPortFrom(p.addr(flag, cmp.Or(host, "0.0.0.0")), uint16(number)).String()
}
