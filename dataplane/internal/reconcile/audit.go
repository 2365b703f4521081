package reconcile

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

const (
	// The time between audits is auditSpacing times what the last one took, but at most maxAuditPeriod.
	auditSpacing   = 100
	maxAuditPeriod = 5 * time.Minute
)

// runningAudit is an audit on a goroutine of its own.
type runningAudit struct {
	began time.Time
	stop  context.CancelFunc
	done  chan struct{}
	err   error // set before done is closed
}

// auditDone returns nil, which is never ready, if no audit is running.
func (r *Reconciler) auditDone() <-chan struct{} {
	if r.audit == nil {
		return nil
	}
	return r.audit.done
}

// checkKernel looks for a flush, and starts an audit if one is due. It runs on each tick while inSync.
func (r *Reconciler) checkKernel(ctx context.Context) {
	if r.repairFlush(ctx) || r.audit != nil || time.Now().Before(r.nextAudit) {
		return
	}
	ctx, stop := context.WithCancel(ctx)
	a := &runningAudit{began: time.Now(), stop: stop, done: make(chan struct{})}
	r.audit = a
	go func() {
		defer close(a.done)
		a.err = r.Backend.Audit(ctx, r.lock)
	}()
}

// finishAudit acts on an audit that has ended.
func (r *Reconciler) finishAudit(ctx context.Context) {
	a := r.audit
	r.audit = nil
	a.stop()
	r.scheduleAudit(a.began)
	if a.err == nil || r.repairFlush(ctx) {
		return
	}
	var differences []backend.Difference
	if errors.Is(a.err, backend.ErrDrift) {
		differences, a.err = r.readBack(ctx)
	}
	if a.err != nil && !errors.Is(a.err, context.Canceled) {
		r.Log.Warn("Cannot audit the kernel", zap.Error(a.err))
	}
	r.repair(differences, r.metrics.auditRepairs, false)
}

// repairFlush reports whether our rules have been flushed, and if so begins their repair.
func (r *Reconciler) repairFlush(ctx context.Context) bool {
	if !r.flushed(ctx) {
		return false
	}
	// That the node is behind is certain, whether or not the kernel can be read.
	r.escalate(resyncing)
	r.queue.MarkDrifted()
	differences, err := r.readBack(ctx)
	if err != nil {
		r.Log.Warn("Cannot audit the kernel", zap.Error(err))
	}
	r.repair(differences, r.metrics.flushRepairs, true)
	return true
}

func (r *Reconciler) flushed(ctx context.Context) bool {
	intact, err := r.Backend.Intact(ctx)
	return err == nil && !intact
}

func (r *Reconciler) repair(differences []backend.Difference, repairs prometheus.Counter, flushed bool) {
	if len(differences) == 0 {
		return
	}
	repairs.Inc()
	r.Log.Warn("Something else has changed our rules; repairing them", zap.Bool("flushed", flushed),
		zap.Int("differences", len(differences)), zap.Stringer("first", differences[0]))
	r.queue.NoteRepair(fmt.Sprintf("%d difference(s), the first of them: %s", len(differences), differences[0]))
	r.escalate(repairing)
	r.queue.MarkDrifted()
}

// readBack has the back end believe the kernel, so that the next write repairs any
// differences. That leaves nothing to do for an audit that is running.
func (r *Reconciler) readBack(ctx context.Context) ([]backend.Difference, error) {
	if r.audit != nil {
		r.audit.stop()
	}
	began := time.Now()
	differences, err := r.Backend.ReadBack(ctx, backend.Repair)
	r.scheduleAudit(began)
	if err != nil {
		return nil, fmt.Errorf("reading the kernel back: %w", err)
	}
	if r.phase == resyncing {
		r.phase = repairing
	}
	return differences, nil
}

// scheduleAudit sets the time of the next audit by how long this one has taken.
func (r *Reconciler) scheduleAudit(began time.Time) {
	took := time.Since(began)
	r.metrics.audit.Observe(took.Seconds())
	r.nextAudit = began.Add(min(max(auditSpacing*took, r.SyncPeriod), maxAuditPeriod))
}
