package main

import (
	"fmt"
	"slices"

	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func onNode(w workload, name figure, who ...contender) reading {
	r := reading{figure: name}
	for _, c := range who {
		r.titles = append(r.titles, nodeTitle(w.name, c))
	}
	return r
}

func inFleet(agents int, name figure) reading {
	return reading{titles: []string{fleetTitle(large.name, agents)}, figure: name}
}

func one(title string, b bound, over, under reading) target {
	return target{title, b, []ratio{{over, under}}}
}

func targets() []target {
	return slices.Concat(nftablesTargets(), iptablesTargets(proxy.IPTablesNFT), iptablesTargets(proxy.IPTablesLegacy), ipvsTargets(), fleetTargets())
}

// nftablesTargets hold that mode against kube-proxy's best figure in any mode, and against itself.
func nftablesTargets() (all []target) {
	against := func(w workload, times float64, ourFigure, theirFigure figure) target {
		title := fmt.Sprintf("nftables, %s: %s, against kube-proxy", w.name, ourFigure)
		return one(title, atLeast(times), onNode(w, theirFigure, peerModes...), onNode(w, ourFigure, nftables))
	}
	all = []target{
		against(large, 300, changeBesideReaders, changeUnderChurn),
		against(large, 100, worstBesideReaders, worstUnderChurn),
		against(large, 15, coldStart, coldStart),
		against(large, 10, peakMemory, peakMemory),
		against(large, 10, cpuPerChange, cpuPerChange),
		against(small, 1, firstPacket, firstPacket),
		against(small, 40, flipBytes, flipBytes),
		one("nftables, a Service at the limits: worst change, against the median", atMost(10),
			onNode(limits, worstBesideReaders, nftables), onNode(limits, changeBesideReaders, nftables)),
		one("nftables, a Service at the limits: failed health checks", bound{atMost: true}, onNode(limits, failedChecks, nftables), reading{constant: 1}),
	}
	for _, w := range []workload{small, large, largest} {
		t := target{title: fmt.Sprintf("nftables, %s: CPU of each kind and of explain, against one endpoint", w.name), bound: atMost(5)}
		for _, name := range append(kindNames(), explainOne) {
			t.ratios = append(t.ratios, ratio{onNode(w, name, nftables), onNode(w, plainChange, nftables)})
		}
		all = append(all, t)
	}
	all = append(all, one("nftables: CPU of one endpoint of 50000, against one of 500", atMost(2),
		onNode(twoSizes, ofThousands.name, nftables), onNode(twoSizes, ofHundreds.name, nftables)))
	for _, name := range []figure{coldStart, peakMemory, replicaStart, replicaMemory} {
		all = append(all, one(fmt.Sprintf("nftables, %s: %s, against %s", largest.name, name, large.name), atMost(6),
			onNode(largest, name, nftables), onNode(large, name, nftables)))
	}
	return all
}

// iptablesTargets hold a variant against kube-proxy in the same one, with its defaults.
func iptablesTargets(mode proxy.Mode) []target {
	against := func(w workload, times float64, name figure) target {
		return one(fmt.Sprintf("%s, %s: %s, against kube-proxy", mode, w.name, name), atLeast(times), onNode(w, name, peers(mode)), onNode(w, name, ours(mode)))
	}
	return []target{
		against(small, 1, cpuPerChange), against(small, 2, changeUnderChurn),
		against(large, 1, cpuPerChange), against(large, 2, changeUnderChurn),
		one(fmt.Sprintf("%s, %s: change, idle, against its sync", mode, small.name), atMost(1.5), onNode(small, changeIdle, ours(mode)), onNode(small, syncTime, ours(mode))),
		against(small, 5, coldStart),
		one(fmt.Sprintf("%s, %s: cold start, against %s", mode, large.name, small.name), atMost(20), onNode(large, coldStart, ours(mode)), onNode(small, coldStart, ours(mode))),
		against(small, 1, firstPacket),
	}
}

func ipvsTargets() []target {
	t := target{title: fmt.Sprintf("ipvs, %s: sync of each kind, against kube-proxy", emulated.name), bound: atLeast(20)}
	for _, name := range kindNames() {
		t.ratios = append(t.ratios, ratio{onNode(emulated, name, peers(proxy.IPVS)), onNode(emulated, name, ours(proxy.IPVS))})
	}
	return []target{t}
}

func fleetTargets() []target {
	all := []target{
		one("5000 agents: changes a second that were made", bound{limit: 0.95 * fleetChurnRate}, inFleet(5000, achievedRate), reading{constant: 1}),
		one("5000 agents: p99 propagation, against a bare broadcast", atMost(3), inFleet(5000, propagationP99), inFleet(5000, broadcastP99)),
		one("5000 agents: CPU per change delivered, against direct watches", atLeast(20), inFleet(5000, watchCPU), inFleet(5000, deliveryCPU)),
		one("5000 agents: CPU of the history, against all else under churn", atMost(0.05), inFleet(5000, historyCPU), inFleet(5000, otherCPU)),
		one("5000 agents: CPU of 100 deletions a second, with the drain hook against without", atMost(1.25), inFleet(5000, hookedDeletionCPU), inFleet(5000, deletionCPU)),
		one("5000 agents: replica peak memory", bound{1, true, " GiB"}, inFleet(5000, replicaMemory), reading{constant: 1 << 30}),
		// That figure is set only once every agent's view has been checked.
		one("15000 agents: reconnecting, against 5000", atMost(4), inFleet(15000, allReconnect), inFleet(5000, allReconnect)),
	}
	for _, name := range []figure{statusTime, overviewTime} {
		in := func(v fleetView) reading { return reading{titles: []string{v.title()}, figure: name} }
		all = append(all, one(fmt.Sprintf("%d Nodes: %s, against %d", largeView.nodes, name, smallView.nodes), atMost(15), in(largeView), in(smallView)))
	}
	return all
}
