package conntrack

import (
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

func TestAFlowToAnEndpointThatIsBeingWrittenIsNotStale(t *testing.T) {
	frontend := state.Socket{Addr: netip.MustParseAddr("10.96.0.10"), Protocol: state.UDP, Port: 53}
	backedBy := func(n int) *state.Service {
		return &state.Service{Name: "a/dns", Ports: []state.Port{{
			Protocol: state.UDP, Frontends: []state.Frontend{{Socket: frontend}}, Cluster: []netip.AddrPort{backendtest.SpareEndpoint(state.IPv4, n)},
		}}}
	}
	c, node := NewCleaner(backendtest.Settings(state.IPv4)), backendtest.Node(state.IPv4)
	expect := func(when string, want ...bool) {
		t.Helper()
		for n, stale := range want {
			if f := (flow{origDst: frontend.AddrPort(), replySrc: backendtest.SpareEndpoint(state.IPv4, n)}); c.stale(f, c.suspect) != stale {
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
