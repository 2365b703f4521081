package reconcile

import (
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

func TestOldRulesKeepServingOnlyWhereThatIsSafe(t *testing.T) {
	service := func(ranges []netip.Prefix, ports ...uint16) *state.Service {
		s := &state.Service{Addresses: state.Addresses{Restricted: ranges != nil, SourceRanges: ranges}, Ports: make([]state.Port, 1)}
		for _, port := range ports {
			s.Ports[0].Frontends = append(s.Ports[0].Frontends, state.Frontend{Socket: state.Socket{Port: port}})
		}
		return s
	}
	office := []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
	for name, c := range map[string]struct {
		previous, refused *state.Service
		want              bool
	}{
		"a frontend was added":      {service(nil, 80), service(nil, 80, 81), true},
		"a frontend was given up":   {service(nil, 80, 81), service(nil, 80), false},
		"sources have been limited": {service(nil, 80), service(office, 80), false},
		"the Service is new":        {nil, service(nil, 80), false},
	} {
		if got := safeFallback(c.previous, c.refused); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
