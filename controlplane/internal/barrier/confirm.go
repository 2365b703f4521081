package barrier

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// newStreamsPeriod is how often Confirm looks for agents that have arrived since.
	newStreamsPeriod = 100 * time.Millisecond
	// A barrier is sent again after a wait that grows, so that one can outlast slow writes.
	minBarrierTimeout = 5 * time.Second
	maxBarrierTimeout = 2 * time.Minute
	// maxNamesPerMessage keeps a ConfirmResponse small.
	maxNamesPerMessage = 2000
)

// Confirm runs this replica's part of a barrier, and sends its progress until ctx ends.
func (s *Service) Confirm(ctx context.Context, request *pb.ConfirmRequest, send func(*pb.ConfirmResponse) error) error {
	var askers sync.WaitGroup
	defer askers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	response := &pb.ConfirmResponse{Absent: s.Fleet.Absent(), Connected: slices.Collect(maps.Keys(s.Fleet.Live()))}
	if err := send(response); err != nil {
		return err
	}
	if err := s.Source.WaitObserved(ctx, readFromProto(request)); err != nil {
		return status.FromContextError(err).Err()
	}
	for s.Held(state.Name(request.GetService())) != nil {
		if !pause.For(ctx, newStreamsPeriod) {
			return status.FromContextError(ctx.Err()).Err()
		}
	}

	outcomes, asked := make(chan *pb.Straggler, maxNamesPerMessage), map[fleet.Stream]bool{}
	ticker := time.NewTicker(newStreamsPeriod)
	defer ticker.Stop()
	for response, scan := (&pb.ConfirmResponse{CaughtUp: true}), true; ; {
		if scan {
			for node, stream := range s.Fleet.Live() {
				if !asked[stream] {
					asked[stream] = true
					askers.Go(func() { passBarrier(ctx, node, stream, request.GetService(), outcomes) })
				}
			}
		}
		if proto.Size(response) > 0 {
			if err := send(response); err != nil {
				return err
			}
		}
		response, scan = &pb.ConfirmResponse{}, false
		select {
		case first := <-outcomes:
			waiting := []*pb.Straggler{first}
			for range len(outcomes) { // the channel has no other reader
				waiting = append(waiting, <-outcomes)
			}
			for _, outcome := range waiting {
				if outcome.GetReason() == "" {
					response.Confirmed = append(response.Confirmed, outcome.GetNode())
				} else {
					response.Refused = append(response.Refused, outcome)
				}
			}
		case <-ticker.C:
			scan = true
		case <-ctx.Done():
			return nil
		}
	}
}

// passBarrier asks an agent until it confirms or leaves. An outcome with no reason is a confirmation.
func passBarrier(ctx context.Context, node string, stream fleet.Stream, service string, outcomes chan<- *pb.Straggler) {
	for timeout := minBarrierTimeout; ctx.Err() == nil; timeout = min(2*timeout, maxBarrierTimeout) {
		attempt, cancel := context.WithTimeout(ctx, timeout)
		answer, err := stream.Ask(attempt, &pb.Question{Service: service})
		cancel()
		if status.Code(err) == codes.DeadlineExceeded {
			continue
		} else if err != nil {
			return
		}
		select {
		case outcomes <- &pb.Straggler{Node: node, Reason: state.ReportText(answer.GetIsolated())}:
		case <-ctx.Done():
		}
		if answer.GetIsolated() == "" {
			return
		}
		pause.For(ctx, time.Second)
	}
}

func readFromProto(request *pb.ConfirmRequest) store.ConsistentRead {
	read := store.ConsistentRead{
		Service: state.Name(request.GetService()), ServiceVersion: request.GetServiceVersion(),
		SliceVersions: map[state.Name]uint64{}, ReadAt: state.VersionsFromProto(request.GetReadAt()),
	}
	for name, version := range request.GetSliceVersions() {
		read.SliceVersions[state.Name(name)] = version
	}
	return read
}

func readToProto(read store.ConsistentRead) *pb.ConfirmRequest {
	request := &pb.ConfirmRequest{
		Service: string(read.Service), ServiceVersion: read.ServiceVersion,
		SliceVersions: map[string]uint64{}, ReadAt: read.ReadAt.Proto(),
	}
	for name, version := range read.SliceVersions {
		request.SliceVersions[string(name)] = version
	}
	return request
}
