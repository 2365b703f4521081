//go:build integration

package smoke

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestHealthFailsOnceAChangeHasWaitedTwoSyncPeriods(t *testing.T) {
	const syncPeriod = 1500 * time.Millisecond
	s := newStage(t, harness.Manifests)
	service := objects.NewService("web")
	s.Apply(service.BackedBy(s.a)...)
	s.start(fmt.Sprint("--iptables-sync-period=", syncPeriod))
	s.fleet.AwaitState("node-a", pb.NodeState_NODE_STATE_IN_SYNC)
	s.awaitProbe("/healthz", http.StatusOK)

	s.must(s.nodeA.IPTables().FailRestore())
	changed := time.Now()
	s.Apply(service.BackedBy(s.b)...)
	s.awaitProbe("/livez", http.StatusServiceUnavailable)
	if waited := time.Since(changed); waited < 2*syncPeriod {
		t.Errorf("/livez failed after only %s", waited)
	}
	s.awaitProbe("/healthz", http.StatusServiceUnavailable)
	status := s.fleet.AwaitNode("node-a", func(status *pb.NodeStatus) bool { return !status.GetHealthy() })
	if status.GetState() != pb.NodeState_NODE_STATE_FAILING || !strings.Contains(status.GetError(), "failure injected") ||
		status.GetLag().AsDuration() < 2*syncPeriod {
		t.Errorf("the fleet view does not explain the failure: %v", status)
	}
	s.expectNow(service, harness.Reaches(s.a))

	s.must(s.nodeA.IPTables().Heal())
	s.awaitProbe("/livez", http.StatusOK)
	s.awaitProbe("/healthz", http.StatusOK)
	s.expectNow(service, harness.Reaches(s.b))
	if status := s.fleet.AwaitState("node-a", pb.NodeState_NODE_STATE_IN_SYNC); !status.GetHealthy() || status.GetError() != "" {
		t.Errorf("after recovery: %v", status)
	}
}

func TestMetricsFollowAChange(t *testing.T) {
	s := newStage(t, harness.APIServer)
	s.start()
	s.fleet.AwaitState("node-a", pb.NodeState_NODE_STATE_IN_SYNC)
	if mode, err := s.nodeA.GetOK(t.Context(), fmt.Sprintf("http://127.0.0.1:%d/proxyMode", proxy.MetricsPort)); err != nil || mode != "iptables" {
		t.Errorf("/proxyMode: %q, %v", mode, err)
	}

	agent, replica, ipv4 := harness.AgentMetrics(t, s.nodeA), harness.ReplicaMetrics(t, s.replica), []string{"ip_family=IPv4"}
	series := []struct {
		page   harness.Metrics
		name   string
		labels []string
		rise   float64
	}{
		{agent, "kubeproxy_sync_proxy_rules_service_changes_total", nil, 1},
		{agent, "kubeproxy_sync_proxy_rules_endpoint_changes_total", nil, 1},
		{agent, "kubeproxy_sync_proxy_rules_duration_seconds", ipv4, 1},
		{agent, "kubeproxy_sync_proxy_rules_last_timestamp_seconds", ipv4, 0.001},
		{agent, "kubeproxy_sync_proxy_rules_iptables_total", append(ipv4, "table=nat"), 2},
		{agent, "kubeproxy_network_programming_duration_seconds", ipv4, 1},
		{replica, "switchyard_services", nil, 1},
		{replica, "switchyard_revisions_total", nil, 1},
		{replica, "switchyard_sent_bytes_total", nil, 50},
	}
	var before []float64
	for _, m := range series {
		before = append(before, m.page.Value(m.name, m.labels...))
	}
	service := objects.NewService("web").Families(lab.IPv4)
	s.Apply(service)
	s.expect(service, harness.Refused) // a slice that comes before its Service changes nothing, and is not timed
	slice := service.Slice("main", lab.IPv4, objects.Ready(s.a), objects.Ready(s.b))
	slice.Annotations = map[string]string{"endpoints.kubernetes.io/last-change-trigger-time": time.Now().Format(time.RFC3339Nano)}
	s.Apply(slice)
	for i, m := range series {
		m.page.AwaitAtLeast(before[i]+m.rise, m.name, m.labels...)
	}
}

func TestAnAgentForwardsBeforeItsNodeExists(t *testing.T) {
	s := newStage(t, harness.APIServer)
	s.Delete(objects.Node(s.nodeA, ""))
	zoned, local := objects.NewService("zoned"), objects.NewService("local").InternalLocal()
	s.Apply(zoned.Backed(objects.Ready(s.a).ForZones("west"), objects.Ready(s.b).ForZones("east"))...)
	s.Apply(local.BackedBy(s.a, s.b)...)
	s.start()
	s.expect(zoned, harness.Reaches(s.a, s.b))
	s.expect(local, harness.Reaches(s.a))
	s.fleet.AwaitState("node-a", pb.NodeState_NODE_STATE_IN_SYNC)
	s.awaitProbe("/livez", http.StatusOK)
	s.awaitProbe("/healthz", http.StatusServiceUnavailable) // load balancers should stay away

	s.Apply(objects.Node(s.nodeA, "east"))
	s.awaitProbe("/healthz", http.StatusOK)
	s.expect(zoned, harness.Reaches(s.b))
}
