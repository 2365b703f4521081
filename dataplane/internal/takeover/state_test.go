package takeover

import (
	"testing"
	"time"
)

func TestWhatObservationsLeadTo(t *testing.T) {
	// look has the holders of the two configured ports, on a node with kube-proxy's rules.
	look := func(health, metrics holder) observation {
		return observation{health: probe{configured: health}, metrics: probe{configured: metrics}, rules: true, hasView: true}
	}
	with := func(o observation, edit func(*observation)) observation {
		edit(&o)
		return o
	}
	var (
		answering = look(kubeProxy, kubeProxy)
		unowned   = look(switchyard, free)
		ours      = look(switchyard, switchyard)
		noRules   = func(o *observation) { o.rules = false }
		noView    = func(o *observation) { o.hasView = false }
	)
	type step struct {
		after    time.Duration
		seen     observation
		phase    phase
		reserved Port
	}
	for name, steps := range map[string][]step{
		"a kube-proxy that closes its ports has stopped at once": {
			{0, answering, running, MetricsPort},
			{0, look(free, free), stopped, MetricsPort},
			{0, with(unowned, noRules), absent, 0},
		},
		"the wait begins only when the port is free": {
			{0, with(ours, noRules), absent, 0},
			{0, ours, presumed, MetricsPort},
			{time.Hour, unowned, presumed, MetricsPort},
			{2 * bindRetry, unowned, presumed, MetricsPort},
			{bindRetry, unowned, stopped, MetricsPort},
		},
		"a silent port starts the wait again": {
			{0, unowned, presumed, MetricsPort},
			{time.Hour, look(silent, free), presumed, MetricsPort},
			{0, unowned, presumed, MetricsPort},
			{bindWait, unowned, stopped, MetricsPort},
		},
		"a kube-proxy that falls silent still runs": {
			{0, answering, running, MetricsPort},
			{time.Hour, look(silent, silent), running, MetricsPort},
		},
		"a silent port with no rules is another program's": {
			{0, with(look(silent, silent), noRules), absent, 0},
		},
		"rules that follow a removal get a wait of their own": {
			{0, unowned, presumed, MetricsPort},
			{bindWait, unowned, stopped, MetricsPort},
			{0, with(unowned, func(o *observation) { o.removalEnded = true }), presumed, MetricsPort},
			{0, unowned, presumed, MetricsPort},
		},
		"a failed removal frees the port, and waits again before the next": {
			{0, answering, running, MetricsPort},
			{0, unowned, stopped, MetricsPort},
			{time.Hour, with(unowned, func(o *observation) { o.removalEnded, o.removalFailed = true, true }), unremovable, 0},
			{removalRetry, ours, unremovable, MetricsPort},
			{0, unowned, unremovable, MetricsPort},
			{bindWait, unowned, stopped, MetricsPort},
		},
		"the health port stands in for a metrics port that another program has": {
			{0, with(look(switchyard, foreign), noView), presumed, 0},
			{time.Hour, look(switchyard, foreign), presumed, HealthPort},
			{0, look(free, foreign), presumed, HealthPort},
			{bindWait, look(free, foreign), stopped, 0},
		},
		"the agent keeps a metrics port that kube-proxy does not use": {
			{0, with(unowned, func(o *observation) { o.metrics.usual = kubeProxy }), running, 0},
		},
	} {
		t.Run(name, func(t *testing.T) {
			var tracker tracker
			now := time.Now()
			for i, step := range steps {
				now = now.Add(step.after)
				step.seen.at = now
				if tracker.observe(step.seen); tracker.phase != step.phase || tracker.reserved != step.reserved {
					t.Fatalf("step %d gives phase %d and reserves port %d, want %d and %d", i, tracker.phase, tracker.reserved, step.phase, step.reserved)
				}
			}
		})
	}
}

func TestATakenPortIsExcusedOnlyWhileKubeProxyMayHoldIt(t *testing.T) {
	var tracker tracker
	now := time.Now()
	tracker.observe(observation{at: now, health: probe{configured: foreign}, metrics: probe{configured: kubeProxy}})
	if tracker.MayHold(HealthPort) || !tracker.MayHold(MetricsPort) || tracker.MayHold(0) {
		t.Errorf("with kube-proxy on only the metrics port, the status is %+v", tracker.Status)
	}
	for _, after := range []time.Duration{2 * time.Second, closeWait} {
		if tracker.observe(observation{at: now.Add(after)}); tracker.MayHoldPorts != (after < closeWait) {
			t.Errorf("%s after kube-proxy's end, the status is %+v", after, tracker.Status)
		}
	}
}
