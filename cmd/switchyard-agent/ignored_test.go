package main

import (
	"strings"
	"testing"
)

func TestSettingsWithoutEffectAreNamed(t *testing.T) {
	const (
		iptables = "iptables: {masqueradeAll: true, masqueradeBit: 20, syncPeriod: 1m, minSyncPeriod: 5s}\n"
		nftables = "nftables: {masqueradeAll: true, masqueradeBit: 0, syncPeriod: 2m, minSyncPeriod: 6s}\n"
		ipvs     = "ipvs: {syncPeriod: 3m, minSyncPeriod: 7s, scheduler: lc, strictARP: true, tcpTimeout: 1s, tcpFinTimeout: 2s, udpTimeout: 3s}\n"

		ofIPTables = "iptables.syncPeriod=1m0s iptables.minSyncPeriod=5s"
		ofNFTables = "nftables.masqueradeAll=true nftables.masqueradeBit=0 nftables.syncPeriod=2m0s nftables.minSyncPeriod=6s"
		ofIPVS     = "ipvs.syncPeriod=3m0s ipvs.minSyncPeriod=7s ipvs.scheduler=lc ipvs.strictARP ipvs.tcpTimeout ipvs.tcpFinTimeout ipvs.udpTimeout"
	)
	for _, c := range []struct{ line, fields, want string }{
		{"", "mode: nftables\n" + iptables, ofIPTables + " iptables.masqueradeAll=true iptables.masqueradeBit=20 nftables.masqueradeAll nftables.masqueradeBit"},
		{"", "mode: ipvs\n" + iptables, ofIPTables},
		{"", "mode: iptables\n" + nftables, ofNFTables},
		{"", "mode: ipvs\n" + nftables, ofNFTables},
		{"", "mode: iptables\n" + ipvs, ofIPVS},
		{"", "mode: nftables\n" + ipvs, ofIPVS},
		{"--proxy-mode=nftables --iptables-masquerade-bit=20 --ipvs-strict-arp", "", "--iptables-masquerade-bit=20 nftables.masqueradeBit --ipvs-strict-arp"},
		{"--proxy-mode=ipvs --iptables-sync-period=1m", "", "--iptables-sync-period=1m0s"},
		{"--feature-gates=One=true --feature-gates=KubeProxyIPVS=false", "featureGates: {Two: false}", "One=true KubeProxyIPVS=false Two=false"},
		{"--proxy-mode=nftables --nodeport-addresses=primary,localhost --feature-gates=KubeProxyNFTablesLocalhostNodePorts=true", "",
			"--nodeport-addresses KubeProxyNFTablesLocalhostNodePorts"},
		{"--detect-local-mode=NodeCIDR --cluster-cidr=10.0.0.0/8 --pod-bridge-interface=br0 --pod-interface-name-prefix=veth", "",
			"--cluster-cidr --pod-bridge-interface --pod-interface-name-prefix"},
		{"--conntrack-max-per-core=0 --conntrack-min=5 --healthz-port=1", "", "--conntrack-min --healthz-port"},
		{"", "logging: {flushFrequency: 1s, options: {json: {infoBufferSize: 1Ki}}}", "logging.flushFrequency logging.options"},
	} {
		warnings := strings.Join(mustResolve(t, c.line, fileWith(c.fields)).warnings, "\n")
		for want := range strings.FieldsSeq(c.want) {
			if !strings.Contains(warnings, want) {
				t.Errorf("%q with the fields %q does not name %s in %q", c.line, c.fields, want, warnings)
			}
		}
	}
}

func TestSettingsThatHaveTheirEffectAreNotNamed(t *testing.T) {
	for _, c := range []struct{ line, fields string }{
		{"", "mode: nftables\niptables: {masqueradeAll: true, masqueradeBit: 20, syncPeriod: 1m}\nnftables: {masqueradeAll: true, masqueradeBit: 20, syncPeriod: 1m}"},
		{"", "mode: nftables\nnftables: {masqueradeAll: true, masqueradeBit: 20}\niptables: {minSyncPeriod: 1s, localhostNodePorts: false}"},
		{"", "mode: ipvs\niptables: {masqueradeAll: true, masqueradeBit: 20}\nipvs: {scheduler: lc, syncPeriod: 1m}"},
		{"", "ipvs: {excludeCIDRs: [10.0.0.0/8], scheduler: rr}\nnodePortAddresses: [localhost]"},
		{"--proxy-mode=nftables --masquerade-all --iptables-sync-period=1m --nodeport-addresses=all", ""},
		{"--metrics-bind-address=0.0.0.0 --metrics-port=1 --healthz-port=0 --feature-gates=AllowServiceExternalIPs=false", ""},
	} {
		if warnings := mustResolve(t, c.line, fileWith(c.fields)).warnings; len(warnings) > 0 {
			t.Errorf("%q with the fields %q warns %q", c.line, c.fields, warnings)
		}
	}
}

func TestExternalIPsAreOffIfTheFlagOrTheFileSaysSo(t *testing.T) {
	const flag, field = "--feature-gates=AllowServiceExternalIPs=", "featureGates:\n  AllowServiceExternalIPs: "
	for _, c := range []struct {
		line, fields string
		off          bool
	}{
		{"", "", false},
		{flag + "true", "", false},
		{"", field + "true", false},
		{flag + "false", "", true},
		{"", field + "false", true},
		{flag + "false", "mode: ipvs", true},
		{flag + "false", field + "true", true},
		{flag + "true", field + "false", true},
	} {
		if got := mustResolve(t, c.line, fileWith(c.fields)).agent.IgnoreExternalIPs; got != c.off {
			t.Errorf("%q with the fields %q gives %t", c.line, c.fields, got)
		}
	}
}

// fileWith returns no file for no fields.
func fileWith(fields string) string {
	if fields == "" {
		return ""
	}
	return head + fields
}
