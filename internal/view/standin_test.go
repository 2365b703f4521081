package view

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// claimant is a Service that wants the one load-balancer frontend of these tests.
type claimant struct {
	name         state.Name
	hasEndpoints bool
	sourceRange  string
}

// claimsOf returns the objects of claimants, the first of which is the oldest.
func claimsOf(claimants ...claimant) objects.Batch {
	batch := objects.Batch{Services: map[state.Name]*objects.Service{}, Slices: map[state.Name]*objects.Slice{}}
	for i, c := range claimants {
		addresses := state.Addresses{ClusterIP: netip.AddrFrom4([4]byte{10, 96, 0, byte(i)}), LoadBalancerIPs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}
		if c.sourceRange != "" {
			addresses.Restricted, addresses.SourceRanges = true, []netip.Prefix{netip.MustParsePrefix(c.sourceRange)}
		}
		batch.Services[c.name] = &objects.Service{Name: c.name, Created: int64(i), Spec: state.Spec{
			Ports: []state.PortSpec{{Protocol: state.TCP, Port: 80}}, Families: []state.Addresses{addresses},
		}}
		batch.Slices[c.name] = &objects.Slice{
			Name: c.name, Service: c.name, Ports: []objects.SlicePort{{Protocol: state.TCP, Port: 8080}},
			Endpoints: []objects.Endpoint{{Addr: netip.MustParseAddr("10.1.0.1"), Ready: c.hasEndpoints}},
		}
	}
	return batch
}

func TestWhoGetsAContestedFrontend(t *testing.T) {
	for name, c := range map[string]struct {
		claimants []claimant
		want      state.Name
	}{
		"the oldest":                            {[]claimant{{"a/z", true, ""}, {"a/y", true, ""}}, "a/z"},
		"the oldest, if none has endpoints":     {[]claimant{{"a/z", false, ""}, {"a/y", false, ""}}, "a/z"},
		"the oldest with endpoints":             {[]claimant{{"a/z", false, ""}, {"a/y", true, ""}, {"a/x", true, ""}}, "a/y"},
		"never another namespace":               {[]claimant{{"a/z", false, ""}, {"b/y", true, ""}}, "a/z"},
		"not even one that is in between":       {[]claimant{{"a/z", false, ""}, {"b/y", true, ""}, {"a/x", true, ""}}, "a/x"},
		"not one without source ranges":         {[]claimant{{"a/z", false, "10.0.0.0/16"}, {"a/y", true, ""}}, "a/z"},
		"not one with wider ranges":             {[]claimant{{"a/z", false, "10.0.0.0/16"}, {"a/y", true, "10.0.0.0/8"}}, "a/z"},
		"one with the same ranges":              {[]claimant{{"a/z", false, "10.0.0.0/16"}, {"a/y", true, "10.0.0.0/16"}}, "a/y"},
		"not one wider than any that it passes": {[]claimant{{"a/z", false, ""}, {"a/y", false, "10.0.0.0/16"}, {"a/x", true, ""}}, "a/z"},
	} {
		var winners []state.Name
		for _, edit := range New(Options{}).Apply(claimsOf(c.claimants...)).Edits {
			if spec, err := state.DecodeSpec(edit.Entry.Header()); err == nil && len(spec.Conflicts) == 0 {
				winners = append(winners, edit.Name)
			}
		}
		if !slices.Equal(winners, []state.Name{c.want}) {
			t.Errorf("%s: it went to %v, want %s", name, winners, c.want)
		}
	}
}

func TestAChangeOfEndpointsRecomputesOnlyThoseWhoGainOrLose(t *testing.T) {
	v := New(Options{})
	v.Apply(claimsOf(claimant{"a/z", true, ""}, claimant{"a/y", true, ""}, claimant{"a/x", true, ""}, claimant{"b/w", true, ""}))
	for _, step := range []struct {
		change claimant
		want   []state.Name
	}{
		{claimant{"a/x", false, ""}, []state.Name{"a/x"}},
		{claimant{"a/z", false, ""}, []state.Name{"a/y", "a/z"}},
		{claimant{"a/x", true, ""}, []state.Name{"a/x"}},
		{claimant{"a/z", true, ""}, []state.Name{"a/y", "a/z"}},
	} {
		v.Apply(objects.Batch{Slices: claimsOf(step.change).Slices})
		if got := slices.Sorted(maps.Keys(v.dirty)); !slices.Equal(got, step.want) {
			t.Errorf("%v recomputed %v, want %v", step.change, got, step.want)
		}
	}
}
