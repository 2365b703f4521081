package main

import (
	"fmt"
	"math"
	"slices"

	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// nodeTarget is how many times lower than kube-proxy's a figure should be, by workload.
type nodeTarget struct {
	mode   proxy.Mode
	figure figure
	ratios map[string]float64
}

func at(smallRatio, largeRatio float64) map[string]float64 {
	return map[string]float64{small.name: smallRatio, large.name: largeRatio}
}

// nftables mode is held against kube-proxy's best figure in any mode, and the
// others against its best in the same mode. Best is with or without its pause.
var nodeTargets = []nodeTarget{
	{proxy.NFTables, changeIdle, at(10, 100)},
	{proxy.NFTables, changeUnderChurn, at(15, 100)},
	{proxy.NFTables, coldStart, at(3, 10)},
	{proxy.NFTables, peakMemory, at(3, 8)},
	{proxy.NFTables, cpuPerChange, at(5, 10)},
	{proxy.NFTables, firstPacket, at(1, 1)},
	{proxy.NFTables, flipBytes, at(40, 40)},
	{proxy.IPTablesNFT, changeIdle, at(4, 5)},
	{proxy.IPTablesNFT, coldStart, at(5, 5)},
	{proxy.IPTablesNFT, firstPacket, at(1, 3)},
	{proxy.IPTablesLegacy, changeIdle, at(4, 5)},
	{proxy.IPTablesLegacy, coldStart, at(5, 5)},
	{proxy.IPTablesLegacy, firstPacket, at(1, 3)},
	{proxy.IPVS, syncTime, map[string]float64{emulated.name: 20}},
}

// judge returns a row for each target that the results bear on.
func (r *results) judge() (rows [][]string) {
	for _, target := range nodeTargets {
		for _, workload := range r.workloads() {
			if row := target.judge(workload, r.nodesOf(workload)); row != nil {
				rows = append(rows, row)
			}
		}
	}
	return append(rows, r.judgeFleets()...)
}

func verdict(holds bool) string { return map[bool]string{true: "holds", false: "MISSED"}[holds] }

func (t nodeTarget) judge(workload string, nodes []nodeResult) []string {
	own := slices.IndexFunc(nodes, func(n nodeResult) bool { return n.Contender == contender{Mode: t.mode} })
	peers := slices.DeleteFunc(slices.Clone(nodes), func(n nodeResult) bool {
		return !n.Contender.Peer || (t.mode != proxy.NFTables && n.Contender.Mode != t.mode)
	})
	wanted, applies := t.ratios[workload]
	if !applies || own < 0 || len(peers) == 0 {
		return nil
	}
	title := fmt.Sprintf("%s: %s", t.mode, t.figure)
	row := func(measured, verdict string) []string {
		return []string{title, workload, significant(wanted) + "x lower", measured, verdict}
	}
	ours, measured := nodes[own].Figures[t.figure]
	if !measured || ours.AtLeast {
		return row("not reached", verdict(false))
	}
	var best *measurement
	for _, peer := range peers {
		// The memory of a proxy that never got going says nothing of its peak.
		if m, measured := peer.Figures[t.figure]; measured && (!m.AtLeast || t.figure != peakMemory) && (best == nil || m.Value < best.Value) {
			best = &m
		}
	}
	if best == nil {
		return row("kube-proxy did not get that far", "not judged")
	}
	// A first packet's cost is a difference, which noise can take below zero.
	if ours.Value <= 0 || best.Value <= 0 {
		return row("lost in the noise", "not judged")
	}
	ratio := best.Value / ours.Value
	return row(map[bool]string{true: "over "}[best.AtLeast]+significant(ratio)+"x", verdict(ratio >= wanted))
}

func (r *results) judgeFleets() (rows [][]string) {
	find := func(w workload, agents int) figures {
		for _, fleet := range r.Fleets {
			if fleet.Workload == w.name && fleet.Agents == agents {
				return fleet.Figures
			}
		}
		return nil
	}
	if f := find(large, 5000); f != nil {
		check := func(title, wanted string, value float64, unit string, holds func(float64) bool) {
			measured := significant(value) + unit
			if math.IsNaN(value) {
				measured = "not reached"
			}
			rows = append(rows, []string{title, "5000 simulated agents", wanted, measured, verdict(holds(value))})
		}
		check("changes a second that were made", "100", f.exact(achievedRate), "", atLeast(0.95*fleetChurnRate))
		check("CPU per change delivered, against direct watches", "20x lower", f.exact(watchCPU)/f.exact(deliveryCPU), "x", atLeast(20))
		check("p99 propagation, against a bare broadcast", "within 3x", f.exact(propagationP99)/f.exact(broadcastP99), "x", atMost(3))
		check("replica peak memory", "under 1 GiB", f.exact(replicaMemory)/(1<<30), " GiB", atMost(1))
		if fewer := find(small, 5000); fewer != nil {
			check("memory per agent, with ten times the Services", "within 1.25x", f.exact(memoryPerAgent)/fewer.exact(memoryPerAgent), "x", atMost(1.25))
		}
	}
	// The last figure of a fleet's own is set only once every agent's view has been checked.
	if f := find(large, 15000); f != nil {
		converged := f.reached(allReconnect)
		rows = append(rows, []string{"all converge on one replica", "15000 simulated agents", "all", map[bool]string{true: "all", false: "not all"}[converged], verdict(converged)})
	}
	return rows
}

func atLeast(limit float64) func(float64) bool {
	return func(value float64) bool { return value >= limit }
}
func atMost(limit float64) func(float64) bool {
	return func(value float64) bool { return value <= limit }
}
