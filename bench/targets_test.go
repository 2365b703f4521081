package main

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestATargetIsJudgedByItsWorstRatioAgainstTheBestPeer(t *testing.T) {
	all := map[string]figures{
		"ours":      {coldStart: {Value: 1}, peakMemory: {Value: 10}},
		"slow":      {coldStart: {Value: 100}, peakMemory: {Value: 30}},
		"quick":     {coldStart: {Value: 8}},
		"cut short": {coldStart: {Value: 300, AtLeast: true}, peakMemory: {Value: 1, AtLeast: true}},
	}
	of := func(name figure, titles ...string) ratio {
		return ratio{reading{titles: titles, figure: name}, reading{titles: []string{"ours"}, figure: name}}
	}
	for _, c := range []struct {
		bound  bound
		ratios []ratio
		want   string
	}{
		{atLeast(10), []ratio{of(coldStart, "slow", "quick", "not run")}, "8x MISSED"},
		{atMost(10), []ratio{of(coldStart, "slow", "quick")}, "8x holds"},
		{atLeast(10), []ratio{of(coldStart, "cut short")}, "over 300x holds"},
		{atMost(1000), []ratio{of(coldStart, "cut short")}, "not reached MISSED"},
		{atLeast(1), []ratio{of(peakMemory, "quick", "cut short")}, "not reached MISSED"},
		{atLeast(5), []ratio{of(coldStart, "slow"), of(peakMemory, "slow")}, "3x (peak memory) MISSED"},
		{atMost(5), []ratio{of(coldStart, "slow"), of(peakMemory, "slow")}, "100x (cold start) MISSED"},
		{atLeast(1), []ratio{of(coldStart, "not run")}, ""},
	} {
		row := target{bound: c.bound, ratios: c.ratios}.judge(all)
		if got := strings.Join(row[min(len(row), 2):], " "); got != c.want {
			t.Errorf("%s of %v: got %q, want %q", c.bound, c.ratios, got, c.want)
		}
	}
}

func TestTheMixHasItsStatedShares(t *testing.T) {
	const size = 10000
	shares, endpoints := map[string]int{}, map[string]int{}
	count := func(what string, has bool) { shares[what] += map[bool]int{true: 1}[has] }
	for _, o := range mix(size).build(&builder{random: rand.New(rand.NewPCG(1, 1))}) {
		switch o := o.(type) {
		case *objects.Service:
			count("dual-stack", len(o.Spec.ClusterIPs) == 2)
			count("three ports", len(o.Spec.Ports) == 3)
			count("UDP", o.Spec.Ports[len(o.Spec.Ports)-1].Protocol == "UDP")
			count("source ranges", len(o.Spec.LoadBalancerSourceRanges) == 5)
			count("Local", o.Spec.HealthCheckNodePort != 0)
			count("affinity", o.Spec.SessionAffinityConfig != nil)
		case *discoveryv1.EndpointSlice:
			if service := o.Labels[discoveryv1.LabelServiceName]; o.AddressType == "IPv4" {
				count("hints", endpoints[service] == 0 && o.Endpoints[0].Hints != nil)
				endpoints[service] += len(o.Endpoints)
			}
		}
	}
	for what, percent := range map[string]int{"dual-stack": 50, "three ports": 40, "UDP": 10, "source ranges": 6, "Local": 6, "affinity": 5, "hints": 30} {
		if math.Abs(float64(shares[what])/float64(percent*size/100)-1) > 0.1 {
			t.Errorf("%d of %d Services have %s, want %d%%", shares[what], size, what, percent)
		}
	}
	if sizes := slices.Sorted(maps.Values(endpoints)); sizes[0] != 1 || sizes[size/2] != 3 || sizes[size-1] < 150 || sizes[size-1] > 200 {
		t.Errorf("Services have from %d to %d endpoints, with a median of %d", sizes[0], sizes[size-1], sizes[size/2])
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
	cutShort := figures{allCold: {Value: 300, AtLeast: true}}
	rows := judge((&results{Fleets: []fleetResult{{large.name, 5000, cutShort}, {large.name, 15000, cutShort}}}).byTitle())
	if len(rows) != 7 || slices.ContainsFunc(rows, func(row []string) bool { return row[3] != "MISSED" }) {
		t.Errorf("got %q, want seven targets missed", rows)
	}
}
