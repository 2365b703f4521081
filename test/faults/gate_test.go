//go:build integration

package faults

import (
	"context"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"strconv"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
)

// gate relays one replica's requests to the real API server. It counts them,
// and can hold them up or refuse them.
type gate struct {
	url   string
	relay *httputil.ReverseProxy

	mu      sync.Mutex
	changed chan struct{} // closed when the fault is replaced
	fault   gateFault
	counts  map[request]int
	watches map[*http.Request]context.CancelFunc // that are open
}

// gateFault is how a gate misbehaves. The zero value is not at all.
type gateFault struct {
	// lag holds back what watches carry.
	lag bool
	// holdLists makes listings of slices wait, and forbidLists refuses them.
	holdLists, forbidLists bool
	// expireWatches refuses new watches as too old to resume.
	expireWatches bool
	// throttleProbes refuses one probe in four, with 429.
	throttleProbes bool
	// listBody, if set, is the reply to listings of slices.
	listBody string
}

// request is a kind of request: the verb is list, watch, probe or write.
// A small read is a probe, and so is a short watch that only checks delivery.
type request struct{ verb, resource string }

var sliceListing = request{"list", "endpointslices"}

func classify(r *http.Request) request {
	kind := request{"list", path.Base(r.URL.Path)}
	query := r.URL.Query()
	switch seconds, _ := strconv.Atoi(query.Get("timeoutSeconds")); {
	case r.Method != http.MethodGet:
		kind.verb = "write"
	case query.Has("watch") && seconds > 60:
		kind.verb = "watch"
	case query.Has("watch") || query.Has("fieldSelector") || query.Get("limit") == "1":
		kind.verb = "probe"
	}
	return kind
}

// newGate serves on the host's loopback.
func newGate(t *testing.T, host *lab.Host, api *apiserver.Server) *gate {
	t.Helper()
	target, err := url.Parse(api.URL)
	harness.Must(t, err)
	transport, err := rest.TransportFor(api.Config)
	harness.Must(t, err)
	listener, err := host.Net.Listen("tcp", "127.0.0.1:0")
	harness.Must(t, err)
	g := &gate{
		url: "http://" + listener.Addr().String(), changed: make(chan struct{}),
		counts: map[request]int{}, watches: map[*http.Request]context.CancelFunc{},
	}
	g.relay = &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }, Transport: transport, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		ModifyResponse: func(response *http.Response) error {
			if response.Request.URL.Query().Has("watch") {
				response.Body = laggingBody{response.Body, g, response.Request}
			}
			return nil
		},
	}
	server := &http.Server{Handler: g}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return g
}

func (g *gate) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	kind := classify(r)
	g.mu.Lock()
	if g.counts[kind]++; kind.verb == "watch" {
		g.watches[r] = cancel
	}
	nth := g.counts[kind]
	g.mu.Unlock()
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.watches, r)
	}()

	switch fault := g.waitWhile(ctx, func(f gateFault) bool { return f.holdLists && kind == sliceListing }); {
	case fault.forbidLists && kind == sliceListing:
		refuse(w, http.StatusForbidden, metav1.StatusReasonForbidden)
	case fault.expireWatches && kind.verb == "watch":
		refuse(w, http.StatusGone, metav1.StatusReasonExpired)
	case fault.throttleProbes && kind.verb == "probe" && nth%4 == 0:
		refuse(w, http.StatusTooManyRequests, metav1.StatusReasonTooManyRequests)
	case fault.listBody != "" && kind == sliceListing:
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, fault.listBody)
	default:
		g.relay.ServeHTTP(w, r.WithContext(ctx))
	}
}

func refuse(w http.ResponseWriter, code int, reason metav1.StatusReason) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(metav1.Status{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"},
		Status:   metav1.StatusFailure, Code: int32(code), Reason: reason, Message: string(reason) + " by the gate",
	})
}

// waitWhile returns the first fault that does not hold a request up, unless ctx ends first.
func (g *gate) waitWhile(ctx context.Context, holds func(gateFault) bool) gateFault {
	for {
		g.mu.Lock()
		fault, changed := g.fault, g.changed
		g.mu.Unlock()
		if !holds(fault) {
			return fault
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fault
		}
	}
}

type laggingBody struct {
	io.ReadCloser
	gate    *gate
	request *http.Request
}

func (b laggingBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	ctx := b.request.Context()
	if b.gate.waitWhile(ctx, func(f gateFault) bool { return f.lag }); ctx.Err() != nil {
		return 0, ctx.Err()
	}
	return n, err
}

func (g *gate) set(fault gateFault) {
	g.mu.Lock()
	defer g.mu.Unlock()
	close(g.changed)
	g.fault, g.changed = fault, make(chan struct{})
}

// dropWatches ends the open watches, and loses what was held back of them.
func (g *gate) dropWatches() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, cancel := range g.watches {
		cancel()
	}
}

func (g *gate) openWatches() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.watches)
}

// count returns the number of such requests so far. No resource means any.
func (g *gate) count(kind request) (n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for k, count := range g.counts {
		if k == kind || (k.verb == kind.verb && kind.resource == "") {
			n += count
		}
	}
	return n
}
