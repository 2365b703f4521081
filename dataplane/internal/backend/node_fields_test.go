package backend

import (
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/vary"
)

func TestNodeEqualComparesEveryField(t *testing.T) {
	example := func() Node {
		addr, prefix := netip.MustParseAddr("10.0.0.5"), netip.MustParsePrefix("10.0.0.0/8")
		return Node{
			Addr: addr, PodCIDR: prefix, Pods: PodDetector{CIDR: prefix}, NodePortAddrs: []netip.Addr{addr}, ServiceCIDRs: []netip.Prefix{prefix},
			Drain: Drain{Pods: []netip.Prefix{prefix}},
		}
	}
	if !example().Equal(example()) {
		t.Error("a Node differs from its copy")
	}
	for field, other := range vary.Each(example) {
		if example().Equal(other) {
			t.Errorf("Equal ignores Node%s", field)
		}
	}
}
