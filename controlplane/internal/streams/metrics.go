package streams

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/internal/metric"
)

type metrics struct {
	sentBytes, sentMessages prometheus.Counter
	// These count how streams were brought up to date.
	resumedEqual, resumedPartly, resumedWhole prometheus.Counter
	refusals                                  *prometheus.CounterVec
}

// refusal is why an agent was turned away.
type refusal string

const (
	refusedUnready refusal = "not_ready"
	refusedFull    refusal = "full"
	refusedBehind  refusal = "behind"
	refusedInvalid refusal = "invalid"
	refusedToken   refusal = "token"
	refusedCluster refusal = "other_cluster"
)

func newMetrics(registerer prometheus.Registerer) metrics {
	factory := metric.With(registerer)
	resumes := factory.Counters("switchyard_resumes_total", "Streams brought up to date, by how much of the view had to be sent.", "sent")
	m := metrics{
		sentBytes:     factory.Counter("switchyard_sent_bytes_total", "Bytes of protocol messages sent to agents."),
		sentMessages:  factory.Counter("switchyard_sent_messages_total", "Protocol messages sent to agents."),
		resumedEqual:  resumes.WithLabelValues("nothing"),
		resumedPartly: resumes.WithLabelValues("part"),
		resumedWhole:  resumes.WithLabelValues("all"),
		refusals:      factory.Counters("switchyard_refused_streams_total", "Agents turned away, by reason.", "reason"),
	}
	for _, reason := range []refusal{refusedUnready, refusedFull, refusedBehind, refusedInvalid, refusedToken, refusedCluster} {
		m.refusals.WithLabelValues(string(reason))
	}
	return m
}
