package fleet

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// reportTimeout is how long without a report puts a node in the state STALE.
const reportTimeout = verdict.ReportTimeout

// Stream is what the fleet needs of an agent's connection.
type Stream interface {
	// OldestAfter returns when the first revision was published that concerns the
	// node and is newer than the one given, or false if there is none.
	OldestAfter(revision uint64) (time.Time, bool)
	// Through returns the newest revision that has nothing for the node beyond the one given.
	// For revision 0 it returns the one before the stream's first.
	Through(revision uint64) uint64
	// Prompt has the agent confirm all that has been published, through Agent.Confirm. It does not wait.
	Prompt()
	// SentBytes returns the size of all messages so far.
	SentBytes() uint64
	// Dismiss ends the stream, and tells the agent to go elsewhere. It does not wait.
	Dismiss(why string)
	// Ask puts a question to the agent, after all that has been published so far.
	Ask(ctx context.Context, question *pb.Question) (*pb.Answer, error)
}

// Agent is one stream's agent.
type Agent struct {
	fleet  *Fleet
	hello  *pb.Hello
	joined time.Time

	mu          sync.Mutex
	stream      Stream // nil once it has left
	heard, left time.Time
	report      *pb.Report
	// confirmed is the newest revision that is known to be in its kernel.
	confirmed uint64
	// Once it has left, it has confirmed all that was published before confirmedUntil, which is zero if nothing was.
	confirmedUntil time.Time
}

func (a *Agent) shadow() bool { return a.hello.GetShadow() }

// Report takes in a report, and returns the one it replaces, which may be nil.
func (a *Agent) Report(report *pb.Report) (previous *pb.Report) {
	now := time.Now()
	a.mu.Lock()
	defer a.mu.Unlock()
	previous, a.report, a.heard = a.report, report, now
	if a.stream != nil {
		a.confirmed = max(a.confirmed, report.GetAppliedRevision())
	}
	if applied := previous.GetAppliedRevision(); a.stream != nil && applied > 0 && report.GetAppliedRevision() > applied {
		// The last sync is older than the revision if that needed no write, but an agent of the first release gives nothing better.
		age := report.GetLastSyncAge().AsDuration()
		if writes := report.GetWrites(); len(writes) > 0 {
			age = time.Duration(writes[len(writes)-1].GetAgeMicros()) * time.Microsecond
		}
		// A report may cover many revisions, and only the newest is counted.
		if published, exists := a.stream.OldestAfter(report.GetAppliedRevision() - 1); exists {
			a.fleet.propagation.observe(now, max(now.Sub(published)-age, 0))
		}
	}
	return previous
}

func (a *Agent) describe(status *pb.NodeStatus, now time.Time, replicaStale bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	r := a.report
	status.Mode, status.Version, status.Replica = a.hello.GetMode(), a.hello.GetVersion(), a.fleet.replica
	status.AppliedRevision, status.LastSyncDuration = r.GetAppliedRevision(), r.GetLastSyncDuration()
	status.Error, status.Faults, status.FaultCount = r.GetError(), r.GetFaults(), r.GetFaultCount()
	status.ReportAge, status.Proxy = durationpb.New(now.Sub(a.heard)), r.GetProxy()
	if age := r.GetLastSyncAge(); age != nil {
		status.LastSync = timestamppb.New(a.heard.Add(-age.AsDuration()))
	}
	if until := a.confirmedBefore(now); !until.IsZero() {
		status.ConfirmedAge = durationpb.New(now.Sub(until))
	}
	if a.stream == nil {
		status.State, status.TimedOut = pb.NodeState_NODE_STATE_DISCONNECTED, a.left.Sub(a.heard) > reportTimeout
		return
	}
	status.SentBytes = a.stream.SentBytes()
	if a.shadow() {
		status.State = pb.NodeState_NODE_STATE_SHADOW
		return
	}

	since, behind := a.stream.OldestAfter(r.GetAppliedRevision())
	// The agent may also have a change from an earlier stream, or a repair, still to write.
	if age := r.GetUnappliedAge(); age != nil {
		if own := a.heard.Add(-age.AsDuration()); !behind || own.Before(since) {
			since, behind = own, true
		}
	}
	if behind {
		status.Lag = durationpb.New(now.Sub(since))
	}
	silent := now.Sub(a.heard) > reportTimeout
	status.Healthy = r.GetHealthy() && !silent
	switch {
	case silent || replicaStale:
		status.State = pb.NodeState_NODE_STATE_STALE
	case r.GetError() != "" || slices.ContainsFunc(r.GetFaults(), Isolated):
		status.State = pb.NodeState_NODE_STATE_FAILING
	case behind:
		status.State = pb.NodeState_NODE_STATE_BEHIND
	default:
		status.State = pb.NodeState_NODE_STATE_IN_SYNC
	}
}

// confirmedBefore returns the time before which it has confirmed all that was published, or zero. It needs the lock.
func (a *Agent) confirmedBefore(now time.Time) time.Time {
	if a.stream == nil || a.confirmed == 0 {
		return a.confirmedUntil
	}
	published, lacking := a.stream.OldestAfter(a.confirmed)
	if !lacking {
		return now
	}
	// The feed forgets old revisions, and an agent that cannot write does not.
	if age := a.report.GetUnappliedAge(); age != nil && a.heard.Add(-age.AsDuration()).Before(published) {
		return a.heard.Add(-age.AsDuration())
	}
	return published
}

// Isolated reports whether a fault keeps a Service's change out of the kernel.
func Isolated(fault *pb.ServiceFault) bool { return fault.GetKind() == pb.ServiceFault_KIND_ISOLATED }
