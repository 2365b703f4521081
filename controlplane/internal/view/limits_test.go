package view

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/objects"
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
