package cli

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func execute(t *testing.T, commandLine string) (stdout string, _ error) {
	t.Setenv("KUBECONFIG", t.TempDir()+"/none")
	var out strings.Builder
	tool := New(strings.Fields(commandLine))
	tool.Root.SilenceUsage, tool.Root.SilenceErrors = true, true
	tool.Root.SetOut(&out)
	tool.Root.SetErr(&strings.Builder{})
	err := tool.Root.ExecuteContext(t.Context())
	return out.String(), err
}

func TestBadArgumentsAreNamed(t *testing.T) {
	for line, want := range map[string]string{
		"status --state=happy":                       "none of failing, stale",
		"status -o xml":                              "one of table, json, yaml",
		"status --insecure --control-plane=a":        "not HOST:PORT",
		"status --insecure --token=x":                "cannot go with",
		"status --control-plane-service=a":           "NAMESPACE/NAME",
		"status --wait":                              "there is no kubeconfig",
		"status --wait=0":                            "above zero",
		"status --wait 30s":                          "write --wait=30s",
		"status --wait --watch":                      "cannot go with --wait",
		"status --wait --insecure --control-plane=a": "not HOST:PORT",
		"status --wait --ca-file=/not/there":         "reading --ca-file",
		"status --wait --ca-file=/dev/null":          "must be PEM",
		"snapshot":                                   "name a node",
		"wait":                                       "usage: switchyard wait (service/NAME",
		"wait deployment/web":                        "is not a Service",
		"wait service/web --timeout=2h":              "at most 1h",
		"history --limit=0":                          "--limit",
		"bundle --local --node=a b.tar.gz":           "--node",
		"dashboard --listen=0.0.0.0:8001":            "must be a loopback IP",
		"wait service/web --kubeconfig=/not/there":   "reading the kubeconfig",
	} {
		if _, err := execute(t, "switchyard "+line); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "no answer in") {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}

func TestItWorksAsAKubectlPlugin(t *testing.T) {
	for line, want := range map[string]string{
		"/bin/kubectl-switchyard wait --help":               "kubectl switchyard wait (service/NAME",
		"/bin/kubectl_complete-switchyard status --state n": "no-agent\n",
		"Kubectl-Switchyard.EXE wait --help":                "kubectl switchyard wait (service/NAME",
		"kubectl_complete-switchyard.exe status --state n":  "no-agent\n",
		"/bin/kubectl-switchyard version":                   "switchyard ",
	} {
		if got, err := execute(t, line); err != nil || !strings.Contains(got, want) {
			t.Errorf("%s: got %q, %v; want %q", line, got, err, want)
		}
	}
}

// faulty is a replica that drops its first wait, and refuses to explain in awkward words.
type faulty struct {
	pb.UnimplementedInspectServer
	waits atomic.Int32
}

func (f *faulty) Wait(context.Context, *pb.WaitRequest) (*pb.WaitResponse, error) {
	if f.waits.Add(1) == 1 {
		return nil, status.Error(codes.Unavailable, "stopping")
	}
	return &pb.WaitResponse{Done: true, Proxied: true, Nodes: 7}, nil
}

func (*faulty) Explain(context.Context, *pb.ExplainRequest) (*pb.ExplainResponse, error) {
	return nil, status.Error(codes.NotFound, "no\x1b[2J\nsuch")
}

// serve runs a replica, and returns the start of a command line that asks it.
func serve(t *testing.T, replica pb.InspectServer) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	pb.RegisterInspectServer(server, replica)
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return fmt.Sprint("switchyard --insecure --control-plane=", listener.Addr())
}

func TestFaultsOfAReplica(t *testing.T) {
	program := serve(t, &faulty{})

	if got, err := execute(t, program+" wait web"); err != nil || !strings.Contains(got, "default/web is live on 7 nodes") {
		t.Errorf("a wait that was dropped once: got %q, %v", got, err)
	}
	if _, err := execute(t, program+" explain --node=a web"); err == nil || err.Error() != `no\x1b[2J\nsuch` {
		t.Errorf("an error with control characters: got %q", err)
	}
}

type recorder struct{ requests []*http.Request }

func (r *recorder) RoundTrip(request *http.Request) (*http.Response, error) {
	r.requests = append(r.requests, request)
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}

func TestTheDashboardPassesOnOnlyLocalReads(t *testing.T) {
	for line, want := range map[string]int{
		"GET 127.0.0.1:8001":             http.StatusOK,
		"GET localhost:8001":             http.StatusOK,
		"HEAD [::1]:8001":                http.StatusOK,
		"GET example.com:8001":           http.StatusForbidden,
		"GET 127.0.0.1.example.com:8001": http.StatusForbidden,
		"POST 127.0.0.1:8001":            http.StatusMethodNotAllowed,
	} {
		method, host, _ := strings.Cut(line, " ")
		request, response, replica := httptest.NewRequest(method, "/api/v1/nodes", nil), httptest.NewRecorder(), &recorder{}
		request.Host = host
		request.Header.Set("Cookie", "of=another-program")
		relay(replica).ServeHTTP(response, request)
		passed := len(replica.requests) > 0
		if response.Code != want || passed != (want == http.StatusOK) || (passed && replica.requests[0].Header.Get("Cookie") != "") {
			t.Errorf("%s: got %d and passed on %v, want %d", line, response.Code, replica.requests, want)
		}
	}
}
