//go:build integration

package faults

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

func TestTheFleetViewTellsEachConditionOfAnAgent(t *testing.T) {
	s := newStage(t, harness.Manifests)
	fleet := harness.Inspect(t, s.startReplicas(1, direct)[0].Address)
	agent := simulated.Start(t.Context(), simulated.Options{Node: s.node.Name, Replicas: s.addresses()})
	defer agent.Stop()
	confirms := func(timeout time.Duration) bool {
		response, err := fleet.Wait(t.Context(), &pb.WaitRequest{Service: "default/web", Timeout: durationpb.New(timeout)})
		s.must(err)
		return response.GetDone()
	}
	recovers := func() {
		agent.Set(simulated.Condition{})
		fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
		if !confirms(lab.AnswerTimeout) {
			t.Error("a healthy agent did not confirm a barrier")
		}
	}

	recovers()
	isolated := []*pb.ServiceFault{{Service: "default/web", Kind: pb.ServiceFault_KIND_ISOLATED, Cause: "refused"}}
	for i, test := range []struct {
		condition simulated.Condition
		want      pb.NodeState
	}{
		{simulated.Condition{Stuck: true}, pb.NodeState_NODE_STATE_BEHIND},
		{simulated.Condition{Error: "no room"}, pb.NodeState_NODE_STATE_FAILING},
		{simulated.Condition{Faults: isolated}, pb.NodeState_NODE_STATE_FAILING},
		{simulated.Condition{Silent: true}, pb.NodeState_NODE_STATE_STALE},
	} {
		agent.Set(test.condition)
		s.Apply(s.web.Affinity(int32(60 + i)))
		fleet.AwaitState(s.node.Name, test.want)
		if confirms(time.Second) {
			t.Errorf("an agent confirmed a barrier in the condition %+v", test.condition)
		}
		recovers()
	}
	agent.Stop()
	fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_DISCONNECTED)
}
