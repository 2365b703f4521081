package iptables

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/metric"
)

// metrics are those of kube-proxy's iptables mode.
type metrics struct {
	owned, written  *prometheus.GaugeVec
	partialFailures prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, program *xtables.Program) metrics {
	factory := metric.With(registerer)
	packets := func(name, help, chain, comment string) {
		// A failed reading must not look like a reset of the counter.
		var last atomic.Uint64
		factory.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 {
			if count, err := program.Packets(xtables.Chain{Table: xtables.Filter, Name: chain}, comment); err == nil {
				last.Store(count)
			}
			return float64(last.Load())
		})
	}
	packets("kubeproxy_iptables_ct_state_invalid_dropped_packets_total", "Forwarded packets dropped as invalid.", forward, invalidCounter)
	packets("kubeproxy_iptables_localhost_nodeports_accepted_packets_total", "Connections to NodePorts on 127.0.0.1.", output, localhostCounter)
	return metrics{
		owned:           factory.Gauges("kubeproxy_sync_proxy_rules_iptables_total", "Rules in the proxy's own chains.", "table"),
		written:         factory.Gauges("kubeproxy_sync_proxy_rules_iptables_last", "Rules written by the last sync that wrote any.", "table"),
		partialFailures: factory.Counter("kubeproxy_sync_proxy_rules_iptables_partial_restore_failures_total", "Syncs after the first that failed."),
	}
}

func (m metrics) observe(rules *xtables.Ruleset, written []xtables.Drifted) {
	for _, table := range xtables.Tables {
		count := 0
		for _, chain := range written {
			if chain.Chain.Table == table {
				count += chain.Want.Len()
			}
		}
		m.owned.WithLabelValues(string(table)).Set(float64(rules.Size(table).Rules))
		if last := m.written.WithLabelValues(string(table)); len(written) > 0 {
			last.Set(float64(count))
		}
	}
}
