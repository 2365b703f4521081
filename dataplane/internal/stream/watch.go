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

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// silence is how long a replica may say nothing: three missed heartbeats.
	silence = 15 * time.Second
	// Reports leave at once after a quiet spell, and otherwise once a second,
	// unless the replica asks for fewer.
	reportPeriod    = time.Second
	reportBurst     = 3
	reportHeartbeat = 10 * time.Second
	// How long a question is worked on.
	barrierPatience = 2 * time.Minute
	readPatience    = 15 * time.Second
)

// session is one stream.
type session struct {
	*Client
	address string
	stream  pb.Feed_WatchClient
	end     context.CancelCauseFunc
	answers chan *pb.WatchRequest
	reports *rate.Limiter

	update *state.Update // nil between updates
	served bool
	// stopLooking is set while the replica is stale, and another is being looked for.
	stopLooking context.CancelFunc
}

// watch runs one stream to its end. The replica must first answer within patience.
func (c *Client) watch(ctx context.Context, address string, patience time.Duration) ending {
	ctx, end := context.WithCancelCause(ctx)
	s := &session{
		Client: c, address: address, end: end,
		answers: make(chan *pb.WatchRequest), reports: rate.NewLimiter(rate.Every(reportPeriod), reportBurst),
	}
	err := s.run(ctx, patience)
	c.connected.Store(false)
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

func (s *session) run(ctx context.Context, patience time.Duration) (err error) {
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
	deadline := time.AfterFunc(patience, func() { s.end(errors.New("the replica does not answer")) })
	defer deadline.Stop()
	if s.stream, err = pb.NewFeedClient(conn).Watch(ctx); err != nil {
		return err
	}
	go s.send(ctx, s.agent.Hello())
	for {
		response, err := s.stream.Recv()
		if err != nil {
			return err
		}
		deadline.Reset(silence)
		s.receivedBytes.Add(float64(proto.Size(response)))
		if err := s.handle(ctx, response); err != nil {
			return err
		}
	}
}

func (s *session) handle(ctx context.Context, response *pb.WatchResponse) error {
	if err := s.patch(response); err != nil {
		// The view is untouched, and the next stream finds what differs by digest.
		s.mismatches.Inc()
		s.distrust = !s.served
		return fmt.Errorf("dropping an update: %w", err)
	}
	if replicas := response.GetReplicas(); len(replicas) > 0 {
		s.agent.SetReplicas(replicas)
	}
	if heartbeat := response.GetHeartbeat(); heartbeat != nil {
		s.setStale(ctx, heartbeat.GetStale())
		s.paceReports(heartbeat.GetReportPeriod().AsDuration())
	}
	if s.served && s.stopLooking == nil {
		s.current.Store(new(time.Now()))
	}
	if layers := response.GetWantBuckets(); len(layers) > 0 {
		s.answer(ctx, &pb.WatchRequest{Kind: &pb.WatchRequest_Buckets{Buckets: s.buckets(layers)}})
	}
	if question := response.GetQuestion(); question != nil {
		go s.consider(ctx, question)
	}
	return nil
}

// consider answers a question, unless the replica will have given up by then.
func (s *session) consider(ctx context.Context, question *pb.Question) {
	patience := barrierPatience
	if question.GetReadKernel() {
		patience = readPatience
	}
	answering, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if answer, err := s.agent.Answer(answering, question); err == nil {
		s.answer(ctx, &pb.WatchRequest{Kind: &pb.WatchRequest_Answer{Answer: answer}})
	}
}

// patch adds a message's patches to the update under way, and hands that over at its commit.
func (s *session) patch(response *pb.WatchResponse) error {
	commit := response.GetCommit()
	if s.update == nil && (commit != nil || len(response.GetPatches()) > 0) {
		s.update = s.agent.View().Begin()
	}
	for _, patch := range response.GetPatches() {
		if err := s.update.Add(patch); err != nil {
			return err
		}
	}
	if commit == nil {
		return nil
	}
	if err := s.agent.Accept(s.update, commit); err != nil {
		return err
	}
	if s.update = nil; !s.served {
		s.served, s.distrust = true, false
		s.connected.Store(true)
		s.connections.Inc()
		s.Log.Info("Following a replica", zap.String("replica", s.address), zap.Stringer("digest", s.agent.View().Digests()))
	}
	return nil
}

func (s *session) buckets(layers []pb.Layer) *pb.Buckets {
	answer := &pb.Buckets{}
	for _, layer := range layers {
		if level, err := state.ParseLevel(layer); err == nil && !s.distrust {
			answer.Layers = append(answer.Layers, &pb.LayerBuckets{Layer: layer, Sums: s.agent.View()[level].BucketSums()})
		}
	}
	return answer
}

func (s *session) answer(ctx context.Context, request *pb.WatchRequest) {
	select {
	case s.answers <- request:
	case <-ctx.Done():
	}
}

// send is the stream's only sender. It leaves errors to Recv, which gets the replica's reason.
func (s *session) send(ctx context.Context, hello *pb.Hello) {
	err := s.stream.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Hello{Hello: hello}})
	next := time.NewTimer(0)
	defer next.Stop()
	for due := s.agent.ReportDue(); err == nil; {
		select {
		case <-due:
			next.Reset(s.reports.Reserve().Delay())
			due = nil
		case <-next.C:
			// This report covers whatever has been signalled in the meantime.
			due = s.agent.ReportDue()
			select {
			case <-due:
			default:
			}
			err = s.stream.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Report{Report: s.agent.Report()}})
			next.Reset(reportHeartbeat)
		case request := <-s.answers:
			err = s.stream.Send(request)
		case <-ctx.Done():
			return
		}
	}
}
