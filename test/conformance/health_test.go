//go:build integration

package conformance

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// object is a JSON object, in which anyTime stands for a recent RFC 3339 time.
type object = map[string]any

const anyTime = "<a time>"

func maskTimes(o object) {
	for key, value := range o {
		switch v := value.(type) {
		case object:
			maskTimes(v)
		case string:
			if at, err := time.Parse(time.RFC3339, v); err == nil && time.Since(at).Abs() < time.Hour {
				o[key] = anyTime
			}
		}
	}
}

// reply is an HTTP response with a JSON body.
type reply struct {
	Status  int
	Headers map[string]string // those that matter
	Body    object
}

func newReply(ok bool, body object) reply {
	return reply{
		Status:  when(ok, http.StatusOK, http.StatusServiceUnavailable),
		Headers: map[string]string{"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"},
		Body:    body,
	}
}

// wantReply waits until the client gets the reply.
func (s *stage) wantReply(name, method string, address netip.AddrPort, path string, want reply) {
	s.t.Helper()
	harness.Eventually(s.t, func() error {
		response, err := s.client.Request(s.t.Context(), method, "http://"+address.String()+path)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		got := reply{Status: response.Status, Headers: map[string]string{}}
		for header := range want.Headers {
			got.Headers[header] = response.Header.Get(header)
		}
		if err := json.Unmarshal([]byte(response.Body), &got.Body); err != nil {
			return fmt.Errorf("%s: the body %q: %w", name, response.Body, err)
		}
		maskTimes(got.Body)
		if diff := cmp.Diff(want, got); diff != "" {
			return fmt.Errorf("%s: %s %s%s (-want +got):\n%s", name, method, address, path, diff)
		}
		return nil
	})
}

// wantListening waits until the client's connections are accepted, or refused.
func (s *stage) wantListening(address netip.AddrPort, want bool) {
	s.t.Helper()
	harness.Eventually(s.t, func() error {
		conn, err := s.client.Connect(lab.Target{Protocol: lab.TCP, Address: address}, harness.Silence)
		if err != nil {
			return when(want, err, nil)
		}
		conn.Close()
		return when(want, nil, fmt.Errorf("something listens on %s", address))
	})
}

func (s *stage) wantProxyHealth(name, method string, healthy, eligible bool) {
	s.t.Helper()
	family := object{"lastUpdated": anyTime, "healthy": healthy}
	body := object{"lastUpdated": anyTime, "currentTime": anyTime, "healthy": healthy, "status": object{"IPv4": family, "IPv6": family}}
	s.wantReply(name, method, s.node.Addr(proxy.HealthPort), "/livez", newReply(healthy, body))
	body["nodeEligible"] = eligible
	s.wantReply(name, method, s.node.Addr(proxy.HealthPort), "/healthz", newReply(healthy && eligible, body))
}

func (s *stage) wantServiceHealth(name string, service *objects.Service, endpoints int, proxyHealthy bool) {
	s.t.Helper()
	want := newReply(endpoints > 0 && proxyHealthy, object{
		"service":        object{"namespace": service.Namespace, "name": service.Name},
		"localEndpoints": float64(endpoints), "serviceProxyHealthy": proxyHealthy,
	})
	want.Headers["X-Load-Balancing-Endpoint-Weight"] = strconv.Itoa(endpoints)
	for _, ip := range s.node.IP {
		s.wantReply(name, http.MethodGet, netip.AddrPortFrom(ip, uint16(service.Spec.HealthCheckNodePort)), "/any/path", want)
	}
}

func testProxyHealth(t *testing.T) {
	s := newStage(t)
	service := s.service().ExternalLocal()
	s.put(service.BackedBy(s.a1)...)
	s.start(clusterCIDR)
	s.wantProxyHealth("at first", http.MethodGet, true, true)
	s.wantProxyHealth("by any method", http.MethodPost, true, true)
	response, err := s.client.Request(t.Context(), http.MethodGet, "http://"+s.node.Addr(proxy.HealthPort).String()+"/other")
	if err != nil || response.Status != http.StatusNotFound {
		t.Errorf("another path: got %d, %v; want 404", response.Status, err)
	}

	node := objects.Node(s.node, "")
	node.Spec.Taints = []corev1.Taint{{Key: "ToBeDeletedByClusterAutoscaler", Value: "1", Effect: corev1.TaintEffectPreferNoSchedule}}
	s.Apply(node)
	s.wantProxyHealth("about to be scaled away", http.MethodGet, true, false)
	s.wantServiceHealth("a Service's check ignores that", service, 1, true)

	node.Spec.Unschedulable = true
	node.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionFalse}}
	node.Finalizers = []string{"example.com/hold"}
	s.Apply(node)
	s.wantProxyHealth("cordoned and not ready", http.MethodGet, true, true)

	if hasAPIServer() {
		s.Delete(node)
		t.Cleanup(func() {
			nodes, ctx := s.API.Client.CoreV1().Nodes(), context.Background()
			_, err := nodes.Patch(ctx, node.Name, "application/merge-patch+json", []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
			s.must(err)
		})
	} else {
		node.DeletionTimestamp = new(metav1.Now())
		s.Apply(node)
	}
	s.wantProxyHealth("being deleted", http.MethodGet, true, false)
}

func testStuckProxy(t *testing.T) {
	s := newStage(t)
	service := s.service().ExternalLocal()
	s.put(service.BackedBy(s.a1)...)
	s.start(clusterCIDR, "--iptables-sync-period=1s")
	s.wantServiceHealth("at first", service, 1, true)

	s.must(s.node.IPTables().FailRestore())
	s.Apply(service.BackedBy(s.a1, s.a2)...)
	s.wantProxyHealth("with a change unwritten", http.MethodGet, false, true)
	s.wantServiceHealth("with a change unwritten", service, 1, false)

	s.must(s.node.IPTables().Heal())
	s.wantProxyHealth("once writes work", http.MethodGet, true, true)
	s.wantServiceHealth("once writes work", service, 2, true)
	s.wantInside("once writes work", service, harness.Reaches(s.a1, s.a2))
	s.verify()
}

func testMetricsPort(t *testing.T) {
	s := newStage(t)
	s.start(clusterCIDR)
	root := "http://" + netip.AddrPortFrom(loopback[lab.IPv4], proxy.MetricsPort).String()
	for path, holds := range map[string]func(body string) bool{
		"/proxyMode": func(body string) bool { return body == options.Mode.ProxyMode() },
		"/healthz":   func(body string) bool { return body == "ok" },
		"/metrics": func(body string) bool {
			return strings.Contains(body, `kubeproxy_sync_proxy_rules_last_timestamp_seconds{ip_family="IPv4"}`)
		},
		"/configz": func(body string) bool {
			var config object
			return json.Unmarshal([]byte(body), &config) == nil && config["kubeproxy.config.k8s.io"] != nil
		},
	} {
		if body, err := s.node.GetOK(t.Context(), root+path); err != nil || !holds(body) {
			t.Errorf("%s: got %.200q, %v", path, body, err)
		}
	}
	if response, err := s.node.Request(t.Context(), http.MethodGet, root+"/debug/pprof/"); err != nil || response.Status != http.StatusNotFound {
		t.Errorf("profiles, which were not asked for: got %d, %v; want 404", response.Status, err)
	}
	s.want("from the network", s.client, harness.Refused, tcpAt(s.node.IP, proxy.MetricsPort)...)
	s.verify()
}

func testHealthCheckNodePort(t *testing.T) {
	s := newStage(t)
	s.start(clusterCIDR)
	// An endpoint counts once, however many ports it serves.
	service := s.service(tcpPort, udpPort).ExternalLocal()
	for _, step := range []struct {
		name      string
		endpoints endpoints
		want      int
	}{
		{"no endpoints", nil, 0},
		{"two local ones", endpoints{ready(s.a1), ready(s.a2), ready(s.b1)}, 2},
		{"only a remote one", endpoints{ready(s.b1)}, 0},
		{"one unready", endpoints{ready(s.a1), unready(s.a2)}, 1},
		{"only a draining one", endpoints{draining(s.a1), ready(s.b1)}, 0},
	} {
		s.Apply(service.Backed(step.endpoints...)...)
		s.wantServiceHealth(step.name, service, step.want, true)
	}
	s.wantOutside("a draining endpoint still serves", service, objects.LoadBalancerIP, harness.Reaches(s.a1))
	s.verify()

	address := s.node.Addr(uint16(service.Spec.HealthCheckNodePort))
	service.Spec.ExternalTrafficPolicy, service.Spec.HealthCheckNodePort = corev1.ServiceExternalTrafficPolicyCluster, 0
	s.Apply(service)
	s.wantListening(address, false)
}

func testTakenPorts(t *testing.T) {
	s := newStage(t)
	service := s.service().ExternalLocal()
	s.put(service.BackedBy(s.a1)...)
	var release []func() error
	for _, port := range []int32{service.Spec.HealthCheckNodePort, proxy.HealthPort} {
		squatter, err := s.node.Net.Listen("tcp", fmt.Sprint(":", port))
		s.must(err)
		defer squatter.Close()
		release = append(release, squatter.Close)
	}
	events := s.watchEvents()
	s.wantInside("traffic flows regardless", service, harness.Reaches(s.a1))
	s.start(clusterCIDR)
	s.verify()

	events.want(event{corev1.EventTypeNormal, "Node", s.node.Name, "Starting", "StartKubeProxy"})
	events.want(event{corev1.EventTypeWarning, "Service", service.Name, "FailedToStartServiceHealthcheck", "Listen"})
	failedBind := event{corev1.EventTypeWarning, "Node", s.node.Name, "FailedToStartProxierHealthcheck", "StartKubeProxy"}
	onPurpose(events.want, events.wantNo)(failedBind)

	s.must(errors.Join(release[0](), release[1]()))
	s.AwaitSync() // kube-proxy tries a Service's port again only when it syncs
	s.wantServiceHealth("once the port is free", service, 1, true)
	s.wantProxyHealth("once the port is free", http.MethodGet, true, true)
}
