package main

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"
)

// figure is something that is measured. Values are in seconds or bytes.
type figure string

// Of a node.
const (
	changeIdle        figure = "change, idle"
	changeUnderChurn  figure = "change, under churn"
	worstUnderChurn   figure = "worst change, under churn"
	syncTime          figure = "one change's sync"
	coldStart         figure = "cold start"
	cpuPerChange      figure = "CPU per change"
	peakMemory        figure = "peak memory"
	firstPacket       figure = "added to a first packet"
	establishedPacket figure = "added to an established packet"
	flipBytes         figure = "bytes for one flip"
)

// Of a node in nftables mode alone. Each kind of change is one too.
const (
	changeBesideReaders figure = "change, beside audits and explain"
	worstBesideReaders  figure = "worst change, beside audits and explain"
	failedChecks        figure = "failed health checks"
	explainTime         figure = "explain, under churn"
	explainOne          figure = "explain of one Service"
	nodeAddressChange   figure = "a new Node IP"
	nodeZoneChange      figure = "a new zone label"
	replicaStart        figure = "replica cold start"
)

// Of a fleet that is looked at.
const (
	statusTime   figure = "switchyard status"
	overviewTime figure = "the page's overview"
)

// Of a fleet.
const (
	achievedRate      figure = "changes a second"
	propagationP50    figure = "propagation p50"
	propagationP99    figure = "propagation p99"
	deliveryCPU       figure = "replica CPU per change delivered"
	replicaCores      figure = "replica cores under churn"
	replicaMemory     figure = "replica peak memory"
	memoryPerAgent    figure = "replica memory per agent"
	rolloutTail       figure = "rolling update: last write to last agent"
	rolloutCPU        figure = "rolling update: replica CPU"
	rolloutBytes      figure = "rolling update: bytes per agent"
	historyCPU        figure = "replica CPU per change, for the history"
	otherCPU          figure = "the same, for all else"
	deletionCPU       figure = "replica CPU per deleted pod"
	hookedDeletionCPU figure = "the same, with the drain hook"
	hookP50           figure = "drain hook: p50"
	hookP99           figure = "drain hook: p99"
	allCold           figure = "all starting cold"
	allReconnect      figure = "all reconnecting to a restarted replica"
	watchCPU          figure = "direct watches: API server CPU per change delivered"
	broadcastP99      figure = "bare broadcast: p99"
	broadcastCPU      figure = "bare broadcast: CPU per stream"
)

var (
	nodeFigures   = []figure{changeIdle, changeUnderChurn, worstUnderChurn, syncTime, coldStart, cpuPerChange, peakMemory, firstPacket, establishedPacket, flipBytes}
	readerFigures = []figure{changeBesideReaders, worstBesideReaders, failedChecks, explainTime, replicaStart, replicaMemory}
	fleetFigures  = []figure{
		achievedRate, propagationP50, propagationP99, deliveryCPU, replicaCores, replicaMemory, memoryPerAgent,
		rolloutTail, rolloutCPU, rolloutBytes, historyCPU, otherCPU, deletionCPU, hookedDeletionCPU, hookP50, hookP99,
		allCold, allReconnect, watchCPU, broadcastP99, broadcastCPU,
	}
)

// measurement is a figure's value.
type measurement struct {
	Value float64 `json:"value"`
	// AtLeast says that the time limit ended the measurement.
	AtLeast bool `json:"atLeast,omitempty"`
}

type figures map[figure]measurement

func (f figures) set(name figure, value float64) { f[name] = measurement{Value: value} }

// reached reports whether a figure was measured to its end, and is above zero.
func (f figures) reached(name figure) bool { return f[name].Value > 0 && !f[name].AtLeast }

// text returns a figure for a table.
func (f figures) text(name figure) string {
	if m, measured := f[name]; measured {
		return name.format(m)
	}
	return "not reached"
}

func (f figure) format(m measurement) string {
	value, units := m.Value*1e6, []string{" µs", " ms", " s"}
	switch f {
	case peakMemory, flipBytes, replicaMemory, memoryPerAgent, rolloutBytes:
		value, units = m.Value, []string{" B", " kB", " MB", " GB"}
	case achievedRate, replicaCores, failedChecks:
		value, units = m.Value, []string{""}
	}
	for ; len(units) > 1 && math.Abs(value) >= 999.5; units = units[1:] {
		value /= 1000
	}
	return map[bool]string{true: "over "}[m.AtLeast] + significant(value) + units[0]
}

func significant(value float64) string {
	if math.Abs(value) >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}

// latencies counts durations in steps of 1%, since there can be many millions.
type latencies map[int]int

const latencyStep = 1.01

func (l *latencies) add(d time.Duration) {
	if *l == nil {
		*l = latencies{}
	}
	(*l)[int(math.Log(float64(max(d, 1)))/math.Log(latencyStep))]++
}

// quantile returns seconds.
func (l latencies) quantile(q float64) float64 {
	total, below := 0, 0
	for _, count := range l {
		total += count
	}
	for _, step := range slices.Sorted(maps.Keys(l)) {
		if below += l[step]; float64(below) >= q*float64(total) {
			return math.Pow(latencyStep, float64(step)+0.5) / float64(time.Second)
		}
	}
	return 0
}
