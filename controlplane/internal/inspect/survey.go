package inspect

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// askedAtOnce bounds the nodes that examine themselves for one call.
const askedAtOnce = 50

// Streams end by age all the time, so a node whose answer is lost is looked up and asked again.
const (
	askAttempts = 3
	askPause    = 2 * time.Second
)

// Check has the nodes named, or all, check their hosts.
func (s *Service) Check(ctx context.Context, request *pb.CheckRequest) (*pb.CheckResponse, error) {
	fleetStatus, nodes, err := s.named(ctx, request.GetNodes())
	if err != nil {
		return nil, err
	}
	if len(nodes) == 0 {
		nodes = fleetStatus.Nodes
	}
	return &pb.CheckResponse{Survey: s.survey(ctx, fleetStatus, nodes, &pb.Question{CheckHost: true})}, nil
}

// Diff has the nodes named, or a sample, compare kube-proxy's rules with their views.
func (s *Service) Diff(ctx context.Context, request *pb.DiffRequest) (*pb.DiffResponse, error) {
	maxLag := cmp.Or(request.GetMaxLag().AsDuration(), survey.DefaultMaxLag)
	if maxLag < 0 || maxLag > survey.LongestMaxLag {
		return nil, status.Errorf(codes.InvalidArgument, "max_lag is %s, and must be above zero and at most %s", maxLag, survey.LongestMaxLag)
	}
	fleetStatus, nodes, err := s.named(ctx, request.GetNodes())
	if err != nil {
		return nil, err
	}
	candidates := nodes
	if len(nodes) == 0 {
		candidates = slices.DeleteFunc(slices.Clone(fleetStatus.Nodes), func(n *pb.NodeStatus) bool {
			return n.GetProxy() == pb.Proxy_PROXY_SWITCHYARD || n.GetProxy() == pb.Proxy_PROXY_DRAINING
		})
		nodes = sample(candidates, cmp.Or(request.GetSample(), survey.DefaultSample))
	}
	result := s.survey(ctx, fleetStatus, nodes, &pb.Question{DiffMaxLag: durationpb.New(maxLag)})
	result.Candidates = uint32(len(candidates))
	return &pb.DiffResponse{Survey: result}, nil
}

// named returns the fleet, and the status of each node that is named.
func (s *Service) named(ctx context.Context, names []string) (_ fleet.Status, nodes []*pb.NodeStatus, _ error) {
	if err := s.Streams.CheckReady(); err != nil {
		return fleet.Status{}, nil, err
	}
	s.Peers.Refresh(ctx)
	fleetStatus := s.Peers.Status()
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		node := fleetStatus.Node(name)
		if node == nil && s.Store.Node(name) == nil {
			return fleetStatus, nil, status.Errorf(codes.NotFound, "there is no node %.300q", name)
		}
		nodes = append(nodes, cmp.Or(node, &pb.NodeStatus{Name: name, State: pb.NodeState_NODE_STATE_NO_AGENT}))
	}
	return fleetStatus, nodes, nil
}

func connected(node *pb.NodeStatus) bool {
	return !slices.Contains([]pb.NodeState{pb.NodeState_NODE_STATE_NO_AGENT, pb.NodeState_NODE_STATE_DISCONNECTED, pb.NodeState_NODE_STATE_STALE}, node.GetState())
}

// sample draws nodes at random, from each zone and mode in turn, because views and rules differ by those.
// Nodes that cannot be asked come last, so they spoil only an answer that claims to cover them.
func sample(candidates []*pb.NodeStatus, size uint32) []*pb.NodeStatus {
	type group struct{ zone, mode string }
	nodes, drawn, turns := slices.Clone(candidates), map[group]int{}, map[*pb.NodeStatus]int{}
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	for _, node := range nodes {
		g := group{node.GetZone(), node.GetMode()}
		turns[node] = drawn[g]
		if connected(node) {
			drawn[g]++
		} else {
			turns[node] = len(nodes)
		}
	}
	slices.SortStableFunc(nodes, func(a, b *pb.NodeStatus) int { return turns[a] - turns[b] })
	return nodes[:min(uint32(len(nodes)), size)]
}

func (s *Service) survey(ctx context.Context, fleetStatus fleet.Status, nodes []*pb.NodeStatus, question *pb.Question) *pb.Survey {
	var (
		mu     sync.Mutex
		tally  survey.Tally
		asking errgroup.Group
	)
	asking.SetLimit(askedAtOnce)
	for _, node := range nodes {
		asking.Go(func() error {
			examination := s.examine(ctx, fleetStatus, node, question)
			mu.Lock()
			defer mu.Unlock()
			tally.AddExamination(node.GetName(), examination)
			return nil
		})
	}
	_ = asking.Wait() // a failure is a finding
	result := tally.Survey()
	result.Nodes, result.Candidates = uint32(len(nodes)), uint32(len(nodes))
	return result
}

func (s *Service) examine(ctx context.Context, fleetStatus fleet.Status, node *pb.NodeStatus, question *pb.Question) *pb.Examination {
	unknown := func(t survey.Text) *pb.Examination { return survey.Examination(survey.Agents.Unknown(t)) }
	if !connected(node) {
		return unknown(survey.Text{
			Cause: "no agent can be asked", Detail: fleet.WhyUnconfirmed(node),
			Advice: "Look at the agent's pod. On a node that has not moved, the chart's agent.shadow=true starts one.",
		})
	}
	timeout, _ := survey.Timeout(question)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	request := &pb.AskRequest{Node: node.GetName(), Question: question}
	response, err := s.askWherever(ctx, fleetStatus, request)
	for attempt := 1; attempt < askAttempts && err != nil && status.Code(err) != codes.Unimplemented && pause.For(ctx, askPause); attempt++ {
		s.Peers.Refresh(ctx)
		response, err = s.askWherever(ctx, s.Peers.Status(), request)
	}
	switch examination := response.GetAnswer().GetExamination(); {
	case status.Code(err) == codes.Unimplemented || (err == nil && examination == nil):
		return unknown(survey.Text{Cause: "the agent or its replica is too old to answer", Advice: "Upgrade Switchyard."})
	case err != nil:
		return unknown(survey.Text{Cause: "the agent has not answered", Detail: status.Convert(err).Message(), Advice: "Try again."})
	default:
		return examination
	}
}

// askWherever asks a node through the replica that has its stream.
func (s *Service) askWherever(ctx context.Context, fleetStatus fleet.Status, request *pb.AskRequest) (response *pb.AskResponse, err error) {
	replica := fleetStatus.Node(request.GetNode()).GetReplica()
	address := fleetStatus.Address(replica)
	if replica == s.Replica || address == "" {
		return s.Ask(ctx, request)
	}
	err = s.Peers.Call(address, func(client pb.PeerClient) (err error) {
		response, err = client.Ask(ctx, request)
		return err
	})
	return response, err
}
