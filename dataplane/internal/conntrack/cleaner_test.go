package conntrack

import (
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

func TestAFlowToAnEndpointThatIsBeingWrittenIsNotStale(t *testing.T) {
	frontend := state.Socket{Addr: netip.MustParseAddr("10.96.0.10"), Protocol: state.UDP, Port: 53}
	backedBy := func(n int) *state.Service {
		return &state.Service{Name: "a/dns", Ports: []state.Port{{
			Protocol: state.UDP, Frontends: []state.Frontend{{Socket: frontend}}, Cluster: sorted.Of(backendtest.SpareEndpoint(state.IPv4, n)),
		}}}
	}
	c, node := NewCleaner(backendtest.Settings(state.IPv4)), backendtest.Node(state.IPv4)
	expect := func(when string, want ...bool) {
		t.Helper()
		for n, stale := range want {
			if f := (flow{protocol: state.UDP, origDst: frontend.AddrPort(), replySrc: backendtest.SpareEndpoint(state.IPv4, n)}); c.staleUDP(f, c.suspect, c.nodePortTest()) != stale {
				t.Errorf("%s: a flow to endpoint %d is judged stale: %t", when, n, !stale)
			}
		}
	}
	c.Changed(node, backendtest.Created(backedBy(0)))
	swap := []backend.Change{{Old: backedBy(0), New: backedBy(1)}}
	c.Expect(swap)
	expect("during the write", false, false, true)
	c.Changed(node, swap)
	expect("after it", true, false, true)
}

func TestOnlyAChangeThatCanLeaveEntriesWrongCausesAScan(t *testing.T) {
	service := backendtest.Victim(state.IPv4)
	backedBy := func(numbers ...int) *state.Service {
		var endpoints []netip.AddrPort
		for _, n := range numbers {
			endpoints = append(endpoints, backendtest.SpareEndpoint(state.IPv4, n))
		}
		return backendtest.WithEndpoints(service, endpoints...)
	}
	for name, c := range map[string]struct {
		change backend.Change
		scans  bool
	}{
		"a new Service":            {backend.Change{New: backedBy(1)}, true},
		"a first endpoint":         {backend.Change{Old: backedBy(), New: backedBy(1)}, true},
		"more endpoints":           {backend.Change{Old: backedBy(1, 3), New: backedBy(0, 1, 2, 3, 4)}, false},
		"one replaced":             {backend.Change{Old: backedBy(1, 3, 4), New: backedBy(1, 2, 4)}, true},
		"a Service deleted":        {backend.Change{Old: backedBy(1)}, true},
		"an empty Service deleted": {backend.Change{Old: backedBy()}, false},
	} {
		cleaner, node := NewCleaner(backendtest.Settings(state.IPv4)), backendtest.Node(state.IPv4)
		cleaner.Changed(node, nil)
		cleaner.Changed(node, []backend.Change{c.change})
		if scans := len(cleaner.reroutes) > 0; scans != c.scans || len(cleaner.suspect) > 0 {
			t.Errorf("%s causes a scan for TCP: %t, want %t; and one for UDP on %v", name, scans, c.scans, cleaner.suspect)
		}
	}
}
