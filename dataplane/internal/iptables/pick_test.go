package iptables

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// TestEndpointsAreEquallyLikely multiplies out the probabilities on the way to each DNAT.
func TestEndpointsAreEquallyLikely(t *testing.T) {
	for _, count := range []int{1, 3, maxFlat, maxFlat + 1, 3000} {
		service := backendtest.Uniform(state.IPv4, 1, count)[0]
		r := renderer{prefix: prefix}
		rendered := r.service(service)
		shares := map[netip.AddrPort]float64{}
		var walk func(chain string, share float64)
		walk = func(chain string, share float64) {
			for rule := range strings.Lines(string(rendered.chains[xtables.Chain{Table: xtables.NAT, Name: chain}])) {
				if strings.Contains(rule, "-j MARK") {
					continue
				}
				probability := 1.0
				if _, rest, found := strings.Cut(rule, "--probability "); found {
					if _, err := fmt.Sscan(rest, &probability); err != nil {
						t.Fatal(err)
					}
				}
				words := strings.Fields(rule)
				if endpoint, err := netip.ParseAddrPort(words[len(words)-1]); err == nil {
					shares[endpoint] += share * probability
				} else {
					walk(words[len(words)-1], share*probability)
				}
				share *= 1 - probability
			}
		}
		entry := strings.Fields(string(rendered.entries[0].rule))
		walk(entry[len(entry)-1], 1)
		for _, endpoint := range service.Ports[0].Cluster.Slice() {
			if ratio := shares[endpoint] * float64(count); ratio < 0.999 || ratio > 1.001 {
				t.Fatalf("of %d endpoints, %s gets %.4f times its share", count, endpoint, ratio)
			}
		}
	}
}
