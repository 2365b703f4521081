package inspect

import (
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func TestASampleHasEveryZoneAndMode(t *testing.T) {
	nodes := []*pb.NodeStatus{{Zone: "small", Mode: "nftables"}, {Zone: "large", Mode: "iptables"}}
	for range 1000 {
		nodes = append(nodes, &pb.NodeStatus{Zone: "large", Mode: "nftables"})
	}
	drawn := map[[2]string]int{}
	for _, node := range sample(nodes, 5) {
		drawn[[2]string{node.GetZone(), node.GetMode()}]++
	}
	if len(drawn) != 3 || drawn[[2]string{"large", "nftables"}] != 3 {
		t.Errorf("the sample has %v", drawn)
	}
}
