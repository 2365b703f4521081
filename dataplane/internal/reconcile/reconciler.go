// Package reconcile keeps one IP family's rules in step with the desired state.
// It reaches the kernel only through a backend.Backend and the interfaces below,
// and knows nothing of modes, the stream or kube-proxy's rules.
//
// One goroutine runs the loop, which is always in one of five phases. It begins
// waiting, and leaves an earlier run's rules alone until it has a view that is no
// older than they are. It then resyncs: it reads the kernel back, and writes what
// differs. A successful sync always leaves it inSync. From there, staging a
// change makes it dirty. A failed write, or drift that an audit finds, makes it
// repairing, and a flush makes it resyncing again. Each of those three phases does
// the work of the one before it and more, so when two apply the later one wins.
//
// A sync takes a batch from the queue, stages it, and writes it (write.go).
// Services that the kernel refuses are left out of the write (isolate.go). The loop
// holds the back end's lock except while it waits. Audits (audit.go) and questions
// (request.go) run on other goroutines, and take that lock for moments at a time.
package reconcile

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// tick is how often the loop checks for a flush, and for work that waits on time.
	tick = 500 * time.Millisecond
	// A failed write is retried after a pause that grows from minRetry to maxRetry.
	minRetry = 50 * time.Millisecond
	maxRetry = 900 * time.Millisecond
)

// phase says what the next sync must do. The package comment has the transitions.
type phase uint8

const (
	waiting   phase = iota // nothing may be written yet
	inSync                 // the kernel holds what is staged
	dirty                  // write what is staged
	repairing              // write, and then check every flow, since rules may have been missing
	resyncing              // read the kernel back, and then repair
)

// NodeSource describes the node, given the Node's and the cluster's records.
type NodeSource interface {
	Describe(state.Family, state.Stack) (backend.Node, error)
}

// FatalError is an error of a NodeSource that no retry can cure. It ends Run.
type FatalError struct{ Err error }

func (e FatalError) Error() string { return e.Err.Error() }

// Flows deletes stale conntrack entries. No method waits for that.
type Flows interface {
	// Inherit is told of each Service of an earlier run.
	Inherit(*state.Service)
	// Expect is told of changes before they are written, and Changed afterwards.
	Expect([]backend.Change)
	Changed(backend.Node, []backend.Change)
	// SuspectAll is called after a time in which rules may have been missing.
	SuspectAll()
}

// HealthPorts serves health-check node ports.
type HealthPorts interface {
	// Update is told of the Services that have changed. A nil one is gone.
	Update(backend.Node, map[state.Name]*state.Service)
}

// Traits are the ways in which the loop differs between modes.
type Traits struct {
	// StandbyErr is the error by which Commit declines to write while kube-proxy
	// runs. It is nil if the two can run side by side.
	StandbyErr error
	// SplitsDurations adds separate metrics for full and partial syncs.
	SplitsDurations bool
	// CostlyWrites says that each write costs the whole table, so writes are paced.
	CostlyWrites bool
}

type Options struct {
	Family           state.Family
	Backend          backend.Backend
	Traits           Traits
	NodeSource       NodeSource
	Flows            Flows
	HealthPorts      HealthPorts
	KubeProxyRunning func() bool

	// SyncPeriod is the least time between audits, and MinSyncPeriod a pause after each sync.
	SyncPeriod, MinSyncPeriod time.Duration
	// RepairDrift turns audits on.
	RepairDrift bool
	// IgnoreExternalIPs keeps Services' external IPs from the back end and from Flows.
	IgnoreExternalIPs bool
	// DrainPort is that of the drain hook, or 0.
	DrainPort uint16

	Log     *zap.Logger
	Metrics prometheus.Registerer
}

// Reconciler is the loop of one family.
type Reconciler struct {
	Options
	desired    *desired.State
	queue      *desired.Queue
	metrics    metrics
	firstWrite chan struct{}
	// inspecting lets one question at a time read the kernel.
	inspecting backend.Lock

	// lock guards the back end, and the rest.
	lock      backend.Lock
	resolver  *state.Resolver
	pacer     pacer
	phase     phase
	lastErr   error // of the last sync
	lastWrite time.Time
	nextAudit time.Time
	audit     *runningAudit
	node      nodeInfo
	staged    map[state.Name]*state.Service // what the back end has been told
	// replaced has the last written form of each Service that has been staged since.
	replaced map[state.Name]*state.Service
	triggers []time.Time // of the events behind those changes
	isolated map[state.Name]*isolation
}

// New adds a queue to the desired state, which must not be in use yet.
func New(desiredState *desired.State, options Options) *Reconciler {
	r := &Reconciler{
		Options: options, desired: desiredState, queue: desiredState.AddQueue(options.Family),
		metrics: newMetrics(options.Metrics, options.Traits), firstWrite: make(chan struct{}),
		lock: backend.NewLock(), inspecting: backend.NewLock(), resolver: state.NewResolver(options.Family),
		staged: map[state.Name]*state.Service{}, isolated: map[state.Name]*isolation{},
	}
	_ = r.lock.Acquire(context.Background()) // for Run, which first lets go after a sync
	for service := range r.services(desiredState.View()) {
		r.Flows.Inherit(service)
	}
	return r
}

// Run syncs until ctx ends. It fails only with a FatalError.
func (r *Reconciler) Run(ctx context.Context) error {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	defer func() {
		if r.audit != nil {
			<-r.audit.done
		}
	}()
	ctx, stopAudit := context.WithCancel(ctx)
	defer stopAudit()
	r.awaitView(ctx, ticker.C)
	r.escalate(resyncing)
	for retry := minRetry; ctx.Err() == nil; {
		began := time.Now()
		err := r.sync(ctx)
		if fatal, ok := errors.AsType[FatalError](err); ok {
			return fatal
		} else if err != nil {
			r.pause(ctx, retry)
			retry = min(2*retry, maxRetry)
			continue
		}
		retry = minRetry
		gap := r.MinSyncPeriod
		if r.Traits.CostlyWrites {
			gap = max(gap, r.pacer.charge(began, time.Now()))
		}
		r.pause(ctx, gap)
		r.awaitWork(ctx, ticker.C)
	}
	return nil
}

// FirstWrite is closed once this run's rules are in the kernel.
func (r *Reconciler) FirstWrite() <-chan struct{} { return r.firstWrite }

// escalate moves to a phase, unless the current one already includes its work.
func (r *Reconciler) escalate(to phase) { r.phase = max(r.phase, to) }

// sync takes what has changed, writes it, and records the outcome.
func (r *Reconciler) sync(ctx context.Context) error {
	began := time.Now()
	batch := r.queue.Take(r.dueForRetry())
	full, err := r.stage(batch)
	if err == nil && r.phase != inSync {
		full = full || r.phase == resyncing
		err = r.write(ctx)
		r.metrics.observeSync(time.Since(began), full)
	}
	if err != nil {
		if ctx.Err() == nil {
			r.fail(ctx, err)
		}
		return err
	}
	if r.phase == inSync {
		began = time.Time{} // nothing was written
	} else if changed := r.announce(); changed > 0 {
		r.Log.Debug("Synced", zap.Int("services", changed), zap.Duration("took", time.Since(began)))
	}
	if r.lastErr != nil {
		r.Log.Info("Kernel writes work again")
	}
	r.phase, r.lastErr = inSync, nil
	r.metrics.lastSync.SetToCurrentTime()
	r.queue.Done(batch.Generation, r.releaseIsolated(), began)
	return nil
}

func (r *Reconciler) fail(ctx context.Context, err error) {
	r.metrics.failures.Inc()
	standingBy := errors.Is(err, r.Traits.StandbyErr)
	if standingBy {
		// kube-proxy forwards what we may not write, but the ports can still be ours.
		r.updateHealthPorts()
	}
	// The cause may be a flush that no tick has seen, which the back end repairs on the next attempt.
	if r.phase < repairing && r.flushed(ctx) {
		r.metrics.flushRepairs.Inc()
	}
	r.escalate(repairing)
	switch {
	case r.lastErr != nil && r.lastErr.Error() == err.Error():
	case standingBy:
		r.Log.Info("Writing nothing to IPVS until kube-proxy has stopped")
	default:
		r.Log.Error("Cannot write to the kernel; trying again", zap.Error(err))
	}
	r.lastErr = err
	r.queue.Fail(err, standingBy)
}

// unlocked lets others use the back end while wait runs.
func (r *Reconciler) unlocked(wait func()) {
	r.lock.Release()
	wait()
	_ = r.lock.Acquire(context.Background()) // others hold it only for moments
}

func (r *Reconciler) pause(ctx context.Context, gap time.Duration) {
	if gap > 0 {
		r.unlocked(func() { pause.For(ctx, gap) })
	}
}

// awaitWork returns when there is a reason to sync.
func (r *Reconciler) awaitWork(ctx context.Context, ticks <-chan time.Time) {
	for r.phase == inSync {
		var ticked, audited bool
		auditDone := r.auditDone()
		r.unlocked(func() {
			select {
			case <-r.queue.Ready():
			case <-ctx.Done():
			case <-ticks:
				ticked = true
			case <-auditDone:
				audited = true
			}
		})
		if audited {
			r.finishAudit(ctx)
			continue
		}
		if ticked && r.RepairDrift {
			r.checkKernel(ctx)
		}
		// Back ends have work that waits on time, such as deleting endpoints that have drained.
		if ticked && time.Since(r.lastWrite) >= r.SyncPeriod {
			r.escalate(dirty)
		}
		if !ticked || len(r.dueForRetry()) > 0 {
			return
		}
	}
}
