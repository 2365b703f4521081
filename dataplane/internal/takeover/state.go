package takeover

import "time"

const (
	// bindRetry is how often kube-proxy tries a port that is taken.
	bindRetry = 5 * time.Second
	// bindWait is how long a port must stay free to show that no kube-proxy wants it.
	bindWait = 2*bindRetry + 2*time.Second
	// closeWait is how long after kube-proxy's end a port that is taken is still put down to it.
	closeWait = 5 * time.Second
	// removalRetry is the pause after a removal has failed, in which the agent has its port.
	removalRetry = 5 * time.Minute
)

// Port is one of the two ports that both the agent and kube-proxy want.
type Port int

// The ports. Zero is neither.
const (
	HealthPort Port = iota + 1
	MetricsPort
)

// phase is what is known of kube-proxy.
type phase int

const (
	// presumed means that its rules are on the node, and their owner has not shown itself.
	presumed phase = iota
	// running means that it has shown itself, and has not closed its ports since.
	running
	// stopped means that its rules have no owner, and may be removed.
	stopped
	// unremovable means that the removal has failed, and waits to be tried again.
	unremovable
	// absent means that the node has neither kube-proxy nor its rules.
	absent
)

// Status is what the rest of the agent needs to know of kube-proxy.
type Status struct {
	// MayHoldPorts says that kube-proxy runs or has only just stopped, so that a
	// health-check node port that is taken is no fault.
	MayHoldPorts bool

	phase    phase
	reserved Port
	foreign  [MetricsPort + 1]bool // another program answers on the port
}

// Reserves reports whether the agent must leave a port free for kube-proxy.
func (s Status) Reserves(port Port) bool { return port != 0 && port == s.reserved }

// MayHold reports whether it is no fault if a port is taken.
func (s Status) MayHold(port Port) bool { return port != 0 && s.MayHoldPorts && !s.foreign[port] }

// observation is what was found on the node at one time.
type observation struct {
	at              time.Time
	health, metrics probe
	process, rules  bool
	// hasView says that the agent could replace kube-proxy's rules.
	hasView bool
	// removalEnded says that the removal is over, and removalFailed that it gave up.
	removalEnded, removalFailed bool
}

func (o observation) found(h holder) bool { return o.health.found(h) || o.metrics.found(h) }

// tracker turns observations into a Status. Its zero value presumes that kube-proxy runs.
type tracker struct {
	Status
	// freeSince is when the reserved port was first found free; zero while it is not.
	freeSince time.Time
	// ranAt is when kube-proxy last counted as running, and failedAt when a removal gave up.
	ranAt, failedAt time.Time
	// ownMetricsPort says that kube-proxy has answered on a metrics port that is not the agent's.
	ownMetricsPort bool
}

func (t *tracker) observe(o observation) {
	// port is where a kube-proxy would show itself.
	port, held := MetricsPort, o.metrics.configured
	if held == noServer || held == foreign {
		port, held = HealthPort, o.health.configured
	}
	// With no usable port at all, there is nothing to wait for but the time.
	if unused := held == free || held == noServer || held == foreign; !unused || o.found(silent) || o.removalEnded {
		t.freeSince = time.Time{}
	} else if t.freeSince.IsZero() {
		t.freeSince = o.at
	}
	t.phase = t.next(o, port)

	if t.phase == running || t.phase == presumed {
		t.ranAt = o.at
	}
	if o.metrics.found(kubeProxy) || t.phase == presumed {
		t.ownMetricsPort = o.metrics.usual == kubeProxy && o.metrics.configured != kubeProxy
	}
	t.MayHoldPorts = o.at.Sub(t.ranAt) < closeWait
	t.foreign[HealthPort], t.foreign[MetricsPort] = o.health.configured == foreign, o.metrics.configured == foreign
	t.reserved = 0
	if t.reserves(o, port) {
		t.reserved = port
	} else {
		t.freeSince = time.Time{}
	}
}

func (t *tracker) next(o observation, port Port) phase {
	stayedFree := !t.freeSince.IsZero() && o.at.Sub(t.freeSince) >= bindWait
	switch {
	case o.found(kubeProxy) || o.process, t.phase == running && o.found(silent):
		return running
	case !o.rules:
		return absent
	case t.phase == absent, t.phase == stopped && o.found(silent):
		return presumed
	case t.phase == running && port == HealthPort && !o.hasView:
		// The agent takes the health port now, and would miss a restart before its view comes.
		return presumed
	case t.phase == running, t.phase != stopped && stayedFree:
		return stopped
	case o.removalFailed:
		t.failedAt = o.at
		return unremovable
	case o.removalEnded:
		return presumed // these rules are a new kube-proxy's
	}
	return t.phase
}

func (t *tracker) reserves(o observation, port Port) bool {
	switch t.phase {
	case presumed:
		return port == MetricsPort || o.hasView
	case running, stopped:
		return port == MetricsPort && !t.ownMetricsPort
	case unremovable:
		// A kube-proxy may have started unseen, so each new attempt begins with the same wait.
		return o.at.Sub(t.failedAt) >= removalRetry
	}
	return false
}
