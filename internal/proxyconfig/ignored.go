package proxyconfig

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	netutils "k8s.io/utils/net"
)

// This file names the settings that are accepted and have no effect. It leaves out
// those that have kube-proxy's default, since kubeadm and kube-proxy write every field.

// Ignored returns a warning for each group of such settings. idleFlags are the flags that were given and
// mean nothing, and byFlag says that the settings came from flags and not from a file.
func Ignored(c *kubeproxy.KubeProxyConfiguration, idleFlags []string, byFlag bool) (warnings []string) {
	warn := func(text string, names []string) {
		if len(names) > 0 {
			warnings = append(warnings, text+strings.Join(names, ", "))
		}
	}
	warn("These settings of kube-proxy mean nothing to Switchyard, and are ignored: ", slices.Concat(idleFlags, idleFields(c), idleGates(c)))
	warn(fmt.Sprintf("These settings belong to another mode, and are ignored in %s mode: ", cmp.Or(c.Mode, IPTables)), ofOtherModes(c, byFlag))
	return append(warnings, overruled(c)...)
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
		if gate != ExternalIPsGate {
			names = append(names, fmt.Sprintf("the feature gate %s=%t", gate, c.FeatureGates[gate]))
		}
	}
	return names
}

// ofOtherModes names the settings that a change of mode leaves behind, and the
// field that takes the place of each. A value that is in effect anyway is not named.
func ofOtherModes(p *kubeproxy.KubeProxyConfiguration, byFlag bool) (names []string) {
	a, d := InEffect(p), OfMode{MasqueradeBit: defaultMasqueradeBit, SyncPeriod: defaultSyncPeriod}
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

	section, periods := "iptables", IPTables
	if p.Mode == IPVS || p.Mode == NFTables {
		periods = p.Mode
	}
	if p.Mode == NFTables {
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
	if p.Mode != IPVS {
		check("ipvs.scheduler", "--ipvs-scheduler", "", cmp.Or(p.IPVS.Scheduler, "rr"), "rr")
		check("ipvs.strictARP", "--ipvs-strict-arp", "", p.IPVS.StrictARP, false)
		check("ipvs.tcpTimeout", "--ipvs-tcp-timeout", "", p.IPVS.TCPTimeout.Duration, time.Duration(0))
		check("ipvs.tcpFinTimeout", "--ipvs-tcpfin-timeout", "", p.IPVS.TCPFinTimeout.Duration, time.Duration(0))
		check("ipvs.udpTimeout", "--ipvs-udp-timeout", "", p.IPVS.UDPTimeout.Duration, time.Duration(0))
	}
	return names
}

// overruled has a warning for each setting that another one leaves without effect.
func overruled(c *kubeproxy.KubeProxyConfiguration) (warnings []string) {
	check := func(ignored bool, name, because string) {
		if ignored {
			warnings = append(warnings, name+" is ignored, because "+because)
		}
	}
	detectBy := cmp.Or(c.DetectLocalMode, "ClusterCIDR")
	detector := "detectLocalMode is " + string(detectBy)
	check(detectBy != "ClusterCIDR" && c.ClusterCIDR != "", "clusterCIDR (--cluster-cidr)", detector)
	check(detectBy != "BridgeInterface" && c.DetectLocal.BridgeInterface != "", "detectLocal.bridgeInterface (--pod-bridge-interface)", detector)
	check(detectBy != "InterfaceNamePrefix" && c.DetectLocal.InterfaceNamePrefix != "",
		"detectLocal.interfaceNamePrefix (--pod-interface-name-prefix)", detector)
	check(*c.Conntrack.MaxPerCore == 0 && *c.Conntrack.Min != 0 && *c.Conntrack.Min != defaultConntrackMin,
		"conntrack.min (--conntrack-min)", "conntrack.maxPerCore is 0")
	loopback := slices.ContainsFunc(c.NodePortAddresses, func(entry string) bool {
		_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(entry))
		return entry == "localhost" || (err == nil && network.IP.IsLoopback())
	})
	check(loopback && (cmp.Or(c.Mode, IPTables) != IPTables || !*c.IPTables.LocalhostNodePorts),
		"localhost in nodePortAddresses (--nodeport-addresses)", "NodePorts answer there only in iptables mode, with iptables.localhostNodePorts")
	return warnings
}
