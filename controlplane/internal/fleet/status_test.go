package fleet

import (
	"errors"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func TestTheBestReportOfANodeCounts(t *testing.T) {
	const (
		inSync       = pb.NodeState_NODE_STATE_IN_SYNC
		behind       = pb.NodeState_NODE_STATE_BEHIND
		stale        = pb.NodeState_NODE_STATE_STALE
		disconnected = pb.NodeState_NODE_STATE_DISCONNECTED
	)
	says := func(replica string, state pb.NodeState, secondsAgo time.Duration, err error) *peer {
		return &peer{err: err, last: peerReport{
			instance: replica, replica: &pb.ReplicaStatus{Name: replica}, asked: time.Now(),
			byName: map[string]*pb.NodeStatus{"n": {Name: "n", Replica: replica, State: state, Healthy: true, ReportAge: durationpb.New(secondsAgo * time.Second)}},
		}}
	}
	down := errors.New("down")
	for name, c := range map[string]struct {
		a, b    *peer
		replica string
		state   pb.NodeState
	}{
		"it moved, and its old stream lingers": {says("a", inSync, 8, nil), says("b", behind, 1, nil), "b", behind},
		"its successor runs":                   {says("a", disconnected, 0, nil), says("b", inSync, 8, nil), "b", inSync},
		"it moved and then died":               {says("a", stale, 20, nil), says("b", disconnected, 3, nil), "b", disconnected},
		"its replica is unreachable":           {says("a", disconnected, 60, nil), says("b", inSync, 1, down), "b", stale},
		"it left a replica that is down":       {says("a", inSync, 9, nil), says("b", inSync, 1, down), "a", inSync},
	} {
		f := New("self", func() bool { return false }, prometheus.NewRegistry())
		f.PutNodes(map[string]*objects.Node{"n": {WantsAgent: true}, "unselected": {}})
		peers := NewPeers(f, func() *pb.ReplicaStatus { return &pb.ReplicaStatus{} }, nil, nil)
		peers.peers = map[string]*peer{"a:1": c.a, "b:1": c.b}
		all := peers.Status()
		if node := all.Node("n"); len(all.Nodes) != 1 || node.GetReplica() != c.replica || node.GetState() != c.state ||
			(c.state == stale && node.GetHealthy()) || len(all.Replicas) != 3 {
			t.Errorf("%s: got %v", name, all)
		}
	}
}

func TestAgesGrowWhileAReplicaCannotBeAsked(t *testing.T) {
	for _, state := range []pb.NodeState{pb.NodeState_NODE_STATE_IN_SYNC, pb.NodeState_NODE_STATE_DISCONNECTED} {
		last := &pb.NodeStatus{State: state, ReportAge: durationpb.New(time.Second), ConfirmedAge: durationpb.New(2 * time.Second)}
		got := nodeReport{last, time.Minute, true}.effective()
		if got.GetReportAge().AsDuration() != time.Minute || got.GetConfirmedAge().AsDuration() != time.Minute+time.Second {
			t.Errorf("a minute after its last report, a node that was %s is {%v}", state, got)
		}
	}
}

func TestOnlyAClearExcessIsShed(t *testing.T) {
	replica := func(streams uint32, state pb.ReplicaState) *pb.ReplicaStatus {
		return &pb.ReplicaStatus{Streams: streams, State: state}
	}
	const serving = pb.ReplicaState_REPLICA_STATE_SERVING
	for _, c := range []struct {
		own, want int
		other     *pb.ReplicaStatus
	}{
		{1000, 500, replica(0, serving)},
		{1050, 0, replica(950, serving)},
		{3, 0, replica(0, serving)},
		{1000, 0, replica(0, pb.ReplicaState_REPLICA_STATE_STALE)},
	} {
		if got := excess(c.own, []*pb.ReplicaStatus{replica(uint32(c.own), serving), c.other}); got != c.want {
			t.Errorf("with %d beside %v: got %d, want %d", c.own, c.other, got, c.want)
		}
	}
}

func TestAnAgentGetsTimeToLeaveAReplicaThatIsLost(t *testing.T) {
	asked := time.Now().Add(-time.Minute)
	for err, want := range map[error]time.Time{nil: asked.Add(-9 * time.Second), errors.New("down"): asked.Add(moveTime)} {
		peers := NewPeers(New("self", nil, prometheus.NewRegistry()), nil, nil, nil)
		node := &pb.NodeStatus{State: pb.NodeState_NODE_STATE_IN_SYNC, ReportAge: durationpb.New(9 * time.Second)}
		peers.peers["a:1"] = &peer{err: err, last: peerReport{asked: asked, byName: map[string]*pb.NodeStatus{"n": node}}}
		if got := peers.LastHeard("n"); !got.Equal(want) {
			t.Errorf("with the replica's error %v, the agent counts as heard %s after the replica answered", err, got.Sub(asked))
		}
	}
}
