package reconcile_test

import (
	"maps"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
)

// The events. One that is listed twice in a schedule is twice as likely.
var (
	update   event = (*simulation).update
	save     event = (*simulation).save
	crash    event = (*simulation).crash
	reboot   event = (*simulation).reboot
	flush    event = (*simulation).flush
	drift    event = (*simulation).drift
	failing  event = (*simulation).toggleFailing
	refused  event = (*simulation).toggleRefused
	barrier  event = (*simulation).barrier
	converge event = (*simulation).converge
)

// The checkpoint is often older than the rules here, and checkWrite judges each write.
func TestRulesNeverGoBackwards(t *testing.T) {
	simulate(t, converge, update, update, update, save, crash, crash, failing)
}

func TestInSyncOnlyWhenWritten(t *testing.T) {
	t.Run("failed writes", func(t *testing.T) { simulate(t, converge, update, update, barrier, failing) })
	t.Run("damage", func(t *testing.T) { simulate(t, converge, update, barrier, barrier, failing, flush, drift) })
}

func TestRulesOutlastTheControlPlane(t *testing.T) {
	simulate(t, func(s *simulation) {
		s.save()
		s.converge()
		last := s.history[s.revision()]
		switch s.rand.IntN(3) {
		case 0:
			s.saved = nil
		case 1:
			s.save()
		}
		// No replica answers from here on.
		s.crash()
		s.wait(3 * syncPeriod)
		s.expectRules("after a restart", last)
		if !s.status().Serving {
			s.t.Error("after a restart, the node does not count as serving")
		}
		if s.saved == nil {
			return
		}
		[]event{flush, reboot}[s.rand.IntN(2)](s)
		s.wait(time.Second)
		s.expectRules("after losing the rules", s.history[s.saved.Versions.Services])
	}, update, update, save, crash, flush, failing)
}

func TestARefusedServiceHurtsOnlyItself(t *testing.T) {
	simulate(t, func(s *simulation) {
		s.converge()
		bad, before := s.anyName(), s.history[s.revision()]
		s.edit(func() { s.kernel.refused[bad] = true })
		for range 2 * len(names) {
			s.update()
		}
		s.wait(100 * time.Millisecond)
		want := maps.Clone(s.history[s.revision()])
		isolated := want[bad] != 0 && want[bad] != before[bad]
		if isolated {
			// Its old rules serve on, unless a sync has seen it deleted in between.
			s.edit(func() {
				if s.kernel.rules[bad] == 0 && s.deletedSince(bad, before[bad]) {
					delete(want, bad)
				} else {
					want.set(bad, before[bad])
				}
			})
		}
		s.expectRules("with one Service refused", want)
		if causes := s.status().Isolated; (causes[bad] != nil) != isolated || len(causes) > 1 {
			s.t.Errorf("with %s refused, the isolated Services are %v", bad, causes)
		}
		s.converge()
	}, update, update, refused, failing, barrier)
}

func TestTheKernelConvergesAfterAnyFaults(t *testing.T) {
	simulate(t, converge, update, update, update, save, crash, reboot, flush, drift, failing, refused, barrier)
}

func TestACheckpointIsNotWrittenOverAnotherModesNewerRules(t *testing.T) {
	simulate(t, func(s *simulation) {
		s.converge()
		s.save()
		for s.desired.View().Digests() == s.saved.View.Digests() {
			s.update()
		}
		s.stop()
		s.flush() // this mode has no rules yet
		s.marker.Mode = "other"
		s.start()
		s.wait(3 * syncPeriod)
		s.expectRules("before a replica has answered", nil)
		if s.desired.Origin() != desired.SupersededCheckpoint || !s.status().Serving {
			s.t.Errorf("the status is %+v", s.desired.Status())
		}
		s.converge()
	}, update)
}

func TestNoChangeWaitsForAnAudit(t *testing.T) {
	simulate(t, func(s *simulation) {
		s.converge()
		for auditing := false; !auditing; s.wait(time.Millisecond) {
			s.edit(func() { auditing = time.Since(s.auditBegan) <= time.Millisecond })
		}
		s.update()
		s.wait(auditTime / 2)
		s.expectRules("in the middle of an audit", s.history[s.revision()])
	}, update)
}
