package inspect

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/history"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// historyTimeout bounds each of the two questions to another replica.
const historyTimeout = 3 * time.Second

// History merges every replica's entries, and then has each count the arrivals on its own nodes.
func (s *Service) History(ctx context.Context, filter *pb.HistoryRequest) (*pb.HistoryResponse, error) {
	switch err := s.Streams.CheckReady(); {
	case err != nil:
		return nil, err
	case filter.GetService() != "" && !state.Name(filter.GetService()).Valid():
		return nil, status.Errorf(codes.InvalidArgument, "service is %.300q, and must be NAMESPACE/NAME", filter.GetService())
	case filter.GetSince().AsDuration() < 0:
		return nil, status.Errorf(codes.InvalidArgument, "since is %s, and cannot be negative", filter.GetSince().AsDuration())
	}
	s.Peers.Refresh(ctx)
	fleet := s.HistoryFleet()
	own := s.Past.Select(filter)
	parts, unasked := askPeers(ctx, s, fleet.Replicas, func(ctx context.Context, client pb.PeerClient) (*pb.HistoryResponse, error) {
		answer, err := client.ListHistory(ctx, &pb.ListHistoryRequest{Filter: filter})
		if err == nil {
			history.Rebase(answer.GetHistory(), time.Now())
		}
		return answer.GetHistory(), err
	})
	// A replica that has lost the API server has missed changes.
	if s.Streams.Stale() {
		parts = append(parts, own)
	} else {
		parts = slices.Insert(parts, 0, own)
	}
	response := history.Merge(filter, parts)
	if err := s.checkKnown(filter, response, fleet); err != nil {
		return nil, err
	}

	asked := slices.DeleteFunc(slices.Clone(fleet.Replicas), func(r *pb.ReplicaStatus) bool { return slices.Contains(unasked, r.GetName()) })
	counts, uncounted := askPeers(ctx, s, asked, func(ctx context.Context, client pb.PeerClient) (*pb.CountArrivalsResponse, error) {
		return client.CountArrivals(ctx, history.Keys(response, filter.GetNode()))
	})
	response.UnaskedReplicas = slices.Sorted(slices.Values(append(unasked, uncounted...)))
	history.AddArrivals(response, filter.GetNode(), append(counts, s.Past.Count(history.Keys(response, filter.GetNode()), fleet)))
	return response, nil
}

// checkKnown keeps a misspelt name from passing for one to which nothing has happened.
func (s *Service) checkKnown(filter *pb.HistoryRequest, response *pb.HistoryResponse, fleet history.Fleet) error {
	switch service, node := filter.GetService(), filter.GetNode(); {
	case len(response.GetEntries()) > 0:
	case service != "" && s.Store.Service(state.Name(service)) == nil:
		return status.Errorf(codes.NotFound, "the Service %q does not exist or is not proxied, and no entry names it", service)
	case node != "" && s.Store.Node(node) == nil && !slices.ContainsFunc(fleet.Nodes, func(n *pb.NodeStatus) bool { return n.GetName() == node }):
		return status.Errorf(codes.NotFound, "there is no node %.300q, and no entry names it", node)
	}
	return nil
}

// askPeers asks the other replicas at once. It returns the answers, and the names of those that gave none.
func askPeers[T any](ctx context.Context, s *Service, replicas []*pb.ReplicaStatus, ask func(context.Context, pb.PeerClient) (*T, error)) (answers []*T, unasked []string) {
	ctx, cancel := context.WithTimeout(ctx, historyTimeout)
	defer cancel()
	others := slices.DeleteFunc(slices.Clone(replicas), func(r *pb.ReplicaStatus) bool {
		return r.GetName() == s.Replica || r.GetState() == pb.ReplicaState_REPLICA_STATE_MISSING
	})
	answers = make([]*T, len(others))
	var calls sync.WaitGroup
	for i, replica := range others {
		if replica.GetState() == pb.ReplicaState_REPLICA_STATE_UNREACHABLE {
			continue
		}
		calls.Go(func() {
			_ = s.Peers.Call(replica.GetAddress(), func(client pb.PeerClient) (err error) { // the lack of an answer says enough
				answers[i], err = ask(ctx, client)
				return err
			})
		})
	}
	calls.Wait()
	for i, answer := range answers {
		if answer == nil {
			unasked = append(unasked, others[i].GetName())
		}
	}
	return slices.DeleteFunc(answers, func(answer *T) bool { return answer == nil }), unasked
}

// HistoryFleet returns the fleet as the other replicas last described it.
func (s *Service) HistoryFleet() history.Fleet {
	all := s.Peers.Status()
	return history.Fleet{Replica: s.Replica, Nodes: all.Nodes, Replicas: all.Replicas}
}

// ListHistory is this replica's part of another's history.
func (s *Service) ListHistory(_ context.Context, request *pb.ListHistoryRequest) (*pb.ListHistoryResponse, error) {
	return &pb.ListHistoryResponse{History: s.Past.Select(request.GetFilter())}, nil
}

// CountArrivals is its part of the arrivals.
func (s *Service) CountArrivals(_ context.Context, request *pb.CountArrivalsRequest) (*pb.CountArrivalsResponse, error) {
	return s.Past.Count(request, s.HistoryFleet()), nil
}
