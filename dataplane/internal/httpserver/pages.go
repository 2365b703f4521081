package httpserver

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func text(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		fmt.Fprint(w, body)
	}
}

// probePages are what the kubelet and Prometheus need.
func probePages(registry *prometheus.Registry, ready func() bool, whyNot string) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("/healthz", text("ok"))
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, r *http.Request) {
		if ready() {
			text("ok")(w, r)
		} else {
			http.Error(w, whyNot, http.StatusServiceUnavailable)
		}
	})
	return mux
}

// ShadowPages are all that a shadow agent serves.
func ShadowPages(desiredState *desired.State, registry *prometheus.Registry) http.Handler {
	return probePages(registry, func() bool { return desiredState.Origin() == desired.Replica }, "no replica has sent the view yet")
}

func (o *Options) statusPages() *http.ServeMux {
	return probePages(o.Registry, func() bool {
		status := o.Desired.Status()
		serving := !slices.ContainsFunc(status.Families, func(p desired.Progress) bool { return !p.Serving })
		// A mode that writes nothing while kube-proxy runs must not stall a rollout.
		standingBy := o.Mode.StandbyErr != nil && o.KubeProxy.Running() && status.Origin == desired.Replica
		return serving || standingBy
	}, "no rules have been written yet")
}

func (o *Options) metricsPages() http.Handler {
	mux := o.statusPages()
	mux.Handle("/proxyMode", text(o.Mode.Name))
	mux.HandleFunc("GET /view", o.serveView)
	if o.OtherPages != nil {
		mux.Handle("/", o.OtherPages)
	}
	return mux
}

// serveView gives the agent's own view, as one GetSnapshotResponse in JSON on
// each line. It needs no token, so it is only for callers on this machine.
func (o *Options) serveView(w http.ResponseWriter, r *http.Request) {
	if from, _ := netip.ParseAddrPort(r.RemoteAddr); !from.Addr().IsLoopback() {
		http.Error(w, "the view is served only over loopback", http.StatusForbidden)
		return
	}
	snapshot, revision := o.Desired.Snapshot()
	summary, err := snapshot.View.Summary(o.Node, revision, snapshot.Versions)
	if snapshot.Origin == desired.NoView || err != nil {
		http.Error(w, "the agent has no view yet", http.StatusServiceUnavailable)
		return
	}
	summary.Stale = o.Stale()
	w.Header().Set("Content-Type", "application/jsonl")
	write := func(part *pb.GetSnapshotResponse) { fmt.Fprintln(w, protojson.MarshalOptions{}.Format(part)) }
	write(&pb.GetSnapshotResponse{Summary: summary})
	for service, err := range snapshot.View.Describe(r.FormValue("namespace"), r.FormValue("service")) {
		if err != nil {
			panic(http.ErrAbortHandler) // so that the reader cannot take a part for the whole
		}
		write(&pb.GetSnapshotResponse{Services: []*pb.ServiceView{service}})
	}
}
