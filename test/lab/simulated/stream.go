package simulated

import (
	"context"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/trust"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Reports are paced as a real agent's are, so that they cost a replica the same.
const (
	reportPeriod    = time.Second
	reportBurst     = 3
	reportHeartbeat = 10 * time.Second
)

// stream is one connection of an agent.
type stream struct {
	*Agent
	address string
	grpc    pb.Feed_WatchClient
	replies chan *pb.WatchRequest
	reports *rate.Limiter

	next  Update        // under way
	draft *state.Update // nil between updates, and unless the agent verifies
}

// watch runs one stream to its end, and reports whether the agent was served.
func (a *Agent) watch(ctx context.Context, address string) (served bool) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s := &stream{Agent: a, address: address, replies: make(chan *pb.WatchRequest), reports: rate.NewLimiter(rate.Every(reportPeriod), reportBurst)}
	err := s.receive(ctx)
	a.mu.Lock()
	defer a.mu.Unlock()
	served = a.status.Replica != ""
	a.status.Replica, a.status.Stale, a.status.Err = "", false, err
	return served
}

func (s *stream) receive(ctx context.Context) error {
	options := s.options.DialOptions
	if options == nil {
		options = trust.InsecureDialOptions()
	}
	// The windows are a real agent's. Small buffers let thousands share a process.
	conn, err := grpc.NewClient("passthrough:///"+s.address, append([]grpc.DialOption{
		grpc.WithNoProxy(), grpc.WithDisableRetry(), grpc.WithStaticStreamWindowSize(1 << 20), grpc.WithStaticConnWindowSize(1 << 20),
		grpc.WithReadBufferSize(1 << 10), grpc.WithWriteBufferSize(1 << 10),
	}, options...)...)
	if err != nil {
		return err
	}
	defer conn.Close()
	if s.grpc, err = pb.NewFeedClient(conn).Watch(ctx, grpc.ForceCodecV2(codec{encoding.GetCodecV2(proto.Name), s.options.Verify})); err != nil {
		return err
	}
	go s.send(ctx, s.hello())
	for {
		var received message
		if err := s.grpc.RecvMsg(&received); err != nil {
			return err
		}
		committed, replies, err := s.handle(&received.WatchResponse, received.size, time.Now())
		if err != nil {
			return err
		}
		if committed != nil && s.options.OnUpdate != nil {
			s.options.OnUpdate(*committed)
		}
		for _, drained := range received.GetDrained() {
			s.mu.Lock()
			s.draining = slices.DeleteFunc(s.draining, func(address string) bool { return address == drained.GetAddress() })
			s.mu.Unlock()
			if s.options.OnDrained != nil {
				s.options.OnDrained(drained)
			}
		}
		for _, reply := range replies {
			select {
			case s.replies <- reply:
			case <-ctx.Done():
			}
		}
	}
}

func (s *stream) hello() *pb.Hello {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Revisions mean something only to the replica that sent them.
	s.status.Last.Revision, s.applied.Revision, s.writes = 0, 0, nil
	held := s.status.Last
	s.next = Update{Node: s.options.Node, Digests: held.Digests, Resumed: true}
	return &pb.Hello{
		Node: s.options.Node, Capability: state.Capability, Version: s.options.Version, Mode: s.options.Mode,
		Digests: held.Digests.Proto(), Versions: held.Versions.Proto(), Shadow: s.options.Shadow,
	}
}

func (s *stream) handle(response *pb.WatchResponse, size int, at time.Time) (committed *Update, replies []*pb.WatchRequest, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.status.Bytes += size
	if len(response.GetPatches()) > 0 || response.GetCommit() != nil {
		s.next.Bytes += size
		if err := s.patch(response); err != nil {
			s.status.Mismatches++
			return nil, nil, err
		}
	}
	if commit := response.GetCommit(); commit != nil {
		committed = new(s.commit(commit, at))
	}
	if heartbeat := response.GetHeartbeat(); heartbeat != nil {
		s.status.Stale, s.status.ReportPeriod = heartbeat.GetStale(), heartbeat.GetReportPeriod().AsDuration()
		s.reports.SetLimit(rate.Every(max(s.status.ReportPeriod, reportPeriod)))
		burst := reportBurst
		if s.status.ReportPeriod > reportPeriod {
			burst = 1
		}
		s.reports.SetBurst(burst)
	}
	if layers := response.GetWantBuckets(); len(layers) > 0 {
		replies = append(replies, &pb.WatchRequest{Kind: &pb.WatchRequest_Buckets{Buckets: s.buckets(layers)}})
	}
	if answer := s.answer(response.GetQuestion()); answer != nil {
		replies = append(replies, &pb.WatchRequest{Kind: &pb.WatchRequest_Answer{Answer: answer}})
	}
	return committed, replies, nil
}

func (s *stream) patch(response *pb.WatchResponse) error {
	for _, patch := range response.GetPatches() {
		level, err := state.ParseLevel(patch.GetLayer())
		if err == nil && len(patch.GetDigest()) > 0 {
			s.next.Digests[level], err = state.ParseDigest(patch.GetDigest())
		}
		if err != nil {
			return err
		}
		for _, change := range patch.GetChanges() {
			s.next.Services = append(s.next.Services, state.Name(change.GetService()))
		}
	}
	if !s.options.Verify {
		return nil
	}
	if s.draft == nil {
		s.draft = s.view.Begin()
	}
	for _, patch := range response.GetPatches() {
		if err := s.draft.Add(patch); err != nil {
			return err
		}
	}
	if response.GetCommit() == nil {
		return nil
	}
	defer func() { s.draft = nil }()
	return s.draft.Commit(nil)
}

func (s *stream) commit(commit *pb.Commit, at time.Time) Update {
	update := s.next
	update.At, update.Revision, update.Versions = at, commit.GetRevision(), state.VersionsFromProto(commit.GetVersions())
	s.next = Update{Node: update.Node, Digests: update.Digests}
	if update.Resumed {
		s.status.Replica = s.address
	}
	s.status.Last = update
	if s.waitingSince.IsZero() {
		s.waitingSince = at
	}
	s.sync()
	return update
}

// buckets leaves out what the agent does not keep, and is then sent all of it.
func (s *stream) buckets(layers []pb.Layer) *pb.Buckets {
	buckets := &pb.Buckets{}
	for _, layer := range layers {
		if level, err := state.ParseLevel(layer); err == nil && s.options.Verify {
			buckets.Layers = append(buckets.Layers, &pb.LayerBuckets{Layer: layer, Sums: s.view[level].BucketSums()})
		}
	}
	return buckets
}

// answer returns nil for a barrier that the agent has not reached. It will be asked again.
func (s *stream) answer(question *pb.Question) *pb.Answer {
	if question == nil || s.condition.Silent || (!question.GetReadKernel() && !s.waitingSince.IsZero()) {
		return nil
	}
	answer := &pb.Answer{Id: question.GetId()}
	for _, fault := range s.condition.Faults {
		answer.AnyIsolated = answer.GetAnyIsolated() || fault.GetKind() == pb.ServiceFault_KIND_ISOLATED
		if fault.GetKind() == pb.ServiceFault_KIND_ISOLATED && fault.GetService() == question.GetService() {
			answer.Isolated = fault.GetCause()
		}
	}
	if question.GetReadKernel() {
		answer.Kernel = &pb.KernelReading{Mode: s.options.Mode, Differences: s.condition.Differences}
	}
	return answer
}

// report returns nil if the agent is silent.
func (s *stream) report() *pb.Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.condition
	if c.Silent {
		return nil
	}
	report := &pb.Report{
		ReceivedRevision: s.status.Last.Revision, AppliedRevision: s.applied.Revision, AppliedDigests: s.applied.Digests.Proto(),
		Healthy: !c.Unhealthy, Error: c.Error, Proxy: c.Proxy,
		Faults: slices.Clone(c.Faults[:min(len(c.Faults), state.MaxFaults)]), FaultCount: uint32(len(c.Faults)),
	}
	for _, w := range s.writes {
		report.Writes = append(report.Writes, &pb.Write{Revision: w.revision, AgeMicros: uint64(time.Since(w.at).Microseconds())})
	}
	if s.writes = s.writes[:0]; !s.appliedAt.IsZero() {
		report.LastSyncAge, report.LastSyncDuration = durationpb.New(time.Since(s.appliedAt)), durationpb.New(c.SyncDuration)
	}
	if !s.waitingSince.IsZero() {
		report.UnappliedAge = durationpb.New(time.Since(s.waitingSince))
	}
	return report
}

// send is the stream's only sender. It leaves errors to Recv, which gets the replica's reason.
func (s *stream) send(ctx context.Context, hello *pb.Hello) {
	_ = s.grpc.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Hello{Hello: hello}})
	// One timer for both would be moved earlier, which has Go look through all the thousands of others.
	var paced <-chan time.Time
	quiet := time.NewTimer(reportHeartbeat)
	defer quiet.Stop()
	for due := s.reportDue; ; {
		select {
		case <-due:
			due, paced = nil, time.After(s.reports.Reserve().Delay())
		case <-quiet.C:
			s.sendReport(quiet)
		case <-paced:
			due = s.reportDue
			s.sendReport(quiet)
		case <-s.drainsDue:
			s.mu.Lock()
			draining := &pb.Draining{Addresses: slices.Clone(s.draining)}
			s.mu.Unlock()
			_ = s.grpc.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Draining{Draining: draining}})
		case reply := <-s.replies:
			_ = s.grpc.Send(reply)
		case <-ctx.Done():
			return
		}
	}
}

func (s *stream) sendReport(quiet *time.Timer) {
	// This report covers whatever has been signalled in the meantime.
	select {
	case <-s.reportDue:
	default:
	}
	if report := s.report(); report != nil {
		_ = s.grpc.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Report{Report: report}})
	}
	quiet.Reset(reportHeartbeat)
}
