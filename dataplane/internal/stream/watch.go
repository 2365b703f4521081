package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// silenceTimeout is how long a replica may say nothing: three missed heartbeats.
	silenceTimeout = 15 * time.Second
	// Reports leave at once after a quiet spell, and otherwise once a second,
	// unless the replica asks for fewer.
	reportPeriod    = time.Second
	reportBurst     = 3
	reportHeartbeat = 10 * time.Second
	// These limit the time spent on one question.
	barrierTimeout = 2 * time.Minute
	readTimeout    = 15 * time.Second
)

// session is one stream.
type session struct {
	*Client
	address string
	stream  pb.Feed_WatchClient
	end     context.CancelCauseFunc
	outbox  chan *pb.WatchRequest
	reports *rate.Limiter

	update *state.Update // nil between updates
	served bool
	// capability is the replica's.
	capability uint32
	// askingDrains says that the replica is being told of the pods that wait.
	askingDrains bool
	// stopSearch is set while the replica is stale, and another is being looked for.
	stopSearch context.CancelFunc
}

// watch runs one stream to its end. The replica must first answer within the timeout.
func (c *Client) watch(ctx context.Context, address string, timeout time.Duration) ending {
	ctx, end := context.WithCancelCause(ctx)
	s := &session{
		Client: c, address: address, end: end,
		outbox: make(chan *pb.WatchRequest), reports: rate.NewLimiter(rate.Every(reportPeriod), reportBurst),
	}
	err := s.run(ctx, timeout)
	c.connected.Store(false)
	if c.Drains != nil {
		c.Drains.SetAnswerable(false)
	}
	return ending{address, s.served, err}
}

// paceReports allows no burst once a replica asks for fewer: all its agents would burst together.
func (s *session) paceReports(asked time.Duration) {
	burst := reportBurst
	if asked > reportPeriod {
		burst = 1
	}
	s.reports.SetBurst(burst)
	s.reports.SetLimit(rate.Every(min(max(asked, reportPeriod), reportHeartbeat)))
}

func (s *session) run(ctx context.Context, timeout time.Duration) (err error) {
	defer func() {
		// gRPC reports any cancellation alike, so the cause is the better error.
		err = cmp.Or(context.Cause(ctx), err)
		s.end(err)
	}()
	conn, err := s.dial(ctx, s.address)
	if err != nil {
		return err
	}
	defer conn.Close()
	deadline := time.AfterFunc(timeout, func() { s.end(errors.New("the replica does not answer")) })
	defer deadline.Stop()
	if s.stream, err = pb.NewFeedClient(conn).Watch(ctx); err != nil {
		return err
	}
	hello := s.desired.OpenStream()
	hello.Node, hello.Mode, hello.Capability, hello.Version = s.Node, s.Mode, state.Capability, program.Version()
	hello.Shadow = s.Shadow
	s.background.Go(func() { s.send(ctx, hello) })
	for {
		response, err := s.stream.Recv()
		if err != nil {
			return err
		}
		deadline.Reset(silenceTimeout)
		s.receivedBytes.Add(float64(proto.Size(response)))
		if err := s.handle(ctx, response); err != nil {
			return err
		}
	}
}

func (s *session) handle(ctx context.Context, response *pb.WatchResponse) error {
	if err := s.patch(response); errors.Is(err, state.ErrOtherCluster) {
		return err
	} else if err != nil {
		// The view is untouched, and the next stream finds what differs by digest.
		s.mismatches.Inc()
		// If this update was itself made from our bucket sums, they are not to be trusted.
		s.wantSnapshot = !s.served
		return fmt.Errorf("dropping an update: %w", err)
	}
	if replicas := response.GetReplicas(); len(replicas) > 0 {
		s.desired.SetReplicas(replicas)
	}
	if heartbeat := response.GetHeartbeat(); heartbeat != nil {
		s.setStale(ctx, heartbeat.GetStale())
		s.paceReports(heartbeat.GetReportPeriod().AsDuration())
	}
	if s.served && s.stopSearch == nil {
		s.current.Store(new(time.Now()))
	}
	if s.Drains != nil {
		s.handleDrains(ctx, response)
	}
	if layers := response.GetWantBuckets(); len(layers) > 0 {
		s.enqueue(ctx, &pb.WatchRequest{Kind: &pb.WatchRequest_Buckets{Buckets: s.buckets(layers)}})
	}
	if question := response.GetQuestion(); question != nil {
		s.background.Go(func() { s.answer(ctx, question) })
	}
	return nil
}

// answer replies to a question, unless the replica will have given up by then.
func (s *session) answer(ctx context.Context, question *pb.Question) {
	timeout, examines := survey.Timeout(question)
	if question.GetReadKernel() {
		timeout = readTimeout
	} else if !examines {
		timeout = barrierTimeout
	}
	answering, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if answer, err := s.reporter.Answer(answering, question); err == nil {
		s.enqueue(ctx, &pb.WatchRequest{Kind: &pb.WatchRequest_Answer{Answer: answer}})
	}
}

// patch adds a message's patches to the update under way, and hands that to the desired state at its commit.
func (s *session) patch(response *pb.WatchResponse) error {
	commit := response.GetCommit()
	if s.update == nil && (commit != nil || len(response.GetPatches()) > 0) {
		s.update = s.desired.View().Begin()
	}
	for _, patch := range response.GetPatches() {
		if err := s.update.Add(patch); err != nil {
			return err
		}
	}
	if commit == nil {
		return nil
	}
	if err := s.desired.Accept(s.update, commit.GetRevision(), state.VersionsFromProto(commit.GetVersions())); err != nil {
		return err
	}
	s.update = nil
	if !s.served {
		s.served, s.wantSnapshot = true, false
		s.connected.Store(true)
		s.otherCluster.Store(false)
		s.connections.Inc()
		s.Log.Info("Following a replica", zap.String("replica", s.address), zap.Stringer("digest", s.desired.View().Digests()))
	}
	return nil
}

func (s *session) buckets(layers []pb.Layer) *pb.Buckets {
	answer := &pb.Buckets{}
	for _, layer := range layers {
		if level, err := state.ParseLevel(layer); err == nil && !s.wantSnapshot {
			answer.Layers = append(answer.Layers, &pb.LayerBuckets{Layer: layer, Sums: s.desired.View()[level].BucketSums()})
		}
	}
	return answer
}

func (s *session) enqueue(ctx context.Context, request *pb.WatchRequest) {
	select {
	case s.outbox <- request:
	case <-ctx.Done():
	}
}

// send is the stream's only sender. It leaves errors to Recv, which gets the replica's reason.
func (s *session) send(ctx context.Context, hello *pb.Hello) {
	err := s.stream.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Hello{Hello: hello}})
	next := time.NewTimer(0)
	defer next.Stop()
	for due := s.ReportDue; err == nil; {
		select {
		case <-due:
			next.Reset(s.reports.Reserve().Delay())
			due = nil
		case <-next.C:
			// This report covers whatever has been signalled in the meantime.
			due = s.ReportDue
			select {
			case <-due:
			default:
			}
			err = s.stream.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Report{Report: s.reporter.Report()}})
			next.Reset(reportHeartbeat)
		case request := <-s.outbox:
			err = s.stream.Send(request)
		case <-ctx.Done():
			return
		}
	}
}
