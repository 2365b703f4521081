package controlplane

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// stallingAPI is an API server with no objects. It never ends a watch, nor the review of the token "stalls".
type stallingAPI struct {
	bundle  chan []byte
	stalled chan struct{}
}

var listKinds = map[string]string{"services": "ServiceList", "endpointslices": "EndpointSliceList", "nodes": "NodeList", "servicecidrs": "ServiceCIDRList"}

func (a stallingAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", "application/json")
	switch resource := path.Base(r.URL.Path); {
	case r.FormValue("watch") != "":
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	case strings.Contains(string(body), "stalls"):
		close(a.stalled)
		<-r.Context().Done()
	case resource == "tokenreviews":
		fmt.Fprint(w, `{"status": {"authenticated": true, "audiences": ["switchyard"], "user": {
			"username": "system:serviceaccount:kube-system:switchyard-agent", "extra": {"authentication.kubernetes.io/node-name": ["n"]}}}}`)
	case resource == "subjectaccessreviews":
		fmt.Fprint(w, `{"status": {"allowed": true}}`)
	case r.Method == http.MethodPost:
		object, _, _ := scheme.Codecs.UniversalDeserializer().Decode(body, nil, nil)
		if published, ok := object.(*corev1.ConfigMap); ok {
			a.bundle <- []byte(published.Data[trust.CAKey])
		}
		_ = json.NewEncoder(w).Encode(object)
	case listKinds[resource] != "":
		fmt.Fprintf(w, `{"kind": %q, "metadata": {"resourceVersion": "1"}, "items": []}`, listKinds[resource])
	default:
		http.NotFound(w, r)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// goroutines returns the stacks in one form of the goroutine profile.
func goroutines(debug int) []string {
	var dump strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&dump, debug) // a Builder takes every write
	return strings.Split(dump.String(), "\n\n")
}

// This test is not parallel, so no other replica runs beside its own.
func TestRunReturnsOnlyWhenItsGoroutinesHaveEnded(t *testing.T) {
	api := stallingAPI{make(chan []byte, 10), make(chan struct{})}
	apiServer := httptest.NewServer(api)
	defer apiServer.Close()
	defer apiServer.CloseClientConnections()
	frozenPeer := must(net.Listen("tcp", "127.0.0.1:0"))
	defer frozenPeer.Close()

	config := DefaultConfig()
	config.Listener, config.HTTPListener = must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", "127.0.0.1:0"))
	config.Peers, config.TokenFile = []string{frozenPeer.Addr().String()}, filepath.Join(t.TempDir(), "token")
	config.Kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(config.Kubeconfig, fmt.Appendf(nil,
		"{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}", apiServer.URL), 0o600); err != nil {
		t.Fatal(err)
	}
	running, stop := context.WithCancel(t.Context())
	defer stop()
	atReturn := make(chan []string, 1)
	go func() {
		// Every goroutine that Run starts inherits the label, even inside a library.
		pprof.Do(running, pprof.Labels("owner", "replica"), func(ctx context.Context) {
			if err := Run(ctx, config); err != nil {
				t.Error(err)
			}
		})
		atReturn <- goroutines(2)
	}()

	// Leave one of each kind of work unfinished.
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	bundle := <-api.bundle
	dial := func(token string) *grpc.ClientConn {
		options := must(trust.DialOptions(bundle, func() (string, error) { return token, nil }))
		conn := must(grpc.NewClient("passthrough:///"+config.Listener.Addr().String(),
			append(options, grpc.WithNoProxy(), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))...))
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	conn := dial("good")
	for {
		if _, err := pb.NewInspectClient(conn).Wait(ctx, &pb.WaitRequest{Service: "a/web"}); err == nil {
			break
		} else if ctx.Err() != nil {
			t.Fatalf("the replica is not ready: %v", err)
		}
		time.Sleep(10 * time.Millisecond)
	}
	defer must(net.Dial("tcp", config.HTTPListener.Addr().String())).Close()
	served(t, send(t, pb.NewFeedClient(conn), hello("n")))
	send(t, pb.NewFeedClient(conn)) // it never says hello
	send(t, pb.NewFeedClient(dial("stalls")))
	<-api.stalled
	go func() { _, _ = pb.NewInspectClient(conn).Wait(ctx, &pb.WaitRequest{Service: "a/web"}) }()
	go func() { _, _ = pb.NewInspectClient(conn).ListNodes(ctx, &pb.ListNodesRequest{}) }()
	awaitGoroutines(ctx, t, "the frozen peer is asked", func(stacks string) bool { return strings.Contains(stacks, "(*Peers).ask") })

	stop()
	product := regexp.MustCompile(`switchyard/(controlplane(/internal/|\.\(\*replica\))|internal/)`)
	// The callbacks of contexts and timers only close things, and nothing can wait for them.
	callback := regexp.MustCompile(`created by (context|time)\.`)
	for _, stack := range <-atReturn {
		if product.MatchString(stack) && !callback.MatchString(stack) {
			t.Errorf("Run has returned, and this has not:\n%s", stack)
		}
	}
	awaitGoroutines(ctx, t, "the libraries' goroutines end too", func(stacks string) bool { return stacks == "" })
}

// awaitGoroutines waits until the stacks of the replica's goroutines meet a condition.
func awaitGoroutines(ctx context.Context, t *testing.T, what string, met func(stacks string) bool) {
	t.Helper()
	for ; ; time.Sleep(10 * time.Millisecond) {
		stacks := strings.Join(slices.DeleteFunc(goroutines(1), func(s string) bool { return !strings.Contains(s, `"owner":"replica"`) }), "\n\n")
		if met(stacks) {
			return
		} else if ctx.Err() != nil {
			t.Fatalf("waiting until %s:\n%s", what, stacks)
		}
	}
}
