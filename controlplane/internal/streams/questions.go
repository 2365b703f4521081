package streams

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/feed"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// questions are those put to one agent that it has yet to answer.
type questions struct {
	toSend chan *pb.Question
	// owed counts the answers that are due, also to questions that nobody waits for any more.
	owed atomic.Int64

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan *pb.Answer
	barrier barrier
}

// barrier is the last question that Prompt has caused. Its ID is 0 once it has been answered.
type barrier struct {
	id, revision uint64
	sent         time.Time
}

// promptAgain is when an agent that has not answered a barrier gets another.
const promptAgain = 5 * time.Second

var errStreamEnded = status.Error(codes.Unavailable, "the agent's stream has ended")

// Ask implements fleet.Stream. It sets the question's ID.
func (s *session) Ask(ctx context.Context, question *pb.Question) (*pb.Answer, error) {
	q, answered := &s.questions, make(chan *pb.Answer, 1)
	q.mu.Lock()
	q.lastID++
	question.Id, q.waiting[q.lastID] = q.lastID, answered
	q.mu.Unlock()
	defer q.take(question.GetId())

	for toSend := q.toSend; ; toSend = nil {
		select {
		case toSend <- question:
		case answer := <-answered:
			return answer, nil
		case <-s.stream.Context().Done():
			return nil, errStreamEnded
		case <-ctx.Done():
			return nil, status.FromContextError(ctx.Err()).Err()
		}
	}
}

// take returns where the answer to a question goes, or nil if nobody waits for it.
func (q *questions) take(id uint64) chan<- *pb.Answer {
	q.mu.Lock()
	defer q.mu.Unlock()
	answered := q.waiting[id]
	delete(q.waiting, id)
	return answered
}

// deliver passes an answer on, and reports whether one was due. It has only one caller at a time.
func (s *session) deliver(answer *pb.Answer) (due bool) {
	q := &s.questions
	if answer == nil || q.owed.Load() == 0 {
		return false
	}
	q.owed.Add(-1)
	if answered := q.take(answer.GetId()); answered != nil {
		answered <- answer
	}
	q.mu.Lock()
	passed := q.barrier
	if passed.id == answer.GetId() {
		q.barrier = barrier{}
	}
	q.mu.Unlock()
	// Only a report says which Services are isolated, and an older agent's answer does not say that any is.
	if passed.id == answer.GetId() && !answer.GetAnyIsolated() && s.hello.GetCapability() >= state.DrainCapability {
		s.agent.Confirm(passed.revision)
	}
	return true
}

// Prompt implements fleet.Stream.
func (s *session) Prompt() {
	q := &s.questions
	q.mu.Lock()
	defer q.mu.Unlock()
	if time.Since(q.barrier.sent) > promptAgain {
		s.prompted.Raise()
	}
}

// sendBarrier sends the changes that are due, and a barrier behind them.
func (s *session) sendBarrier(ctx context.Context) error {
	if err := s.sendChanges(ctx); err != nil {
		return err
	}
	q := &s.questions
	q.mu.Lock()
	q.lastID++
	question := &pb.Question{Id: q.lastID}
	q.barrier = barrier{q.lastID, s.Position(), time.Now()}
	q.mu.Unlock()
	q.owed.Add(1)
	return s.send(feed.Encode(&pb.WatchResponse{Question: question}))
}

// sendQuestion sends a question after every change that has been published.
func (s *session) sendQuestion(ctx context.Context, question *pb.Question) error {
	for head := s.service.Feed.Stats().Revision; s.Position() < head; {
		if err := s.sendChanges(ctx); err != nil {
			return err
		}
	}
	s.questions.owed.Add(1)
	return s.send(feed.Encode(&pb.WatchResponse{Question: question}))
}
