// Package drain finds out when no live node would pick an IP for a new connection.
// It changes no view.
//
// The replica that is asked polls every replica, itself included, about all the IPs that
// are being waited for at once. Each says which of them its view still picks, and which
// revision all its agents have in their kernels. An IP is gone when, on every replica,
// that revision is no older than the first at which the IP was seen to be absent.
//
// Agents report their revisions anyway, but under churn only every few seconds. So while
// an IP is waited for, a replica also sends its agents barriers, each of which serves all.
package drain

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// roundsPerBarrier bounds the cost of barriers to a share of what updates cost.
	roundsPerBarrier = 4
	maxNamedServices = 20
	maxNamedNodes    = 1000
)

// Options are the parts that a Service reads.
type Options struct {
	// WithView calls f with the view as it was last published, and that revision.
	WithView func(f func(v *view.View, revision uint64))
	Fleet    *fleet.Fleet
	Peers    *fleet.Peers
	// Round returns the time in which, under churn, each agent gets one update.
	Round func() time.Duration
	Spawn fleet.Spawn
}

// Service is safe for concurrent use.
type Service struct {
	Options

	mu          sync.Mutex
	lastBarrier time.Time
	waiters     map[*waiter]struct{}
	pollers     map[string]*poller // by the replica's address
}

func New(options Options) *Service {
	return &Service{Options: options, waiters: map[*waiter]struct{}{}, pollers: map[string]*poller{}}
}

// Check is this replica's part of every drain.
func (s *Service) Check(request *pb.CheckGoneRequest) *pb.CheckGoneResponse {
	progress := s.Fleet.Progress()
	response := &pb.CheckGoneResponse{
		Instance: s.Peers.Instance, LiveNodes: uint32(progress.Live), WantedNodes: uint32(progress.Wanted),
		BesideKubeProxy: progress.BesideKubeProxy, Idle: len(progress.Nodes) == 0,
	}
	s.WithView(func(v *view.View, revision uint64) {
		response.Revision = revision
		for _, encoded := range request.GetAddresses() {
			addr, _ := netip.AddrFromSlice(encoded) // no slice has an invalid one
			listedBy, pickedBy := v.ServicesOf(addr)
			// A node that cannot program a Service keeps its old rules.
			pickedBy = append(pickedBy, slices.DeleteFunc(listedBy, func(name state.Name) bool { return !progress.Isolated[name] || slices.Contains(pickedBy, name) })...)
			if len(pickedBy) > 0 {
				picked := &pb.PickedAddress{Address: encoded}
				for _, name := range pickedBy[:min(len(pickedBy), maxNamedServices)] {
					picked.Services = append(picked.Services, string(name))
				}
				response.Picked = append(response.Picked, picked)
			}
		}
	})
	response.ConfirmedRevision = response.GetRevision()
	anyGone := len(response.GetPicked()) < len(request.GetAddresses())
	barrierDue := anyGone && s.takeBarrier()
	for _, node := range progress.Nodes {
		response.ConfirmedRevision = min(response.GetConfirmedRevision(), node.Through)
		if node.Through < request.GetNameNodesBefore() && len(response.GetLateNodes()) < maxNamedNodes {
			response.LateNodes = append(response.LateNodes, node.Name)
		}
		if node.Stream != nil && node.Through < response.GetRevision() && (barrierDue || (anyGone && node.New)) {
			node.Stream.Prompt()
		}
	}
	return response
}

// takeBarrier reports whether it is time for the next one.
func (s *Service) takeBarrier() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	due := time.Since(s.lastBarrier) >= roundsPerBarrier*s.Round()
	if due {
		s.lastBarrier = time.Now()
	}
	return due
}
