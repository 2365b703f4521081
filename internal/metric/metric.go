// Package metric registers the kinds of metric that both planes have, each in one line.
package metric

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Factory panics if a name is registered twice.
type Factory struct{ promauto.Factory }

func With(registerer prometheus.Registerer) Factory { return Factory{promauto.With(registerer)} }

func (f Factory) Counter(name, help string) prometheus.Counter {
	return f.Counters(name, help).WithLabelValues()
}

func (f Factory) Counters(name, help string, labels ...string) *prometheus.CounterVec {
	return f.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

func (f Factory) Gauge(name, help string) prometheus.Gauge {
	return f.Gauges(name, help).WithLabelValues()
}

func (f Factory) Gauges(name, help string, labels ...string) *prometheus.GaugeVec {
	return f.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
}

func (f Factory) GaugeFunc(name, help string, value func() float64) {
	f.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, value)
}

// Flag is a gauge that is 1 or 0.
func (f Factory) Flag(name, help string, value func() bool) {
	f.GaugeFunc(name, help, func() float64 { return map[bool]float64{true: 1}[value()] })
}

// Durations is a histogram of seconds, whose buckets double from one millisecond.
func (f Factory) Durations(name, help string, buckets int) prometheus.Histogram {
	return f.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 2, buckets)})
}
