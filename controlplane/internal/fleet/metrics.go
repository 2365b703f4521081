package fleet

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

var (
	nodesMetric = prometheus.NewDesc("switchyard_nodes",
		"Nodes of the whole fleet, by state. Every replica reports them all.", []string{"state"}, nil)
	replicasMetric = prometheus.NewDesc("switchyard_replicas", "Replicas as this one sees them, by state.", []string{"state"}, nil)
	maxLagMetric   = prometheus.NewDesc("switchyard_max_lag_seconds", "The longest that any node has kept a change waiting.", nil, nil)
)

// Describe implements prometheus.Collector.
func (p *Peers) Describe(descs chan<- *prometheus.Desc) { prometheus.DescribeByCollect(p, descs) }

// Collect implements prometheus.Collector.
func (p *Peers) Collect(metrics chan<- prometheus.Metric) {
	all, counts := p.Status(), map[string]float64{}
	for _, node := range all.Nodes {
		counts[node.GetState().String()]++
	}
	for _, replica := range all.Replicas {
		counts[replica.GetState().String()]++
	}
	for metric, states := range map[*prometheus.Desc]map[int32]string{nodesMetric: pb.NodeState_name, replicasMetric: pb.ReplicaState_name} {
		for number, state := range states {
			if _, label, _ := strings.Cut(state, "_STATE_"); number != 0 {
				metrics <- prometheus.MustNewConstMetric(metric, prometheus.GaugeValue, counts[state], strings.ToLower(label))
			}
		}
	}
	metrics <- prometheus.MustNewConstMetric(maxLagMetric, prometheus.GaugeValue, all.Summary.GetMaxLag().AsDuration().Seconds())
}
