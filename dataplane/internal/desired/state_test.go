package desired

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

func newState(writeAhead func()) *State {
	return New(Snapshot{}, Options{WriteAhead: func(state.Versions, state.Digests) { writeAhead() }, ReportDue: func() {}})
}

func TestABarrierWaitsForARepair(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newState(func() {})
		q := s.AddQueue(state.IPv4)
		q.MarkDrifted()
		passed := make(chan error, 1)
		go func() { passed <- s.AwaitApplied(t.Context()) }()
		if synctest.Wait(); len(passed) > 0 {
			t.Fatal("it passed while the rules were known to be gone")
		}
		q.Done(q.Take(nil).Generation, nil, time.Now())
		if err := <-passed; err != nil {
			t.Error(err)
		}
	})
}

func TestARevisionIsAppliedOnlyOnceEveryFamilyHasIt(t *testing.T) {
	s := newState(func() {})
	queues := []*Queue{s.AddQueue(state.IPv4), s.AddQueue(state.IPv6)}
	if err := s.Accept(s.View().Begin(), 7, state.Versions{}); err != nil {
		t.Fatal(err)
	}
	for i, want := range []uint64{0, 7} {
		queues[i].Done(queues[i].Take(nil).Generation, nil, time.Now())
		if got := s.Status().AppliedRevision; got != want {
			t.Errorf("with %d families done, revision %d is applied, want %d", i+1, got, want)
		}
	}
	if s.OpenStream(); s.Status().AppliedRevision != 0 {
		t.Error("a new stream is told of the last one's revision")
	}
}

func TestWhileTheMarkerIsWrittenStatusIsAnsweredAndNothingIsTaken(t *testing.T) {
	var s *State
	var q *Queue
	taken := make(chan Batch, 1)
	s = newState(func() {
		go func() { taken <- q.Take(nil) }()
		if got := s.Status().ReceivedRevision; got != 7 {
			t.Errorf("the status has revision %d", got)
		}
		select {
		case <-taken:
			t.Fatal("the update was taken before its marker was written")
		case <-time.After(50 * time.Millisecond):
		}
	})
	q = s.AddQueue(state.IPv4)
	err := s.Accept(s.View().Begin(), 7, state.Versions{})
	if batch := <-taken; err != nil || batch.Generation.revision != 7 {
		t.Errorf("took revision %d, %v", batch.Generation.revision, err)
	}
}
