package reconcile

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

const (
	// The time between audits is auditSpacing times what the last one took, but at most maxAuditPeriod.
	auditSpacing   = 100
	maxAuditPeriod = 5 * time.Minute
)

// auditSchedule says when the kernel is next compared with what it should hold.
type auditSchedule struct {
	next  time.Time
	spent time.Duration // on the audit under way
}

// backgroundAudit is an audit that another goroutine is reading.
type backgroundAudit struct {
	backend.Audit
	done chan struct{}
	took time.Duration // these two are set before done is closed
	err  error
}

// audit looks for a flush, and for other drift if that is due. It runs on each tick while inSync.
func (r *Reconciler) audit(ctx context.Context) {
	flushed, repairs := r.flushed(ctx), r.metrics.auditRepairs
	if flushed {
		// That the node is behind is certain, whether or not the kernel can be read.
		repairs = r.metrics.flushRepairs
		r.escalate(resyncing)
		r.queue.MarkDrifted()
	} else if !r.readBackDue(ctx) {
		return
	}
	differences, err := r.readBack(ctx)
	if err != nil {
		r.Log.Warn("Cannot audit the kernel", zap.Error(err))
	} else if len(differences) > 0 {
		repairs.Inc()
		r.Log.Warn("Something else has changed our rules; repairing them", zap.Bool("flushed", flushed),
			zap.Int("differences", len(differences)), zap.Stringer("first", differences[0]))
		r.escalate(repairing)
		r.queue.MarkDrifted()
	}
}

func (r *Reconciler) flushed(ctx context.Context) bool {
	intact, err := r.Backend.Intact(ctx)
	return err == nil && !intact
}

// readBackDue reports whether it is time to read the kernel back. A back end that can
// audit in the background does that first, and is read back only if something differs.
func (r *Reconciler) readBackDue(ctx context.Context) bool {
	auditor, inBackground := r.Backend.(backend.BackgroundAuditor)
	if r.reading == nil {
		due := time.Now().After(r.audits.next)
		if due && inBackground {
			r.reading = readInBackground(ctx, auditor.BeginAudit())
		}
		return due && !inBackground
	}
	audit := r.reading
	select {
	case <-audit.done:
	default:
		return false
	}
	r.reading = nil
	r.audits.spent += audit.took
	if audit.err != nil {
		r.Log.Warn("Cannot audit the kernel", zap.Error(audit.err))
	} else if !audit.Clean() {
		return true
	}
	r.finishAudit(time.Now().Add(-audit.took))
	return false
}

func readInBackground(ctx context.Context, audit backend.Audit) *backgroundAudit {
	a := &backgroundAudit{Audit: audit, done: make(chan struct{})}
	go func() {
		defer close(a.done)
		began := time.Now()
		a.err = a.Read(ctx)
		a.took = time.Since(began)
	}()
	return a
}

func (r *Reconciler) awaitBackgroundAudit() {
	if r.reading != nil {
		<-r.reading.done
	}
}

// readBack has the back end believe the kernel, so that the next write repairs any differences.
func (r *Reconciler) readBack(ctx context.Context) ([]backend.Difference, error) {
	began := time.Now()
	differences, err := r.Backend.ReadBack(ctx, backend.Repair)
	r.audits.spent += time.Since(began)
	r.finishAudit(began)
	if err != nil {
		return nil, fmt.Errorf("reading the kernel back: %w", err)
	}
	if r.phase == resyncing {
		r.phase = repairing
	}
	return differences, nil
}

// finishAudit schedules the next audit by what this one has cost.
func (r *Reconciler) finishAudit(began time.Time) {
	r.metrics.audit.Observe(r.audits.spent.Seconds())
	r.audits = auditSchedule{next: began.Add(min(max(auditSpacing*r.audits.spent, r.SyncPeriod), maxAuditPeriod))}
}
