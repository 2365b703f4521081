package reconcile

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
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
	f := promauto.With(registerer)
	durations := func(name, help string) prometheus.Histogram {
		return f.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 2, 15)})
	}
	noLocal := f.NewGaugeVec(prometheus.GaugeOpts{
		Name: "kubeproxy_sync_proxy_rules_no_local_endpoints_total", Help: "Service ports with a Local policy that have endpoints, but none on this node.",
	}, []string{"traffic_policy"})
	repairs := f.NewCounterVec(prometheus.CounterOpts{
		Name: "switchyard_agent_drift_repairs_total", Help: "Times that something else had changed our rules, by how that was noticed.",
	}, []string{"found_by"})
	m := metrics{
		duration: durations("kubeproxy_sync_proxy_rules_duration_seconds", "Time taken by each sync."),
		programming: f.NewHistogram(prometheus.HistogramOpts{
			Name: "kubeproxy_network_programming_duration_seconds", Help: "Time from a pod's or Service's change until it was in the kernel.",
			Buckets: slices.Concat([]float64{0.25, 0.5}, prometheus.LinearBuckets(1, 1, 59), prometheus.LinearBuckets(60, 5, 12), prometheus.LinearBuckets(120, 30, 7)),
		}),
		audit:           durations("switchyard_agent_audit_duration_seconds", "Time taken to read the kernel back."),
		lastSync:        f.NewGauge(prometheus.GaugeOpts{Name: "kubeproxy_sync_proxy_rules_last_timestamp_seconds", Help: "When a sync last succeeded."}),
		isolated:        f.NewGauge(prometheus.GaugeOpts{Name: "switchyard_agent_isolated_services", Help: "Services whose current rules cannot be programmed."}),
		noLocalInternal: noLocal.WithLabelValues("internal"),
		noLocalExternal: noLocal.WithLabelValues("external"),
		failures:        f.NewCounter(prometheus.CounterOpts{Name: "switchyard_agent_sync_failures_total", Help: "Syncs that failed as a whole."}),
		flushRepairs:    repairs.WithLabelValues("flush"),
		auditRepairs:    repairs.WithLabelValues("audit"),
	}
	if traits.SplitsDurations {
		m.fullDuration = durations("kubeproxy_sync_full_proxy_rules_duration_seconds", "Time taken by syncs that considered every Service.")
		m.partialDuration = durations("kubeproxy_sync_partial_proxy_rules_duration_seconds", "Time taken by syncs of only what changed.")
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
		nowhere := len(port.Cluster) > 0 && len(port.Local) == 0
		if nowhere && service.InternalLocal {
			m.noLocalInternal.Add(delta)
		}
		if nowhere && service.ExternalLocal {
			m.noLocalExternal.Add(delta)
		}
	}
}
