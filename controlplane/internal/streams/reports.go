package streams

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/events"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// An agent reports at most about once a second. One answer to each question does not count, however late.
	requestsPerSecond = 50
	requestBurst      = 200
)

// receive takes in what the agent says until the stream ends, and returns why it did.
func (s *session) receive(ctx context.Context) error {
	defer func() { _ = s.drains.Set(nil) }() // an empty list cannot be wrong
	for limiter := rate.NewLimiter(requestsPerSecond, requestBurst); ctx.Err() == nil; {
		request, err := s.stream.Recv()
		if errors.Is(err, io.EOF) {
			return status.Error(codes.Canceled, "the agent closed the stream")
		} else if err != nil {
			return err
		}
		if s.deliver(request.GetAnswer()) {
			continue
		}
		if !limiter.Allow() {
			return s.service.refuse(refusedInvalid, codes.ResourceExhausted, "more than %d messages a second", requestsPerSecond)
		}
		switch kind := request.GetKind().(type) {
		case *pb.WatchRequest_Hello:
			return s.service.refuse(refusedInvalid, codes.InvalidArgument, "a stream has only one hello")
		case *pb.WatchRequest_Buckets:
			select {
			case s.buckets <- kind.Buckets:
			default:
			}
		case *pb.WatchRequest_Draining:
			if err := s.drains.Set(kind.Draining); err != nil {
				return s.service.refuse(refusedInvalid, codes.InvalidArgument, "draining: %v", err)
			}
		case *pb.WatchRequest_Report:
			if err := state.CheckReport(kind.Report); err != nil {
				return s.service.refuse(refusedInvalid, codes.InvalidArgument, "report: %v", err)
			}
			s.recordFaults(s.agent.Report(kind.Report), kind.Report)
			s.history.Report(kind.Report)
		}
	}
	return nil
}

// recordStart writes the Event by which kube-proxy announces itself.
func (s *session) recordStart() {
	if started := s.hello.GetStartedUnixMs(); started != 0 && !s.hello.GetShadow() {
		s.history.Started(s.hello)
		s.service.Events.Record(events.Event{
			About: events.AboutNode(s.hello.GetNode()), Reason: "Starting", Action: "StartKubeProxy",
			Note:     fmt.Sprintf("Switchyard agent %s started in %s mode.", s.hello.GetVersion(), s.hello.GetMode()),
			Occasion: fmt.Sprint(started),
		})
	}
}

// recordFaults writes an Event for each fault that is new. The same fault of a
// Service on many nodes makes one Event, which names the first.
func (s *session) recordFaults(previous, report *pb.Report) {
	node := s.hello.GetNode()
	for _, fault := range report.GetFaults() {
		if slices.ContainsFunc(previous.GetFaults(), func(old *pb.ServiceFault) bool {
			return old.GetService() == fault.GetService() && old.GetKind() == fault.GetKind()
		}) {
			continue
		}
		event, known := serviceFaultEvents[fault.GetKind()]
		if service := s.service.Store.Service(state.Name(fault.GetService())); known && service != nil {
			event.About, event.Note = events.AboutService(service), fmt.Sprintf("On node %s: %s", node, fault.GetCause())
			s.service.Events.Record(event)
		}
	}
	for _, fault := range report.GetListenerFaults() {
		event, known := listenerFaultEvents[fault.GetKind()]
		if known && !slices.ContainsFunc(previous.GetListenerFaults(), func(old *pb.ListenerFault) bool { return old.GetKind() == fault.GetKind() }) {
			event.About, event.Note = events.AboutNode(node), fault.GetCause()
			s.service.Events.Record(event)
		}
	}
}

// Where kube-proxy has an Event for a fault, its reason and action are kept.
var (
	serviceFaultEvents = map[pb.ServiceFault_Kind]events.Event{
		pb.ServiceFault_KIND_ISOLATED:    {Warning: true, Reason: "FailedToProgramService", Action: "Program"},
		pb.ServiceFault_KIND_HEALTH_PORT: {Warning: true, Reason: "FailedToStartServiceHealthcheck", Action: "Listen"},
	}
	listenerFaultEvents = map[pb.ListenerFault_Kind]events.Event{
		pb.ListenerFault_KIND_HEALTH:  {Warning: true, Reason: "FailedToStartProxierHealthcheck", Action: "StartKubeProxy"},
		pb.ListenerFault_KIND_METRICS: {Warning: true, Reason: "FailedToStartMetricServer", Action: "StartKubeProxy"},
		pb.ListenerFault_KIND_DRAIN:   {Warning: true, Reason: "FailedToStartDrainHook", Action: "Listen"},
	}
)
