package dataplane

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

const (
	// auditShare is the part of the time that audits may take, as one in so many.
	auditShare = 100
	// maxAuditPeriod holds however costly an audit is.
	maxAuditPeriod = 5 * time.Minute
)

// audits is when the kernel is next compared with what it should hold.
type audits struct {
	// owed says that it must be before the next write, as it is at the start.
	owed bool
	// mending says that the next write repairs somebody else's damage.
	mending   bool
	next      time.Time
	lastWrite time.Time
	skimmed   time.Duration // spent on the round under way
}

// chores does what waits on time, while everything staged is in the kernel. It
// reports whether a sync should follow.
func (s *syncer) chores(ctx context.Context) bool {
	now := time.Now()
	if s.agent.config.RepairDrift {
		intact, err := s.backend.Intact(ctx)
		if flushed := err == nil && !intact; flushed || (now.After(s.audits.next) && s.skim(ctx) == backend.NeedsResync) {
			s.audit(ctx, flushed)
		}
	}
	if now.Sub(s.audits.lastWrite) >= s.agent.config.SyncPeriod {
		s.unwritten = true
	}
	return s.unwritten || len(s.dueForRetry(now)) > 0
}

// skim does a piece of an audit, if the back end has pieces.
func (s *syncer) skim(ctx context.Context) backend.AuditResult {
	skimmer, ok := s.backend.(backend.PartialAuditor)
	if !ok {
		return backend.NeedsResync
	}
	began := time.Now()
	finding := skimmer.AuditPart(ctx)
	if s.audits.skimmed += time.Since(began); finding == backend.Clean {
		s.audited(s.audits.next, 0)
	}
	return finding
}

// audited schedules the next audit by what this one has cost.
func (s *syncer) audited(began time.Time, took time.Duration) {
	took, s.audits.skimmed = took+s.audits.skimmed, 0
	s.audits.next = began.Add(min(max(auditShare*took, s.agent.config.SyncPeriod), maxAuditPeriod))
	s.metrics.audit.Observe(took.Seconds())
}

func (s *syncer) audit(ctx context.Context, flushed bool) {
	if flushed {
		// That much is certain already, whether or not the kernel can be read.
		s.audits.owed = true
		s.oweRepair()
	}
	differences, err := s.readBack(ctx)
	if err != nil {
		s.log.Warn("Cannot audit the kernel", zap.Error(err))
		return
	}
	if len(differences) == 0 {
		return
	}
	s.metrics.repairs[flushed].Inc()
	s.log.Warn("Something else has changed our rules; repairing them", zap.Bool("flushed", flushed),
		zap.Int("differences", len(differences)), zap.Stringer("first", differences[0]))
	s.oweRepair()
}

// suspectFlush follows a failed write. Its cause may be a flush that no tick has
// seen yet, which the back end mends by itself on the next attempt.
func (s *syncer) suspectFlush(ctx context.Context) {
	if !s.audits.mending && !s.audits.lastWrite.IsZero() {
		if intact, err := s.backend.Intact(ctx); err == nil && !intact {
			s.metrics.repairs[true].Inc()
		}
	}
	s.audits.mending = true
}

// oweRepair has the next sync write, and the node count as behind until it has.
func (s *syncer) oweRepair() {
	s.unwritten, s.audits.mending = true, true
	s.agent.inbox.owe(s.lane)
	s.agent.reportDue.raise()
}

// readBack has the back end believe the kernel, so that the next write repairs it.
func (s *syncer) readBack(ctx context.Context) ([]backend.Difference, error) {
	began := time.Now()
	differences, err := s.backend.ReadBack(ctx, backend.Repair)
	s.audited(began, time.Since(began))
	if err != nil {
		return nil, fmt.Errorf("reading the kernel back: %w", err)
	}
	s.audits.owed = false
	return differences, nil
}
