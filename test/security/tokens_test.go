//go:build integration

package security

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func expectStatus(t *testing.T, what string, err error, code codes.Code, reason string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(status.Convert(err).Message(), reason) {
		t.Errorf("%s: got %v, want %s with %q", what, err, code, reason)
	}
}

func TestOnlyANodesOwnTokenGetsItsView(t *testing.T) {
	c := newCluster(t)
	replica, own := c.startReplica("replica"), c.token(agentAccount, trust.Audience, "node-a")
	ending := func(in time.Duration) string {
		token, err := c.API.Expiring(own, time.Now().Add(in))
		harness.Must(t, err)
		return token
	}
	for _, attempt := range []struct {
		name, token, node string
		code              codes.Code
		reason            string
	}{
		{"its own", own, "node-a", codes.OK, ""},
		{"one that is about to expire", ending(5 * time.Minute), "node-a", codes.OK, ""},
		{"no token", "", "node-a", codes.Unauthenticated, "no token"},
		{"an expired one", ending(-5 * time.Minute), "node-a", codes.Unauthenticated, "expired"},
		{"another audience", c.token(agentAccount, "", "node-a"), "node-a", codes.Unauthenticated, "audience"},
		{"another account's", c.token("someone", trust.Audience, "node-a"), "node-a", codes.PermissionDenied, "kube-system:someone"},
		{"one bound to no node", c.token(agentAccount, trust.Audience, ""), "node-a", codes.PermissionDenied, "names no node"},
		{"another node's", own, "node-b", codes.PermissionDenied, `bound to node "node-a"`},
	} {
		expectStatus(t, attempt.name, watchAs(t.Context(), c.dial(replica, c.bundle(), attempt.token), attempt.node), attempt.code, attempt.reason)
	}

	plain, err := grpc.NewClient("passthrough:///"+replica.Address, append(trust.InsecureDialOptions(), grpc.WithNoProxy())...)
	harness.Must(t, err)
	defer plain.Close()
	expectStatus(t, "without TLS", watchAs(t.Context(), plain, "node-a"), codes.Unavailable, "")

	// Each bad token costs the API server a review, until their sender is told to wait.
	bundle := c.bundle()
	for i := 0; status.Code(watchAs(t.Context(), c.dial(replica, bundle, fmt.Sprint("nonsense-", i)), "node-a")) != codes.ResourceExhausted; i++ {
		if i == 200 {
			t.Fatal("200 bad tokens in a row were all reviewed")
		}
	}
}

func TestInspectionAndPeerCallsNeedPermission(t *testing.T) {
	c := newCluster(t)
	c.grant("inspector", permission("fleet"))
	c.grant("switchyard", permission("replicas"))
	peerToken := c.token("switchyard", trust.Audience, "")
	other := c.startReplica("other")
	replica := c.startReplica("replica", "--peers="+other.Address, "--token-file="+c.file("peer.token", peerToken))
	bundle := c.bundle()
	tlsConfig, err := trust.TLSConfig([]byte(bundle))
	harness.Must(t, err)
	get := func(scheme, token string) int {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, fmt.Sprintf("%s://%s/api/v1/nodes", scheme, replica.Host.Addr(proxy.HTTPPort)), nil)
		harness.Must(t, err)
		request.Header.Set("Authorization", "Bearer "+token)
		response, err := (&http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true}).RoundTrip(request)
		harness.Must(t, err)
		defer response.Body.Close()
		return response.StatusCode
	}

	for _, caller := range []struct {
		name, token   string
		inspect, peer codes.Code
		json          int
	}{
		{"nobody", "", codes.Unauthenticated, codes.Unauthenticated, http.StatusUnauthorized},
		{"an agent", c.token(agentAccount, trust.Audience, "node-a"), codes.PermissionDenied, codes.PermissionDenied, http.StatusForbidden},
		{"an inspector", c.token("inspector", trust.Audience, ""), codes.OK, codes.PermissionDenied, http.StatusOK},
		{"an inspector's API token", c.token("inspector", "", ""), codes.OK, codes.PermissionDenied, http.StatusOK},
		{"an inspector's token for something else", c.token("inspector", "vault", ""), codes.Unauthenticated, codes.Unauthenticated, http.StatusUnauthorized},
		{"a replica", peerToken, codes.PermissionDenied, codes.NotFound, http.StatusForbidden},
	} {
		conn := c.dial(replica, bundle, caller.token)
		_, err := pb.NewInspectClient(conn).ListNodes(t.Context(), &pb.ListNodesRequest{})
		expectStatus(t, caller.name+" lists nodes", err, caller.inspect, "")
		snapshot, err := pb.NewInspectClient(conn).GetSnapshot(t.Context(), &pb.GetSnapshotRequest{Node: "node-a"})
		harness.Must(t, err)
		_, err = snapshot.Recv()
		expectStatus(t, caller.name+" gets a snapshot", err, caller.inspect, "")
		_, err = pb.NewPeerClient(conn).ReadKernel(t.Context(), &pb.ReadKernelRequest{Node: "absent"})
		expectStatus(t, caller.name+" calls as a replica", err, caller.peer, "")
		_, err = healthpb.NewHealthClient(conn).Check(t.Context(), &healthpb.HealthCheckRequest{})
		expectStatus(t, caller.name+" checks health", err, codes.OK, "")
		if overTLS, plain := get("https", caller.token), get("http", caller.token); overTLS != caller.json || plain != http.StatusUnauthorized {
			t.Errorf("%s reads the JSON: got %d over TLS and %d without, want %d and 401", caller.name, overTLS, plain, caller.json)
		}
	}

	// The two share a CA, and the one has called the other with its token.
	fleet, err := pb.NewInspectClient(c.dial(replica, bundle, c.token("inspector", trust.Audience, ""))).ListNodes(t.Context(), &pb.ListNodesRequest{})
	harness.Must(t, err)
	if all := fleet.GetReplicas(); len(all) != 2 || all[0].GetError()+all[1].GetError() != "" {
		t.Errorf("the replicas are %v", all)
	}
}

func TestStreamsOutliveTheAPIServer(t *testing.T) {
	c := newCluster(t)
	replica, r := c.startReplica("replica", "--max-stream-age=2s"), c.newRoute()
	c.startAgent(r.node, replica)
	r.swap()
	agent, server := harness.AgentMetrics(t, r.node), harness.ReplicaMetrics(t, replica)

	harness.Must(t, c.API.Process.Kill())
	server.AwaitAtLeast(11, "switchyard_api_contact_age_seconds")
	streams := agent.Value("switchyard_agent_connections_total")
	server.AwaitAtLeast(16, "switchyard_api_contact_age_seconds")
	if agent.Value("switchyard_agent_connected") != 1 || agent.Value("switchyard_agent_connections_total") != streams {
		t.Error("the stream did not stay open")
	}
	r.expectUnchanged()
	harness.Must(t, c.API.Restart(t.Context()))
	r.swap()
}
