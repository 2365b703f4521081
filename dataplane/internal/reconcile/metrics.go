package reconcile

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// metrics that kube-proxy also has keep its names, labels and buckets, so that existing dashboards work.
type metrics struct {
	duration, programming, audit         prometheus.Histogram
	fullDuration, partialDuration        prometheus.Histogram // nil unless the mode splits durations
	lastSync, isolated                   prometheus.Gauge
	noLocalInternal, noLocalExternal     prometheus.Gauge
	failures, flushRepairs, auditRepairs prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, traits Traits) metrics {
	f := metric.With(registerer)
	noLocal := f.Gauges("kubeproxy_sync_proxy_rules_no_local_endpoints_total", "Service ports with a Local policy that have endpoints, but none on this node.", "traffic_policy")
	repairs := f.Counters("switchyard_agent_drift_repairs_total", "Times that something else had changed our rules, by how that was noticed.", "found_by")
	m := metrics{
		duration: f.Durations("kubeproxy_sync_proxy_rules_duration_seconds", "Time taken by each sync.", 15),
		programming: f.NewHistogram(prometheus.HistogramOpts{
			Name: "kubeproxy_network_programming_duration_seconds", Help: "Time from a pod's or Service's change until it was in the kernel.",
			Buckets: slices.Concat([]float64{0.25, 0.5}, prometheus.LinearBuckets(1, 1, 59), prometheus.LinearBuckets(60, 5, 12), prometheus.LinearBuckets(120, 30, 7)),
		}),
		audit:           f.Durations("switchyard_agent_audit_duration_seconds", "Time taken to read the kernel back.", 15),
		lastSync:        f.Gauge("kubeproxy_sync_proxy_rules_last_timestamp_seconds", "When a sync last succeeded."),
		isolated:        f.Gauge("switchyard_agent_isolated_services", "Services whose current rules cannot be programmed."),
		noLocalInternal: noLocal.WithLabelValues("internal"),
		noLocalExternal: noLocal.WithLabelValues("external"),
		failures:        f.Counter("switchyard_agent_sync_failures_total", "Syncs that failed as a whole."),
		flushRepairs:    repairs.WithLabelValues("flush"),
		auditRepairs:    repairs.WithLabelValues("audit"),
	}
	if traits.SplitsDurations {
		m.fullDuration = f.Durations("kubeproxy_sync_full_proxy_rules_duration_seconds", "Time taken by syncs that considered every Service.", 15)
		m.partialDuration = f.Durations("kubeproxy_sync_partial_proxy_rules_duration_seconds", "Time taken by syncs of only what changed.", 15)
	}
	return m
}

func (m *metrics) observeSync(took time.Duration, full bool) {
	m.duration.Observe(took.Seconds())
	switch {
	case m.fullDuration == nil:
	case full:
		m.fullDuration.Observe(took.Seconds())
	default:
		m.partialDuration.Observe(took.Seconds())
	}
}

func (m *metrics) observeChanges(changes []backend.Change, triggers []time.Time) {
	for _, change := range changes {
		m.countNoLocal(change.Old, -1)
		m.countNoLocal(change.New, 1)
	}
	for _, at := range triggers {
		m.programming.Observe(max(time.Since(at), 0).Seconds())
	}
}

// countNoLocal counts the ports whose Local policy has nowhere to send traffic.
func (m *metrics) countNoLocal(service *state.Service, delta float64) {
	if service == nil {
		return
	}
	for _, port := range service.Ports {
		nowhere := !port.Cluster.Empty() && port.Local.Empty()
		if nowhere && service.InternalLocal {
			m.noLocalInternal.Add(delta)
		}
		if nowhere && service.ExternalLocal {
			m.noLocalExternal.Add(delta)
		}
	}
}
