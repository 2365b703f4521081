package streams

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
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
)

func newMetrics(registerer prometheus.Registerer) metrics {
	factory := promauto.With(registerer)
	resumes := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "switchyard_resumes_total",
		Help: "Streams brought up to date, by how much of the view had to be sent.",
	}, []string{"sent"})
	m := metrics{
		sentBytes: factory.NewCounter(prometheus.CounterOpts{
			Name: "switchyard_sent_bytes_total", Help: "Bytes of protocol messages sent to agents.",
		}),
		sentMessages: factory.NewCounter(prometheus.CounterOpts{
			Name: "switchyard_sent_messages_total", Help: "Protocol messages sent to agents.",
		}),
		resumedEqual:  resumes.WithLabelValues("nothing"),
		resumedPartly: resumes.WithLabelValues("part"),
		resumedWhole:  resumes.WithLabelValues("all"),
		refusals: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "switchyard_refused_streams_total", Help: "Agents turned away, by reason.",
		}, []string{"reason"}),
	}
	for _, reason := range []refusal{refusedUnready, refusedFull, refusedBehind, refusedInvalid, refusedToken} {
		m.refusals.WithLabelValues(string(reason))
	}
	return m
}
