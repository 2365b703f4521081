package streams

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/drain"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/controlplane/internal/history"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/wake"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const heartbeatPeriod = 5 * time.Second

// session is one agent's stream. Only the goroutine in serve sends on it.
type session struct {
	*feed.Cursor
	service *Service
	stream  pb.Feed_WatchServer
	hello   *pb.Hello
	agent   *fleet.Agent
	history *history.Follower
	end     context.CancelCauseFunc

	buckets   chan *pb.Buckets
	questions questions
	prompted  wake.Signal
	drains    *drain.Node
	sentBytes atomic.Uint64

	heartbeat *time.Timer    // fires when a heartbeat is due
	versions  state.Versions // of the last update
	// agentVersions is what the agent has seen. It is zero once this replica has caught up.
	agentVersions state.Versions

	// These are what the agent was last told.
	stale        bool
	reportPeriod time.Duration
	replicas     *replicaList
}

func (s *Service) newSession(stream pb.Feed_WatchServer, hello *pb.Hello, held state.Digests, end context.CancelCauseFunc) *session {
	session := &session{
		Cursor: s.Feed.Open(hello.GetNode()), service: s, stream: stream, hello: hello, end: end,
		buckets: make(chan *pb.Buckets, 1), heartbeat: time.NewTimer(heartbeatPeriod), prompted: wake.New(), drains: s.Drains.ForNode(hello.GetNode()),
		questions:     questions{toSend: make(chan *pb.Question), waiting: map[uint64]chan *pb.Answer{}},
		agentVersions: state.VersionsFromProto(hello.GetVersions()), reportPeriod: minReportPeriod,
	}
	session.agent = s.Fleet.Join(hello, session)
	current, head := s.Feed.Digests(hello.GetNode())
	session.history = s.History.Follow(hello, session.Cursor, head, held == current)
	return session
}

func (s *session) close() {
	s.heartbeat.Stop()
	s.service.Fleet.Leave(s.agent)
	s.history.Leave()
	s.Close()
}

// SentBytes implements fleet.Stream.
func (s *session) SentBytes() uint64 { return s.sentBytes.Load() }

// Dismiss implements fleet.Stream.
func (s *session) Dismiss(why string) { s.end(status.Error(codes.Unavailable, why)) }

// serve sends the agent what it lacks, and then each change as it comes.
func (s *session) serve(ctx context.Context, held state.Digests) error {
	welcome := &pb.WatchResponse{Welcome: &pb.Welcome{Replica: s.service.Replica, Capability: state.Capability}}
	if err := s.send(feed.Encode(welcome)); err != nil {
		return err
	}
	err := s.resume(ctx, &held)
	if err == nil {
		s.recordStart()
	}
	for err == nil {
		if err = s.sendReplicaState(); err != nil {
			break
		}
		select {
		case <-s.Woken():
			<-s.service.rounds.turns
			// A barrier that shares an update's turn also shares its packet.
			select {
			case <-s.prompted:
				err = s.sendBarrier(ctx)
			default:
				err = s.sendChanges(ctx)
			}
		case <-s.prompted:
			<-s.service.rounds.turns
			err = s.sendBarrier(ctx)
		case <-s.drains.Answered:
			err = s.send(feed.Encode(&pb.WatchResponse{Drained: s.drains.Answers()}))
		case <-s.heartbeat.C:
			// This also moves the cursor past revisions that were for other nodes.
			if err = s.sendChanges(ctx); err == nil {
				err = s.sendHeartbeat()
			}
		case question := <-s.questions.toSend:
			err = s.sendQuestion(ctx, question)
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	return err
}

func (s *session) sendChanges(ctx context.Context) error {
	update, ok := s.Next()
	switch {
	case ok && len(update.Messages) == 0:
		return nil
	case ok && !s.replays(update.Versions):
		return s.sendUpdate(update)
	}
	return s.resume(ctx, nil)
}

// replays reports whether an update brings a change from before what the agent
// has seen. A lagging replica can match an agent by chance, when a change has
// been undone since, and must not then take it through that change again.
func (s *session) replays(next state.Versions) bool {
	old := func(before, after, agentVersions uint64) bool { return after != before && after < agentVersions }
	return old(s.versions.Services, next.Services, s.agentVersions.Services) ||
		old(s.versions.Slices, next.Slices, s.agentVersions.Slices) || old(s.versions.Nodes, next.Nodes, s.agentVersions.Nodes)
}

// sendReplicaState tells the agent what has changed about the replicas themselves.
func (s *session) sendReplicaState() error {
	if replicas := s.service.replicas.Load(); replicas != s.replicas {
		s.replicas = replicas
		if err := s.send(replicas.message); err != nil {
			return err
		}
	}
	// A few agents more or less are not worth a message to all the others.
	if s.service.Stale() != s.stale || (reportPeriod(s.service.Fleet.Streams())-s.reportPeriod).Abs() > minReportPeriod/4 {
		return s.sendHeartbeat()
	}
	return nil
}

func (s *session) sendHeartbeat() error {
	s.stale, s.reportPeriod = s.service.Stale(), reportPeriod(s.service.Fleet.Streams())
	return s.send(feed.Encode(&pb.WatchResponse{Heartbeat: &pb.Heartbeat{Stale: s.stale, ReportPeriod: durationpb.New(spread(s.reportPeriod))}}))
}

func (s *session) sendUpdate(update feed.Update) error {
	s.versions = update.Versions
	for _, message := range update.Messages {
		if err := s.send(message); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) send(message feed.Message) error {
	size := message.Len()
	s.sentBytes.Add(uint64(size))
	s.service.metrics.sentBytes.Add(float64(size))
	s.service.metrics.sentMessages.Inc()
	s.heartbeat.Reset(heartbeatPeriod)
	return s.stream.SendMsg(message)
}
