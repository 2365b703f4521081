// Package barrier waits until a Service, as it stands now, is in every node's
// kernel. It only asks questions, and changes no view.
//
// The replica that gets the call reads the Service and its slices consistently, and
// sends their resource versions to every replica, itself included. Each one waits
// until it has published that state, deletions included, and then puts a question to
// each of its agents. The question follows the updates on the agent's stream, and the
// agent answers once they are written. The call ends when every node has answered.
//
// It also waits for an IP to be gone from every kernel, with the help of package drain.
package barrier

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/drain"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	defaultWait   = time.Minute
	maxWait       = time.Hour
	maxStragglers = 1000
	// firstReplyTimeout is how long a replica gets to name its agents. It matters
	// only for agents without a Node, which the fleet status may not have yet.
	firstReplyTimeout = time.Second
	// ownAddress stands for this replica among the addresses of the others.
	ownAddress = ""
)

// Service runs barriers.
type Service struct {
	Source store.Source
	Store  *store.Store
	Fleet  *fleet.Fleet
	Peers  *fleet.Peers
	Drains *drain.Service
	// Held returns what keeps a Service from being published as the API has it, or nil.
	Held func(state.Name) *pb.Hold
	// CheckReady fails while the replica has no view to serve.
	CheckReady func() error
}

// Wait runs a barrier on every replica, until every node has passed it.
func (s *Service) Wait(ctx context.Context, request *pb.WaitRequest) (*pb.WaitResponse, error) {
	service, timeout := state.Name(request.GetService()), cmp.Or(request.GetTimeout().AsDuration(), defaultWait)
	namespace, name := service.Split()
	addr, isAddr := objects.ParseAddr(request.GetEndpoint())
	switch {
	case request.GetEndpoint() != "" && (!isAddr || service != ""):
		return nil, status.Errorf(codes.InvalidArgument, "the endpoint is %.200q, and must be an IP that is given in place of a Service", request.GetEndpoint())
	case !isAddr && len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Label(name)) > 0:
		return nil, status.Errorf(codes.InvalidArgument, "%.200q is not the NAMESPACE/NAME of a Service", service)
	case timeout < 0 || timeout > maxWait:
		return nil, status.Errorf(codes.InvalidArgument, "the timeout is %s, and must be at most %s", timeout, maxWait)
	}
	if err := s.CheckReady(); err != nil {
		return nil, err
	}
	waiting, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if isAddr {
		return s.waitGone(waiting, addr, request.GetSkipDown()), nil
	}
	read, err := s.Source.Read(waiting, service)
	if err != nil {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	p := newProgress()
	p.skipDown = request.GetSkipDown()
	fleetStatus := s.Peers.Status()
	for _, node := range fleetStatus.Nodes {
		p.expected[node.GetName()] = ownAddress
	}
	done := s.runBarrier(waiting, p, readToProto(read))

	proxied := read.ServiceVersion != 0
	if read.ReadAt == (state.Versions{}) { // manifests have no versions
		proxied = s.Store.Service(service) != nil
	}
	response := &pb.WaitResponse{
		Done: done, Proxied: proxied, Nodes: uint32(len(p.expected)), Shadows: fleetStatus.Summary.GetShadow(), Down: uint32(p.countSkipped()),
	}
	if !done {
		s.Peers.Refresh(ctx)
		if response.Hold = s.Held(service); response.GetHold() == nil {
			response.Stragglers = p.stragglers(s.Peers.Status().Node)
		}
		limitStragglers(response)
	}
	return response, nil
}

// runBarrier reports whether every node confirmed before ctx ended.
func (s *Service) runBarrier(ctx context.Context, p *progress, request *pb.ConfirmRequest) bool {
	var callers sync.WaitGroup
	defer callers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	updates, called := make(chan update), map[string]bool{}
	ticker := time.NewTicker(firstReplyTimeout)
	defer ticker.Stop()
	fleetStatus := s.Peers.Status()
	p.dropDeparted(s.wantsAgent, fleetStatus)
	p.dropShadows(fleetStatus)
	p.dropDown(fleetStatus)
	for early := true; ; {
		for _, address := range append(s.Peers.Others(), ownAddress) {
			if !called[address] {
				called[address] = true
				callers.Go(func() { s.relayBarrier(ctx, address, request, updates) })
			}
		}
		select {
		case from := <-updates:
			p.add(from)
			// Another replica takes a node for absent if its shadow is on this one.
			if len(from.response.GetAbsent()) > 0 {
				p.dropShadows(fleetStatus)
			}
		case <-ticker.C:
			if p.skipDown {
				s.Peers.Refresh(ctx)
			}
			early, fleetStatus = false, s.Peers.Status()
			p.dropDown(fleetStatus)
			p.dropDeparted(s.wantsAgent, fleetStatus)
			p.dropShadows(fleetStatus)
		case <-ctx.Done():
			return false
		}
		if len(p.confirmed) == len(p.expected) && (!early || len(p.caughtUp) == len(called)) {
			return true
		}
	}
}

func (s *Service) wantsAgent(node string) bool {
	object := s.Store.Node(node)
	return object != nil && object.WantsAgent
}

// relayBarrier keeps a barrier running on one replica until ctx ends.
func (s *Service) relayBarrier(ctx context.Context, address string, request *pb.ConfirmRequest, updates chan<- update) {
	post := func(u update) error {
		select {
		case updates <- u:
		case <-ctx.Done():
		}
		return ctx.Err()
	}
	relay := func(response *pb.ConfirmResponse) error { return post(update{address: address, response: response}) }
	if address == ownAddress {
		_ = s.Confirm(ctx, request, relay)
		return
	}
	for ctx.Err() == nil {
		err := s.Peers.Call(address, func(client pb.PeerClient) error {
			stream, err := client.Confirm(ctx, request)
			for err == nil {
				var response *pb.ConfirmResponse
				if response, err = stream.Recv(); err == nil {
					err = relay(response)
				}
			}
			return err
		})
		// The other end may meet the deadline first, which is no failure of its own.
		if status.Code(err) != codes.DeadlineExceeded {
			_ = post(update{address: address, err: errors.New(status.Convert(err).Message())})
		}
		pause.For(ctx, firstReplyTimeout/4)
	}
}
