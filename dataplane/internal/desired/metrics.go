package desired

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// metrics have kube-proxy's names and labels, so that existing dashboards work.
type metrics struct {
	serviceChanges, endpointChanges   prometheus.Counter
	servicesPending, endpointsPending prometheus.Gauge
	lastQueued                        *prometheus.GaugeVec
}

func newMetrics(registerer prometheus.Registerer) metrics {
	f := promauto.With(registerer)
	counter := func(name, help string) prometheus.Counter {
		return f.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	gauge := func(name, help string) prometheus.Gauge {
		return f.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	}
	return metrics{
		serviceChanges:   counter("kubeproxy_sync_proxy_rules_service_changes_total", "Changes of Services received."),
		endpointChanges:  counter("kubeproxy_sync_proxy_rules_endpoint_changes_total", "Changes of a Service's endpoints received."),
		servicesPending:  gauge("kubeproxy_sync_proxy_rules_service_changes_pending", "Changes of Services that no sync has taken yet."),
		endpointsPending: gauge("kubeproxy_sync_proxy_rules_endpoint_changes_pending", "Changes of endpoints that no sync has taken yet."),
		lastQueued: f.NewGaugeVec(prometheus.GaugeOpts{
			Name: "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", Help: "When a sync was last asked for.",
		}, []string{"ip_family"}),
	}
}

func (m metrics) count(name state.Name, before, after *state.Entry) {
	if name != state.Unnamed && before.Header() != after.Header() {
		m.serviceChanges.Inc()
		m.servicesPending.Inc()
	}
	if !slices.Equal(before.Endpoints(), after.Endpoints()) {
		m.endpointChanges.Inc()
		m.endpointsPending.Inc()
	}
}
