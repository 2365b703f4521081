package controlplane

import (
	"cmp"
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/auth"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/dashboard"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/manifests"
	"github.com/switchyard-proxy/switchyard/internal/metric"
)

func (r *replica) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("/readyz", r.serveReadiness)
	mux.Handle("/metrics", promhttp.HandlerFor(r.registry, promhttp.HandlerOpts{}))
	mux.Handle("/", dashboard.Page())
	mux.Handle(dashboard.APIPrefix, r.security.guard.Protect(auth.Inspect, dashboard.API(r.inspect)))
	return mux
}

// serveReadiness does not fail when the API server is lost: the last view is
// still the best there is for a node that has none.
func (r *replica) serveReadiness(w http.ResponseWriter, _ *http.Request) {
	switch failure := cmp.Or(r.security.check(), r.manifestFailure()); {
	case r.streams.CheckReady() == nil && r.security.check() == nil:
		fmt.Fprintln(w, "ok")
	case failure != nil:
		http.Error(w, failure.Error(), http.StatusServiceUnavailable)
	default:
		http.Error(w, "waiting for the first full listing, or stopping", http.StatusServiceUnavailable)
	}
}

func (r *replica) manifestFailure() error {
	if files, ok := r.source.(*manifests.Source); ok {
		return files.Failure()
	}
	return nil
}

func (r *replica) registerMetrics() {
	r.registry.MustRegister(r.peers)
	factory := metric.With(r.registry)
	r.problems = factory.Gauges("switchyard_service_problems", "Ways in which Services are not forwarded as they ask, by the reason of their Events.", "reason")
	factory.GaugeFunc("switchyard_services", "Services in the cluster's view.", func() float64 { return float64(r.feed.Stats().Services) })
	factory.GaugeFunc("switchyard_revision_log_bytes", "Size of the revisions kept for slow agents.", func() float64 { return float64(r.feed.Stats().LogBytes) })
	factory.GaugeFunc("switchyard_api_contact_age_seconds", "Time since this replica last knew that its watches were current.",
		func() float64 { return r.source.ContactAge().Seconds() })
	factory.NewCounterFunc(prometheus.CounterOpts{
		Name: "switchyard_revisions_total", Help: "Batches of changes published.",
	}, func() float64 { return float64(r.feed.Stats().Revision) })
}
