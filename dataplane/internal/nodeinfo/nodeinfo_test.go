package nodeinfo

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

func TestWhereNodePortsAnswer(t *testing.T) {
	addr, prefix := netip.MustParseAddr, netip.MustParsePrefix
	known := state.Node{Addrs: []netip.Addr{addr("10.0.0.1")}}
	host := []netip.Addr{addr("10.0.0.1"), addr("192.168.0.1"), addr("fd00::1")}
	const everywhere = "true [10.0.0.1 192.168.0.1] true"
	for _, c := range []struct {
		name     string
		settings Settings
		node     state.Node
		want     string // everywhere, the addresses, and on loopback
	}{
		{"by default", Settings{}, known, everywhere},
		{"primary", Settings{NodePortsOnPrimary: true}, known, "false [10.0.0.1] false"},
		{"primary, while it is unknown", Settings{NodePortsOnPrimary: true}, state.Node{}, "false [] false"},
		{"primary by default", Settings{PrimaryByDefault: true}, known, "false [10.0.0.1] false"},
		{"primary by default, while it is unknown", Settings{PrimaryByDefault: true}, state.Node{}, everywhere},
		{"primary by default, and a range", Settings{PrimaryByDefault: true, NodePortCIDRs: []netip.Prefix{prefix("192.168.0.0/16")}}, known, "false [192.168.0.1] false"},
		{"primary, known only in the other family", Settings{NodePortsOnPrimary: true}, state.Node{Addrs: host[2:]}, "false [] false"},
		{"primary, unknown beside a range", Settings{NodePortsOnPrimary: true, NodePortCIDRs: []netip.Prefix{prefix("192.168.0.0/16")}}, state.Node{}, "false [192.168.0.1] false"},
		{"primary, overridden by loopback", Settings{NodePortsOnPrimary: true, NodeIP: addr("127.0.0.1")}, known, "false [10.0.0.1] false"},
		{"primary, overridden", Settings{NodePortsOnPrimary: true, NodeIP: addr("192.168.0.1")}, known, "false [192.168.0.1] false"},
		{"ranges", Settings{NodePortCIDRs: []netip.Prefix{prefix("192.168.0.0/16"), prefix("127.0.0.0/8")}}, known, "false [192.168.0.1] true"},
		{"ranges that match nothing", Settings{NodePortCIDRs: []netip.Prefix{prefix("172.16.0.0/12")}}, known, "false [] false"},
		{"ranges of the other family", Settings{NodePortCIDRs: []netip.Prefix{prefix("fd00::/8")}}, known, everywhere},
	} {
		node := c.settings.describe(state.IPv4, c.node, nil, host)
		if got := fmt.Sprint(node.NodePortsEverywhere, node.NodePortAddrs, node.NodePortsOnLoopback); got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}
