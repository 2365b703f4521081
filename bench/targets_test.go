package main

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestTargetsAreJudgedAgainstThePeersBest(t *testing.T) {
	node := func(who contender, m ...measurement) nodeResult {
		result := nodeResult{Contender: who, Figures: figures{}}
		if len(m) > 0 {
			result.Figures[coldStart] = m[0]
		}
		return result
	}
	nodes := []nodeResult{
		node(contender{Mode: proxy.NFTables}, measurement{Value: 1}),
		node(contender{Mode: proxy.IPTablesNFT}, measurement{Value: 10}),
		node(contender{Mode: proxy.IPTablesLegacy}, measurement{Value: 2}),
		node(contender{Peer: true, Mode: proxy.NFTables}, measurement{Value: 100}),
		node(contender{Peer: true, Mode: proxy.NFTables, Eager: true}, measurement{Value: 8}),
		node(contender{Peer: true, Mode: proxy.IPTablesNFT}, measurement{Value: 300, AtLeast: true}),
		node(contender{Peer: true, Mode: proxy.IPTablesLegacy}),
	}
	for mode, want := range map[proxy.Mode][]string{
		proxy.NFTables:       {"8x", "MISSED"},
		proxy.IPTablesNFT:    {"over 30x", "holds"},
		proxy.IPTablesLegacy: {"kube-proxy did not get that far", "not judged"},
	} {
		if got := (nodeTarget{mode, coldStart, at(10, 10)}).judge(large.name, nodes)[3:]; !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", mode, got, want)
		}
	}
}

func TestQuantilesAreWithinAStep(t *testing.T) {
	var took latencies
	for ms := range 1000 {
		took.add(time.Duration(ms+1) * time.Millisecond)
	}
	for _, q := range []float64{0.5, 0.99} {
		if got := took.quantile(q); math.Abs(got/q-1) > latencyStep-1 {
			t.Errorf("the %v quantile of 1 to 1000 ms is %v s", q, got)
		}
	}
}

func TestAFleetThatWasCutShortMeetsNoTarget(t *testing.T) {
	cutShort := figures{allCold: {Value: 300, AtLeast: true}, memoryPerAgent: {Value: -1}}
	r := results{Fleets: []fleetResult{{small.name, 5000, cutShort}, {large.name, 5000, cutShort}, {large.name, 15000, cutShort}}}
	rows := r.judge()
	if len(rows) != 6 || slices.ContainsFunc(rows, func(row []string) bool { return row[4] != verdict(false) }) {
		t.Errorf("got %q, want six targets missed", rows)
	}
}
