package desired

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// metrics have kube-proxy's names and labels, so that existing dashboards work.
type metrics struct {
	serviceChanges, endpointChanges   prometheus.Counter
	servicesPending, endpointsPending prometheus.Gauge
	lastQueued                        *prometheus.GaugeVec
}

func newMetrics(registerer prometheus.Registerer) metrics {
	f := metric.With(registerer)
	return metrics{
		serviceChanges:   f.Counter("kubeproxy_sync_proxy_rules_service_changes_total", "Changes of Services received."),
		endpointChanges:  f.Counter("kubeproxy_sync_proxy_rules_endpoint_changes_total", "Changes of a Service's endpoints received."),
		servicesPending:  f.Gauge("kubeproxy_sync_proxy_rules_service_changes_pending", "Changes of Services that no sync has taken yet."),
		endpointsPending: f.Gauge("kubeproxy_sync_proxy_rules_endpoint_changes_pending", "Changes of endpoints that no sync has taken yet."),
		lastQueued:       f.Gauges("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", "When a sync was last asked for.", "ip_family"),
	}
}

func (m metrics) count(name state.Name, before, after *state.Entry) {
	if name != state.Unnamed && before.Header() != after.Header() {
		m.serviceChanges.Inc()
		m.servicesPending.Inc()
	}
	if !before.Endpoints().Equal(after.Endpoints()) {
		m.endpointChanges.Inc()
		m.endpointsPending.Inc()
	}
}
