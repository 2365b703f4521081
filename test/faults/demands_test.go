//go:build integration

package faults

import (
	"context"
	"math"
	"sync"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
)

// greet opens a stream on which the test plays the agent.
func (s *stage) greet(r *replica, hello *pb.Hello) pb.Feed_WatchClient {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), lab.WaitTimeout)
	s.t.Cleanup(cancel)
	stream, err := pb.NewFeedClient(harness.Inspect(s.t, r.Address).Conn).Watch(ctx)
	s.must(err)
	s.must(stream.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Hello{Hello: hello}}))
	return stream
}

// receiveUntil reads a stream up to the first message that is wanted.
func (s *stage) receiveUntil(stream pb.Feed_WatchClient, wanted func(*pb.WatchResponse) bool) *pb.WatchResponse {
	s.t.Helper()
	for {
		response, err := stream.Recv()
		if s.must(err); wanted(response) {
			return response
		}
	}
}

func isCommit(response *pb.WatchResponse) bool { return response.GetCommit() != nil }

func TestAnAgentThatClaimsTheHighestVersionsDelaysNoOther(t *testing.T) {
	s := newStage(t, harness.APIServer)
	replica := s.startReplicas(1, gated)[0]
	s.startAgent()
	replica.gate.set(gateFault{holdLists: true})
	listings := replica.gate.count(sliceListing)
	highest := state.Versions{Services: math.MaxUint64, Slices: math.MaxUint64, Nodes: math.MaxUint64}
	stream := s.greet(replica, &pb.Hello{Node: "forgetful", Versions: highest.Proto()})
	s.awaitRequests(replica.gate, sliceListing, listings+1)
	s.backWeb(s.b)
	s.expectWeb(s.b)

	replica.gate.set(gateFault{})
	s.receiveUntil(stream, isCommit)
	s.backWeb(s.c)
	s.expectWeb(s.c)
}

func TestAnAgentMayAnswerManyOldBarriersAtOnce(t *testing.T) {
	s := newStage(t, harness.Manifests)
	replica := s.startReplicas(1, direct)[0]
	stream := s.greet(replica, &pb.Hello{Node: s.node.Name})
	s.receiveUntil(stream, isCommit)

	inspector := harness.Inspect(t, replica.Address)
	var old []uint64
	for range 400 {
		ctx, giveUp := context.WithCancel(t.Context())
		var waiting sync.WaitGroup
		waiting.Go(func() { _, _ = inspector.Wait(ctx, &pb.WaitRequest{Service: s.web.Namespace + "/web"}) })
		asked := s.receiveUntil(stream, func(response *pb.WatchResponse) bool { return response.GetQuestion() != nil })
		old = append(old, asked.GetQuestion().GetId())
		giveUp()
		waiting.Wait()
	}
	for _, id := range old {
		// A refusal shows in the node's state.
		_ = stream.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Answer{Answer: &pb.Answer{Id: id}}})
	}
	// The replica reads in order, so it has read the answers once it has this report.
	_ = stream.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Report{Report: &pb.Report{Error: "after the answers"}}})
	inspector.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_FAILING)
	s.awaitMetric(replica.metrics, 0, "switchyard_refused_streams_total", "reason=invalid")
}
