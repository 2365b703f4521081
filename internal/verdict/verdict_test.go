package verdict

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func TestWhatCountsAsHealthy(t *testing.T) {
	behind := func(lag time.Duration) *pb.NodeStatus {
		return &pb.NodeStatus{State: pb.NodeState_NODE_STATE_BEHIND, Lag: durationpb.New(lag)}
	}
	for node, want := range map[*pb.NodeStatus]bool{
		{State: pb.NodeState_NODE_STATE_IN_SYNC}:                true,
		behind(3 * time.Second):                                 true,
		behind(11 * time.Second):                                false,
		{State: pb.NodeState_NODE_STATE_IN_SYNC, FaultCount: 1}: false,
		{State: 99}: false, // from a newer replica
	} {
		if got := Usual.Healthy(&pb.ListNodesResponse{Nodes: []*pb.NodeStatus{node}, Summary: &pb.FleetSummary{Nodes: 1}}); got != want {
			t.Errorf("with the node {%v}, healthy is %t", node, got)
		}
	}
}

func TestEachWayOfLosingANodeHasItsOwnCause(t *testing.T) {
	const stale, disconnected = pb.NodeState_NODE_STATE_STALE, pb.NodeState_NODE_STATE_DISCONNECTED
	replicas := []*pb.ReplicaStatus{{Name: "lost", State: pb.ReplicaState_REPLICA_STATE_UNREACHABLE}}
	long := durationpb.New(time.Minute)
	for node, want := range map[*pb.NodeStatus]string{
		{State: pb.NodeState_NODE_STATE_NO_AGENT}:              "no replica knows of an agent; look at its pod",
		{State: disconnected, ReportAge: long}:                 "its agent's stream has ended; last heard 60s ago",
		{State: disconnected, ReportAge: long, TimedOut: true}: "its agent fell silent, and its stream timed out; last heard 60s ago",
		{State: stale, ReportAge: long}:                        "its agent is frozen or cut off; last heard 60s ago",
		{State: stale, ReportAge: long, Replica: "lost"}:       "its replica cannot be reached; last heard 60s ago",
		{State: stale, ReportAge: durationpb.New(time.Second)}: "its replica has lost the API server; last heard 1.0s ago",
	} {
		if got := Cause(node, replicas); got != want {
			t.Errorf("for {%v} got %q, want %q", node, got, want)
		}
	}
}
