// Package dataplane runs Switchyard's agent, which keeps one node's kernel in
// step with the view that the control plane streams to it.
//
// This package only holds the settings and connects the parts, which are under
// internal. A change passes through them in this order: stream receives it,
// desired queues it for each IP family, reconcile stages it, and the back end that
// modes has opened writes it to the kernel.
package dataplane

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/drain"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
)

// Mode is the kernel facility that forwards packets.
type Mode string

// The modes.
const (
	IPTables Mode = "iptables"
	IPVS     Mode = "ipvs"
	NFTables Mode = "nftables"
	// Auto is NFTables where the kernel can run that, and IPTables elsewhere.
	Auto Mode = "auto"
)

// DetectLocal is a way of telling that a packet comes from a pod.
type DetectLocal string

// The ways of telling, which have kube-proxy's names.
const (
	// ClusterCIDR looks for the source in Config.ClusterCIDRs.
	ClusterCIDR DetectLocal = "ClusterCIDR"
	// NodeCIDR looks for the source in the Node's own pod range.
	NodeCIDR DetectLocal = "NodeCIDR"
	// BridgeInterface looks for arrival on the interface Config.PodInterface.
	BridgeInterface DetectLocal = "BridgeInterface"
	// InterfaceNamePrefix looks for arrival on any interface whose name starts with it.
	InterfaceNamePrefix DetectLocal = "InterfaceNamePrefix"
)

// Task is what Run does.
type Task int

const (
	// Forward runs the agent.
	Forward Task = iota
	// InitOnly checks the host, makes the settings that need full privileges, and returns.
	InitOnly
	// Cleanup removes Switchyard's objects of every mode, and the checkpoint, and returns.
	Cleanup
	// Shadow follows the control plane and changes nothing on the node. It compares
	// kube-proxy's rules with its view when asked, and serves only StatusAddress.
	Shadow
)

// Config says how to run an agent. Start from DefaultConfig.
type Config struct {
	Task Task
	// AwaitKubeProxy makes Cleanup wait until a running kube-proxy has written its
	// rules. If the context ends first, Run removes nothing and returns an error.
	AwaitKubeProxy bool
	// Node is the name of this machine's Node.
	Node string
	// ControlPlane has the addresses of replicas. If there are none, they are discovered.
	ControlPlane []string
	// ControlPlaneService is the replicas' Service, as namespace/name.
	ControlPlaneService string
	// Master and Kubeconfig name the API server at which they are discovered. With
	// no kubeconfig, the pod's own credentials are used.
	Master, Kubeconfig string
	// TokenFile holds the token that proves which node this is, and CAFile the CAs
	// that sign replicas. Both are read for each connection. While CAFile is
	// missing, the CAs are read from the API server.
	TokenFile, CAFile string
	// Insecure turns off TLS and authentication.
	Insecure bool
	// StateDir is the folder for the checkpoint.
	StateDir string
	// HostRoot is where the host's /usr and /etc/cni/net.d can be read, for `switchyard check`.
	HostRoot string

	Mode Mode
	// NodeIP, if it is a specific address, replaces the Node's own of its family.
	// If it is IPv6 at all, the agent can do without IPv4.
	NodeIP netip.Addr

	// MasqueradeAll rewrites the source of all ClusterIP traffic.
	MasqueradeAll bool
	// MasqueradeBit is the bit of the packet mark that asks for that.
	MasqueradeBit int
	DetectLocal   DetectLocal
	// ClusterCIDRs are the ranges of all pods, at most one for each family.
	ClusterCIDRs []netip.Prefix
	PodInterface string

	// NodePortCIDRs limit NodePorts to the host's addresses within them, and
	// NodePortsOnPrimary to the node's own IPs. With neither, NodePorts answer on
	// every address, except that nftables mode then takes the node's own IPs.
	NodePortCIDRs      []netip.Prefix
	NodePortsOnPrimary bool

	// IgnoreExternalIPs leaves Services' external IPs unforwarded, as kube-proxy
	// does with AllowServiceExternalIPs=false. Load-balancer IPs are not affected.
	IgnoreExternalIPs bool

	// SyncPeriod is the least time between audits of the kernel. A change that has
	// waited for twice as long makes the node unhealthy.
	SyncPeriod time.Duration
	// MinSyncPeriod is a pause after each write.
	MinSyncPeriod time.Duration
	// RepairDrift has the agent look for changes that others make to its rules, and undo them.
	RepairDrift bool

	// DrainPort, if set, is the port at which pods' preStop hooks are held until no node
	// sends to them, for at most DrainTimeout.
	DrainPort    uint16
	DrainTimeout time.Duration

	IPTables  IPTablesConfig
	IPVS      IPVSConfig
	Conntrack ConntrackConfig

	// HealthzAddress serves /healthz and /livez, and MetricsAddress /metrics and
	// the agent's other pages. Either may be empty, for no server.
	HealthzAddress, MetricsAddress string
	// StatusAddress, if set, serves /readyz, /metrics and a bare /healthz once more,
	// on a port that kube-proxy does not hold during a migration.
	StatusAddress string
	// BindHardFail makes Run fail if it cannot bind them, where it would retry.
	BindHardFail bool

	// Pages, if set, serves the paths at MetricsAddress that the agent does not.
	Pages http.Handler

	// Logger gets the logs; nil discards them.
	Logger *zap.Logger
}

// IPTablesConfig has the settings of iptables mode.
type IPTablesConfig struct {
	// Variant is nft, legacy, or auto for the one that the host uses. IPVS mode obeys it too.
	Variant string
	// LocalhostNodePorts lets NodePorts answer on 127.0.0.1.
	LocalhostNodePorts bool
}

// IPVSConfig has the settings of IPVS mode.
type IPVSConfig struct {
	// Scheduler is the kernel's name for a way of picking endpoints; empty means rr.
	Scheduler string
	// StrictARP keeps the node from answering ARP for Services' addresses.
	StrictARP bool
	// ExcludeCIDRs are ranges in which virtual servers are never deleted.
	ExcludeCIDRs []netip.Prefix
	// The timeouts of the whole host's IPVS; zero leaves one alone.
	TCPTimeout, TCPFinTimeout, UDPTimeout time.Duration
	// DrainTimeout is how long connections get to end in IPVS, when another mode takes over from it.
	DrainTimeout time.Duration
}

// ConntrackConfig has settings of the host's connection tracking. A zero leaves
// the kernel's setting alone.
type ConntrackConfig struct {
	// The table is enlarged to MaxPerCore entries for each core, and at least Min.
	MaxPerCore, Min int

	TCPEstablishedTimeout, TCPCloseWaitTimeout time.Duration
	UDPTimeout, UDPStreamTimeout               time.Duration
	// TCPBeLiberal accepts packets outside the TCP window.
	TCPBeLiberal bool
}

// DefaultConfig returns kube-proxy's defaults, except that there is no pause between syncs.
func DefaultConfig() Config {
	host, _ := os.Hostname()
	return Config{
		Node:                strings.ToLower(strings.TrimSpace(host)),
		ControlPlaneService: trust.DefaultService,
		TokenFile:           trust.DefaultTokenFile,
		CAFile:              trust.DefaultCAFile,
		StateDir:            "/var/lib/switchyard",
		HostRoot:            "/",
		Mode:                IPTables,
		MasqueradeBit:       14,
		DetectLocal:         ClusterCIDR,
		SyncPeriod:          30 * time.Second,
		RepairDrift:         true,
		DrainTimeout:        15 * time.Second,
		IPTables:            IPTablesConfig{Variant: "auto", LocalhostNodePorts: true},
		IPVS:                IPVSConfig{DrainTimeout: 15 * time.Minute},
		Conntrack:           ConntrackConfig{MaxPerCore: 32768, Min: 131072, TCPEstablishedTimeout: 24 * time.Hour, TCPCloseWaitTimeout: time.Hour},
		HealthzAddress:      "0.0.0.0:10256",
		MetricsAddress:      "127.0.0.1:10249",
	}
}

// Check names the first setting that is wrong, by its flag. Run calls it too.
func (c *Config) Check() error {
	byInterface := c.DetectLocal == BridgeInterface || c.DetectLocal == InterfaceNamePrefix
	_, modeErr := modes.Lookup(string(c.Mode))
	switch {
	case !validNodeName(c.Node):
		return fmt.Errorf("%q is not the name of a Node: pass --hostname-override", c.Node)
	case modeErr != nil && c.Mode != Auto:
		return modeErr
	case !slices.Contains([]string{"auto", "nft", "legacy"}, c.IPTables.Variant):
		return fmt.Errorf("--iptables-variant is %q, and must be auto, nft or legacy", c.IPTables.Variant)
	case c.MasqueradeBit < 0 || c.MasqueradeBit > 31:
		return fmt.Errorf("--iptables-masquerade-bit is %d, and must be from 0 to 31", c.MasqueradeBit)
	case !byInterface && c.DetectLocal != ClusterCIDR && c.DetectLocal != NodeCIDR:
		return fmt.Errorf("--detect-local-mode is %q, and must be ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix", c.DetectLocal)
	case byInterface && !validInterfaceName(c.PodInterface, c.DetectLocal == InterfaceNamePrefix):
		return fmt.Errorf("--detect-local-mode=%s needs an interface name in --pod-bridge-interface or --pod-interface-name-prefix, and got %q",
			c.DetectLocal, c.PodInterface)
	case len(c.ClusterCIDRs) > 2 || (len(c.ClusterCIDRs) == 2 && c.ClusterCIDRs[0].Addr().Is4() == c.ClusterCIDRs[1].Addr().Is4()):
		return errors.New("--cluster-cidr takes at most one range for each IP family")
	case c.SyncPeriod <= 0 || c.MinSyncPeriod < 0 || c.MinSyncPeriod > c.SyncPeriod:
		return fmt.Errorf("--*-sync-period is %s and --*-min-sync-period %s: the first must be above zero, and the second between zero and the first",
			c.SyncPeriod, c.MinSyncPeriod)
	case !state.Name(c.ControlPlaneService).Valid():
		return fmt.Errorf("--control-plane-service is %q, and must be NAMESPACE/NAME", c.ControlPlaneService)
	case min(c.Conntrack.MaxPerCore, c.Conntrack.Min) < 0 ||
		min(c.Conntrack.TCPEstablishedTimeout, c.Conntrack.TCPCloseWaitTimeout, c.Conntrack.UDPTimeout, c.Conntrack.UDPStreamTimeout) < 0:
		return errors.New("the --conntrack-* sizes and timeouts cannot be negative")
	case min(c.IPVS.TCPTimeout, c.IPVS.TCPFinTimeout, c.IPVS.UDPTimeout, c.IPVS.DrainTimeout) < 0:
		return errors.New("the --ipvs-* timeouts cannot be negative")
	case c.DrainPort != 0 && (c.DrainTimeout <= 0 || c.DrainTimeout > drain.MaxHold):
		return fmt.Errorf("--drain-timeout is %s, and must be above zero and at most %s", c.DrainTimeout, drain.MaxHold)
	case c.StateDir == "":
		return errors.New("--state-dir is empty")
	}
	if _, _, err := net.SplitHostPort(c.StatusAddress); c.StatusAddress != "" && err != nil {
		return fmt.Errorf("--status-bind-address: %w", err)
	}
	for _, address := range c.ControlPlane {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return fmt.Errorf("--control-plane: %w", err)
		}
	}
	return nil
}

const lowerAndDigits = "abcdefghijklmnopqrstuvwxyz0123456789"

func validNodeName(name string) bool {
	return name != "" && len(name) <= 253 && strings.Trim(name, lowerAndDigits+".-") == ""
}

// validInterfaceName is stricter than the kernel, because the name goes into rules.
func validInterfaceName(name string, isPrefix bool) bool {
	room := 15
	if isPrefix {
		room--
	}
	return name != "" && len(name) <= room && name[0] != '-' && strings.Trim(strings.ToLower(name), lowerAndDigits+"._-@") == ""
}
