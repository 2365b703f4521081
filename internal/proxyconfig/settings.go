// Package proxyconfig reads kube-proxy's settings, as a file or as flags, and names those
// that have no effect in Switchyard. The agent takes its own settings this way, and
// `switchyard check` those of the kube-proxy that it is to replace. It builds on every system.
package proxyconfig

import (
	"cmp"
	"net/netip"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
)

// The modes.
const (
	Auto     kubeproxy.ProxyMode = "auto"
	IPTables kubeproxy.ProxyMode = "iptables"
	IPVS     kubeproxy.ProxyMode = "ipvs"
	NFTables kubeproxy.ProxyMode = "nftables"
)

// NFTablesKernel is the oldest Linux that can run nftables mode.
var NFTablesKernel = version.MustParseGeneric("5.13")

// ExternalIPsGate is the one feature gate of kube-proxy's that has an effect.
const ExternalIPsGate = "AllowServiceExternalIPs"

// The defaults that the other settings are judged against.
const (
	defaultMasqueradeBit = 14
	defaultSyncPeriod    = 30 * time.Second
	defaultConntrackMin  = 131072
)

// SetDefaults fills in what a file leaves empty, as kubeadm's leaves nearly everything.
func SetDefaults(c *kubeproxy.KubeProxyConfiguration) {
	c.TypeMeta = fileType
	c.Mode = cmp.Or(c.Mode, IPTables)
	c.DetectLocalMode = cmp.Or(c.DetectLocalMode, "ClusterCIDR")
	c.BindAddress = cmp.Or(c.BindAddress, "0.0.0.0")
	healthz, metrics := "0.0.0.0:10256", "127.0.0.1:10249"
	if addr, _ := netip.ParseAddr(c.BindAddress); addr.Is6() {
		healthz, metrics = "[::]:10256", "[::1]:10249"
	}
	c.HealthzBindAddress, c.MetricsBindAddress = cmp.Or(c.HealthzBindAddress, healthz), cmp.Or(c.MetricsBindAddress, metrics)
	c.OOMScoreAdj = cmp.Or(c.OOMScoreAdj, new(int32(-999)))
	c.Logging.Format = cmp.Or(c.Logging.Format, "text")

	c.IPTables.MasqueradeBit = cmp.Or(c.IPTables.MasqueradeBit, new(int32(defaultMasqueradeBit)))
	c.NFTables.MasqueradeBit = cmp.Or(c.NFTables.MasqueradeBit, new(int32(defaultMasqueradeBit)))
	c.IPTables.LocalhostNodePorts = cmp.Or(c.IPTables.LocalhostNodePorts, new(true))
	for _, period := range []*metav1.Duration{&c.IPTables.SyncPeriod, &c.IPVS.SyncPeriod, &c.NFTables.SyncPeriod} {
		period.Duration = cmp.Or(period.Duration, defaultSyncPeriod)
	}
	c.Conntrack.MaxPerCore = cmp.Or(c.Conntrack.MaxPerCore, new(int32(32768)))
	c.Conntrack.Min = cmp.Or(c.Conntrack.Min, new(int32(defaultConntrackMin)))
	c.Conntrack.TCPEstablishedTimeout = cmp.Or(c.Conntrack.TCPEstablishedTimeout, &metav1.Duration{Duration: 24 * time.Hour})
	c.Conntrack.TCPCloseWaitTimeout = cmp.Or(c.Conntrack.TCPCloseWaitTimeout, &metav1.Duration{Duration: time.Hour})
}

// OfMode is the settings that each mode reads from a section of its own.
type OfMode struct {
	MasqueradeAll             bool
	MasqueradeBit             int
	SyncPeriod, MinSyncPeriod time.Duration
}

// InEffect returns those that the configured mode reads. IPVS mode masquerades by the section
// of iptables. Auto mode reads only that section, whichever mode it chooses.
func InEffect(c *kubeproxy.KubeProxyConfiguration) OfMode {
	m := OfMode{c.IPTables.MasqueradeAll, int(*c.IPTables.MasqueradeBit), c.IPTables.SyncPeriod.Duration, c.IPTables.MinSyncPeriod.Duration}
	switch c.Mode {
	case IPVS:
		m.SyncPeriod, m.MinSyncPeriod = c.IPVS.SyncPeriod.Duration, c.IPVS.MinSyncPeriod.Duration
	case NFTables:
		m = OfMode{c.NFTables.MasqueradeAll, int(*c.NFTables.MasqueradeBit), c.NFTables.SyncPeriod.Duration, c.NFTables.MinSyncPeriod.Duration}
	}
	return m
}
