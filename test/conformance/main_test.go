//go:build integration

package conformance

import (
	"flag"
	"runtime"
	"strconv"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

var options = harness.Flags()

func TestMain(m *testing.M) {
	// Groups mostly wait, so more can run at once than there are processors.
	if runtime.NumCPU() > 1 {
		_ = flag.Set("test.parallel", strconv.Itoa(harness.MaxShared))
	}
	netns.Main(m)
}

// Each group has nodes and a proxy of its own, and shares the rest of the cluster.
var groups = []struct {
	name string
	core bool // run with -short too
	run  func(*testing.T)
}{
	{"PacketTable", true, testPacketTable},
	{"Detectors", false, testDetectors},
	{"MasqueradeAll", false, testMasqueradeAll},
	{"MasqueradeBit", false, testMasqueradeBit},
	{"Inputs", false, testInputs},
	{"Lifecycle", true, testLifecycle},
	{"RestartWithoutSource", false, testRestartWithoutSource},
	{"Selection", true, testSelection},
	{"Hints", false, testHints},
	{"Balancing", false, testBalancing},
	{"Affinity", true, testAffinity},
	{"AffinityTimeout", false, testAffinityTimeout},
	{"SourceRanges", true, testSourceRanges},
	{"SourceRangesAmongOtherRules", false, testSourceRangesAmongOtherRules},
	{"OneWayFlowsFollowSourceRanges", false, testOneWayFlowsFollowSourceRanges},
	{"HairpinWithoutANodeName", false, testHairpinWithoutANodeName},
	{"CNIPlugins", false, testCNIPlugins},
	{"NodePortAddresses", false, testNodePortAddresses},
	{"DeletedNode", false, testDeletedNode},
	{"LoopbackGuard", false, testLoopbackGuard},
	{"HostFirewall", false, testHostFirewall},
	{"InvalidPackets", false, testInvalidPackets},
	{"UndefinedPortsAndAddresses", false, testUndefinedPortsAndAddresses},
	{"UDPFlowsFollowEndpoints", true, testUDPFlowsFollowEndpoints},
	{"UDPFlowsThatStay", false, testUDPFlowsThatStay},
	{"UDPFlowsToLocalAddresses", false, testUDPFlowsToLocalAddresses},
	{"UnansweredConnections", true, testUnansweredConnections},
	{"ProxyHealth", false, testProxyHealth},
	{"StuckProxy", false, testStuckProxy},
	{"MetricsPort", false, testMetricsPort},
	{"HealthCheckNodePort", true, testHealthCheckNodePort},
	{"TakenPorts", false, testTakenPorts},
	{"Conflicts", false, testConflicts},
	{"ConflictsWithoutEndpoints", false, testConflictsWithoutEndpoints},
	{"ClaimOnTheAPIServer", false, testClaimOnTheAPIServer},
	{"ClaimOnAReplica", false, testClaimOnAReplica},
}

// needs says which groups exist only in some runs.
var needs = map[string]func() bool{
	"StuckProxy":          iptables, // only there can the lab block writes
	"ClaimOnTheAPIServer": hasAPIServer,
	"ClaimOnAReplica":     func() bool { return options.Proxy == harness.Switchyard },
	// In its other modes, kube-proxy's results depend on timing or on the order of a map.
	"UnansweredConnections":     func() bool { return options.Proxy == harness.Switchyard || !ipvs() },
	"ConflictsWithoutEndpoints": func() bool { return options.Proxy == harness.Switchyard || iptables() },
	// IPVS serves NodePorts only on the addresses of links.
	"UDPFlowsToLocalAddresses": func() bool { return !ipvs() },
	// IPVS remembers a client for as long as any closed connection of its lingers.
	"AffinityTimeout": func() bool { return !ipvs() },
}

func TestConformance(t *testing.T) {
	for _, group := range groups {
		if applies := needs[group.name]; (applies == nil || applies()) && (group.core || !testing.Short()) {
			t.Run(group.name, group.run)
		}
	}
}

func iptables() bool     { return options.Mode.ProxyMode() == "iptables" }
func nftables() bool     { return options.Mode == proxy.NFTables }
func ipvs() bool         { return options.Mode == proxy.IPVS }
func hasAPIServer() bool { return options.Source == harness.APIServer }

// onPurpose marks a deliberate difference, and gives each proxy its own result.
func onPurpose[T any](switchyard, kubeProxy T) T {
	return when(options.Proxy == harness.Switchyard, switchyard, kubeProxy)
}

func when[T any](condition bool, then, otherwise T) T {
	if condition {
		return then
	}
	return otherwise
}
