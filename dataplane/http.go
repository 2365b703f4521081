package dataplane

import (
	"fmt"
	"net/http"
	"net/netip"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/health"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func (a *agent) httpServers() []*httpServer {
	return []*httpServer{
		{kind: pb.ListenerFault_KIND_HEALTH, port: takeover.HealthPort, flag: "--healthz-bind-address", address: a.config.HealthzAddress, handler: health.Probes(a.health, a.registry)},
		{kind: pb.ListenerFault_KIND_METRICS, port: takeover.MetricsPort, flag: "--metrics-bind-address", address: a.config.MetricsAddress, handler: a.localPages()},
		{kind: pb.ListenerFault_KIND_METRICS, flag: "--status-bind-address", address: a.config.StatusAddress, handler: a.statusPages()},
	}
}

func text(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		fmt.Fprint(w, body)
	}
}

// statusPages are what the kubelet and Prometheus need.
func (a *agent) statusPages() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("/metrics", promhttp.HandlerFor(a.registry, promhttp.HandlerOpts{}))
	mux.Handle("/healthz", text("ok"))
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, r *http.Request) {
		// In IPVS mode nothing is written while kube-proxy runs, which must not stall a rollout.
		standingBy := a.config.Mode == IPVS && a.kubeProxy.Running() && a.inbox.currentStanding() == received
		if a.inbox.serving() || standingBy {
			text("ok")(w, r)
		} else {
			http.Error(w, "no rules have been written yet", http.StatusServiceUnavailable)
		}
	})
	return mux
}

func (a *agent) localPages() http.Handler {
	mux := a.statusPages()
	mux.Handle("/proxyMode", text(string(a.config.Mode)))
	mux.HandleFunc("GET /view", a.serveView)
	if a.config.Pages != nil {
		mux.Handle("/", a.config.Pages)
	}
	return mux
}

// serveView gives the agent's own view, as one GetSnapshotResponse in JSON on
// each line. It needs no token, so it is only for callers on this machine.
func (a *agent) serveView(w http.ResponseWriter, r *http.Request) {
	if from, _ := netip.ParseAddrPort(r.RemoteAddr); !from.Addr().IsLoopback() {
		http.Error(w, "the view is served only over loopback", http.StatusForbidden)
		return
	}
	in := a.inbox
	in.mu.Lock()
	view, revision, versions, standing := in.view.Clone(), in.newest.revision, in.versions, in.standing
	in.mu.Unlock()
	summary, err := view.Summary(a.config.Node, revision, versions)
	if standing == noView || err != nil {
		http.Error(w, "the agent has no view yet", http.StatusServiceUnavailable)
		return
	}
	summary.Stale = a.client.Stale()
	w.Header().Set("Content-Type", "application/jsonl")
	write := func(part *pb.GetSnapshotResponse) { fmt.Fprintln(w, protojson.MarshalOptions{}.Format(part)) }
	write(&pb.GetSnapshotResponse{Summary: summary})
	for service, err := range view.Describe(r.FormValue("namespace"), r.FormValue("service")) {
		if err != nil {
			panic(http.ErrAbortHandler) // so that the reader cannot take it for the whole
		}
		write(&pb.GetSnapshotResponse{Services: []*pb.ServiceView{service}})
	}
}
