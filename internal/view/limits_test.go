package view

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

func TestAServiceBeyondTheLimitKeepsItsShareOfReadyEndpointsAndIsTold(t *testing.T) {
	nth := func(first byte, n int) netip.Addr { return netip.AddrFrom4([4]byte{first, 0, byte(n >> 8), byte(n)}) }
	for name, c := range map[string]struct {
		frontends, endpoints, want int
		affinity                   time.Duration
		note                       string
	}{
		"at the limit":             {frontends: 1000, endpoints: 1000, want: 999},
		"beyond it":                {frontends: 2000, endpoints: 1000, want: 500, note: "Each port uses only 500."},
		"affinity, many frontends": {frontends: 200, endpoints: 1000, affinity: time.Hour, want: 500, note: "more than 100000"},
		"affinity, one port":       {frontends: 1, endpoints: 17_000, affinity: time.Hour, want: state.MaxAffinityEndpoints, note: "Each port uses only 16000."},
	} {
		addresses := state.Addresses{ClusterIP: nth(172, 0)}
		for n := 1; n < c.frontends; n++ {
			addresses.ExternalIPs = append(addresses.ExternalIPs, nth(172, n))
		}
		slice := &objects.Slice{Name: large, Service: large, Ports: []objects.SlicePort{{Protocol: state.TCP, Port: 80}}}
		for n := range c.endpoints {
			slice.Endpoints = append(slice.Endpoints, objects.Endpoint{Addr: nth(10, n), Ready: n > 0})
		}
		v := New(Options{})
		out := v.Apply(objects.Batch{Slices: map[state.Name]*objects.Slice{large: slice}, Services: map[state.Name]*objects.Service{large: {
			Name: large, Spec: state.Spec{Ports: []state.PortSpec{{Protocol: state.TCP, Port: 80}}, Families: []state.Addresses{addresses}, Affinity: c.affinity},
		}}})
		if got := v.services[large].entries[ClusterLayer].Endpoints().Len(); got != c.want {
			t.Errorf("%s: %d endpoints are used, want %d", name, got, c.want)
		}
		told := len(out.Problems) == 1 && out.Problems[0].Reason == objects.LimitExceeded && strings.Contains(out.Problems[0].Note, c.note)
		if told != (c.note != "") {
			t.Errorf("%s: the problems are %v, want %q", name, out.Problems, c.note)
		}
	}
}

func TestAServiceBeyondTheLimitIsStillFollowedSliceBySlice(t *testing.T) {
	const perPort = 250
	random, addresses := rand.New(rand.NewPCG(1, 1)), state.Addresses{ClusterIP: netip.MustParseAddr("172.16.0.0")}
	for addr := addresses.ClusterIP.Next(); 2*(1+len(addresses.ExternalIPs)) < MaxEndpoints/perPort; addr = addr.Next() {
		addresses.ExternalIPs = append(addresses.ExternalIPs, addr)
	}
	ports := []objects.SlicePort{{Name: "a", Protocol: state.TCP, Port: 1}, {Name: "b", Protocol: state.TCP, Port: 2}}
	all := objects.Batch{Slices: map[state.Name]*objects.Slice{}, Services: map[state.Name]*objects.Service{large: {Name: large, Spec: state.Spec{
		Ports: []state.PortSpec{{Name: "a", Protocol: state.TCP, Port: 1}, {Name: "b", Protocol: state.TCP, Port: 2}}, Families: []state.Addresses{addresses},
	}}}}
	// The first slices fill port a, and only the later ones have port b.
	draw := func(n int) *objects.Slice {
		slice := &objects.Slice{Name: state.Name(fmt.Sprint(large, n)), Service: large, Ports: ports[:1+n/5]}
		for i := range 100 {
			slice.Endpoints = append(slice.Endpoints, objects.Endpoint{Addr: netip.AddrFrom4([4]byte{10, 0, byte(n), byte(i)}), Ready: random.IntN(10) > 0})
		}
		all.Slices[slice.Name] = slice
		return slice
	}
	for n := range 10 {
		draw(n)
	}
	v := New(Options{})
	v.Apply(all)
	first := v.services[large].index
	for step := range 20 {
		slice, fresh := draw(random.IntN(10)), New(Options{})
		v.Apply(objects.Batch{Slices: map[state.Name]*objects.Slice{slice.Name: slice}})
		fresh.Apply(all)
		got := v.services[large].entries[ClusterLayer]
		if got.Digest() != fresh.services[large].entries[ClusterLayer].Digest() || got.Endpoints().Len() != 2*perPort {
			t.Fatalf("step %d: %d endpoints are used, and they must be the %d of a new view", step, got.Endpoints().Len(), 2*perPort)
		}
	}
	if first == nil || v.services[large].index != first {
		t.Error("the endpoints were all chosen again")
	}
}
