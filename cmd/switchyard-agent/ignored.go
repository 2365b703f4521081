package main

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/switchyard-proxy/switchyard/dataplane"
)

// This file names the settings that are accepted and have no effect. It leaves out
// those that have kube-proxy's default, since kubeadm and kube-proxy write every field.

// ignored returns the warnings. The settings must have been translated.
func (s *settings) ignored(o *options) (warnings []string) {
	warn := func(text string, names []string) {
		if len(names) > 0 {
			warnings = append(warnings, text+strings.Join(names, ", "))
		}
	}
	warn("These settings of kube-proxy mean nothing to Switchyard, and are ignored: ", slices.Concat(s.idleFlags(o), idleFields(s.proxy), idleGates(s.proxy)))
	warn(fmt.Sprintf("These settings belong to another mode, and are ignored in %s mode: ", s.agent.Mode), s.ofOtherModes(o.configFile == ""))
	return append(warnings, s.overruled()...)
}

func (s *settings) idleFlags(o *options) (names []string) {
	o.idle.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			names = append(names, "--"+flag.Name)
		}
	})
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

func idleFields(c *kubeproxy.KubeProxyConfiguration) (names []string) {
	client, text, json := c.ClientConnection, c.Logging.Options.Text, c.Logging.Options.JSON
	flush := c.Logging.FlushFrequency.Duration.Duration
	for name, set := range map[string]bool{
		"clientConnection.qps":                client.QPS != 0 && client.QPS != 5,
		"clientConnection.burst":              client.Burst != 0 && client.Burst != 10,
		"clientConnection.contentType":        client.ContentType != "" && client.ContentType != "application/vnd.kubernetes.protobuf",
		"clientConnection.acceptContentTypes": client.AcceptContentTypes != "",
		"configSyncPeriod":                    c.ConfigSyncPeriod.Duration != 0 && c.ConfigSyncPeriod.Duration != 15*time.Minute,
		"logging.flushFrequency":              flush != 0 && flush != 5*time.Second,
		"logging.vmodule":                     len(c.Logging.VModule) > 0,
		"logging.options":                     text.SplitStream || json.SplitStream || !text.InfoBufferSize.IsZero() || !json.InfoBufferSize.IsZero(),
		"portRange":                           c.PortRange != "",
		"showHiddenMetricsForVersion":         c.ShowHiddenMetricsForVersion != "",
		"windowsRunAsService":                 c.WindowsRunAsService,
		"winkernel":                           c.Winkernel != kubeproxy.KubeProxyWinkernelConfiguration{},
	} {
		if set {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func idleGates(c *kubeproxy.KubeProxyConfiguration) (names []string) {
	for _, gate := range slices.Sorted(maps.Keys(c.FeatureGates)) {
		if gate != externalIPsGate {
			names = append(names, fmt.Sprintf("the feature gate %s=%t", gate, c.FeatureGates[gate]))
		}
	}
	return names
}

// ofOtherModes names the settings that a change of mode leaves behind, and the
// field that takes the place of each. A value that is in effect anyway is not named.
func (s *settings) ofOtherModes(byFlag bool) (names []string) {
	a, p, d := s.agent, s.proxy, dataplane.DefaultConfig()
	// kube-proxy's default differs from ours, and is in the files that it writes.
	const theirMinSyncPeriod = time.Second
	check := func(field, flag, instead string, value any, harmless ...any) {
		name := field
		if byFlag {
			name = flag
		}
		if name == "" || slices.Contains(harmless, value) {
			return
		}
		if instead != "" {
			instead = " (this mode reads the field " + instead + ")"
		}
		names = append(names, fmt.Sprintf("%s=%v%s", name, value, instead))
	}

	// IPVS mode masquerades by the section of iptables. Auto mode reads only that section, whichever mode it chooses.
	section, periods := "iptables", a.Mode
	if a.Mode == dataplane.Auto {
		periods = dataplane.IPTables
	}
	if a.Mode == dataplane.NFTables {
		section = "nftables"
	}
	check("iptables.masqueradeAll", "--masquerade-all", section+".masqueradeAll", p.IPTables.MasqueradeAll, a.MasqueradeAll, false)
	check("nftables.masqueradeAll", "", section+".masqueradeAll", p.NFTables.MasqueradeAll, a.MasqueradeAll, false)
	check("iptables.masqueradeBit", "--iptables-masquerade-bit", section+".masqueradeBit", int(*p.IPTables.MasqueradeBit), a.MasqueradeBit, d.MasqueradeBit)
	check("nftables.masqueradeBit", "", section+".masqueradeBit", int(*p.NFTables.MasqueradeBit), a.MasqueradeBit, d.MasqueradeBit)

	sync, minSync := string(periods)+".syncPeriod", string(periods)+".minSyncPeriod"
	check("iptables.syncPeriod", "--iptables-sync-period", sync, p.IPTables.SyncPeriod.Duration, a.SyncPeriod, d.SyncPeriod)
	check("ipvs.syncPeriod", "--ipvs-sync-period", sync, p.IPVS.SyncPeriod.Duration, a.SyncPeriod, d.SyncPeriod)
	check("nftables.syncPeriod", "", sync, p.NFTables.SyncPeriod.Duration, a.SyncPeriod, d.SyncPeriod)
	usual := []any{a.MinSyncPeriod, d.MinSyncPeriod, theirMinSyncPeriod}
	check("iptables.minSyncPeriod", "--iptables-min-sync-period", minSync, p.IPTables.MinSyncPeriod.Duration, usual...)
	check("ipvs.minSyncPeriod", "--ipvs-min-sync-period", minSync, p.IPVS.MinSyncPeriod.Duration, usual...)
	check("nftables.minSyncPeriod", "", minSync, p.NFTables.MinSyncPeriod.Duration, usual...)

	// ipvs.excludeCIDRs counts in every mode, when kube-proxy's virtual servers are removed.
	if a.Mode != dataplane.IPVS {
		check("ipvs.scheduler", "--ipvs-scheduler", "", cmp.Or(p.IPVS.Scheduler, "rr"), "rr")
		check("ipvs.strictARP", "--ipvs-strict-arp", "", p.IPVS.StrictARP, false)
		check("ipvs.tcpTimeout", "--ipvs-tcp-timeout", "", p.IPVS.TCPTimeout.Duration, d.IPVS.TCPTimeout)
		check("ipvs.tcpFinTimeout", "--ipvs-tcpfin-timeout", "", p.IPVS.TCPFinTimeout.Duration, d.IPVS.TCPFinTimeout)
		check("ipvs.udpTimeout", "--ipvs-udp-timeout", "", p.IPVS.UDPTimeout.Duration, d.IPVS.UDPTimeout)
	}
	return names
}

// overruled has a warning for each setting that another one leaves without effect.
func (s *settings) overruled() (warnings []string) {
	a, p := s.agent, s.proxy
	check := func(ignored bool, name, because string) {
		if ignored {
			warnings = append(warnings, name+" is ignored, because "+because)
		}
	}
	detector := "detectLocalMode is " + string(a.DetectLocal)
	check(a.DetectLocal != dataplane.ClusterCIDR && len(a.ClusterCIDRs) > 0, "clusterCIDR (--cluster-cidr)", detector)
	check(a.DetectLocal != dataplane.BridgeInterface && p.DetectLocal.BridgeInterface != "",
		"detectLocal.bridgeInterface (--pod-bridge-interface)", detector)
	check(a.DetectLocal != dataplane.InterfaceNamePrefix && p.DetectLocal.InterfaceNamePrefix != "",
		"detectLocal.interfaceNamePrefix (--pod-interface-name-prefix)", detector)
	check(a.Conntrack.MaxPerCore == 0 && a.Conntrack.Min != 0 && a.Conntrack.Min != dataplane.DefaultConfig().Conntrack.Min,
		"conntrack.min (--conntrack-min)", "conntrack.maxPerCore is 0")
	loopback := slices.ContainsFunc(a.NodePortCIDRs, func(p netip.Prefix) bool { return p.Addr().IsLoopback() })
	check(loopback && (a.Mode != dataplane.IPTables || !a.IPTables.LocalhostNodePorts),
		"localhost in nodePortAddresses (--nodeport-addresses)", "NodePorts answer there only in iptables mode, with iptables.localhostNodePorts")
	return warnings
}
