package takeover

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// The node is examined often while a handover may be near, and seldom otherwise.
	busyPeriod = 250 * time.Millisecond
	idlePeriod = 2 * time.Second
	// removalAttempts are made, with pauses that double from half a second, before a removal gives up.
	removalAttempts = 5
)

type Options struct {
	Addresses Addresses
	// ExcludeCIDRs are ranges in which virtual servers are never deleted.
	ExcludeCIDRs []netip.Prefix
	// Drainer is nil for an agent that adopts kube-proxy's virtual servers.
	Drainer *ipvs.Drainer
	// StatusChanged must not block.
	StatusChanged func()
	Log           *zap.Logger
	Metrics       prometheus.Registerer
}

// Family is an IP family that the agent forwards.
type Family struct {
	Family state.Family
	// BetweenSyncs runs a function while the agent is not writing to the kernel.
	BetweenSyncs func(context.Context, func() error) error
	// RulesRemoved is called when some of kube-proxy's rules may have gone.
	RulesRemoved func()
}

// Monitor follows kube-proxy for as long as the agent runs. One that comes back
// may put its rules ahead of ours, where they would become outdated when it stopped again.
//
// Only the goroutine in Run decides whether kube-proxy runs. All others read the
// Status that it publishes.
type Monitor struct {
	Options
	desired   *desired.State
	families  []Family
	published atomic.Pointer[published]

	// The rest belongs to the goroutine in Run.
	tracker tracker
	removal *removal // only in the phase stopped
	warned  bool     // of a removal that failed

	warnedOfCalico bool
}

type published struct {
	Status
	replaced chan struct{}
}

// removal is the goroutine that removes a stopped kube-proxy's rules.
type removal struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error // set before done is closed
}

// NewMonitor returns a Monitor that presumes that kube-proxy runs.
func NewMonitor(options Options) *Monitor {
	m := &Monitor{Options: options}
	m.published.Store(&published{replaced: make(chan struct{})})
	metric.With(options.Metrics).Flag("switchyard_agent_kube_proxy_running", "1 while the agent waits for kube-proxy to stop on its node.", m.Running)
	return m
}

// Status returns what was last found.
func (m *Monitor) Status() Status { return m.published.Load().Status }

// Running reports whether kube-proxy runs, or must be presumed to.
func (m *Monitor) Running() bool {
	phase := m.Status().phase
	return phase == running || phase == presumed
}

// Absent reports whether the node had neither kube-proxy nor its rules.
func (m *Monitor) Absent() bool { return m.Status().phase == absent }

// Await returns true once the status satisfies holds, and false if ctx ends.
func (m *Monitor) Await(ctx context.Context, holds func(Status) bool) bool {
	for ctx.Err() == nil {
		current := m.published.Load()
		if holds(current.Status) {
			return true
		}
		select {
		case <-current.replaced:
		case <-ctx.Done():
		}
	}
	return false
}

// Init examines the node for the first time. It must return
// before the agent binds a port or writes a rule.
func (m *Monitor) Init(ctx context.Context, desiredState *desired.State, families []Family) {
	m.desired, m.families = desiredState, families
	m.update(m.observe(ctx, true))
	if m.tracker.phase == presumed {
		m.logPhase()
	}
}

// Run follows kube-proxy until ctx ends.
func (m *Monitor) Run(ctx context.Context) {
	defer m.endRemoval()
	for {
		period := busyPeriod
		if m.tracker.phase == absent || m.tracker.phase == unremovable {
			period = idlePeriod
		}
		if !pause.For(ctx, period) {
			return
		}
		m.update(m.observe(ctx, m.tracker.phase != absent))
		if m.tracker.phase != stopped {
			m.endRemoval()
		} else if m.removal == nil {
			m.startRemoval(ctx)
		}
	}
}

func (m *Monitor) observe(ctx context.Context, thorough bool) observation {
	o := m.probe(ctx)
	o.at, o.hasView = time.Now(), m.hasView()
	if m.removal != nil {
		select {
		case <-m.removal.done:
			o.removalEnded, o.removalFailed = true, m.removal.err != nil
		default:
			o.rules = true // until the removal has finished all of its work
		}
	}
	if !o.rules && !o.found(kubeProxy) && !o.process {
		found, err := m.hasRules(thorough)
		o.rules = found || (err != nil && m.tracker.phase != absent)
	}
	return o
}

// hasView does not count a checkpoint, which may be older than kube-proxy's rules.
func (m *Monitor) hasView() bool { return m.desired.Origin() == desired.Replica }

func (m *Monitor) probe(ctx context.Context) observation {
	node, _ := m.desired.Stack(state.Unnamed).Node() // the reconciler reports a record that cannot be read
	o := observation{health: healthServer.probe(ctx, m.Addresses.Health), metrics: metricsServer.probe(ctx, m.Addresses.Metrics, node.Addrs...)}
	o.process = !o.found(kubeProxy) && processRuns()
	return o
}

func (m *Monitor) hasRules(thorough bool) (bool, error) {
	var errs []error
	for _, f := range m.families {
		found, err := hasRules(f.Family, thorough)
		if found {
			return true, nil
		}
		errs = append(errs, err)
	}
	return false, errors.Join(errs...)
}

func (m *Monitor) update(o observation) {
	m.tracker.observe(o)
	if m.tracker.phase != absent {
		m.warnOfCalico()
	}
	old := m.published.Load()
	if m.tracker.Status == old.Status {
		return
	}
	if m.tracker.phase != old.phase {
		m.logPhase()
	}
	m.published.Store(&published{m.tracker.Status, make(chan struct{})})
	close(old.replaced)
	m.StatusChanged()
}

func (m *Monitor) logPhase() {
	switch m.tracker.phase {
	case presumed:
		m.Log.Info("kube-proxy's rules are on this node; waiting for it to answer on its port, in case it runs")
	case running:
		m.Log.Warn("kube-proxy is running on this node; nothing of it is removed until it has stopped")
	case stopped:
		m.Log.Info("kube-proxy has stopped; its rules are removed once ours are current")
	case unremovable:
		if !m.warned {
			m.Log.Warn("Cannot check for, or remove, what kube-proxy left; trying again from time to time", zap.Error(m.removal.err))
		}
		m.warned = true
	case absent:
		m.warned = false
	}
}

func (m *Monitor) startRemoval(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	r := &removal{cancel: cancel, done: make(chan struct{})}
	m.removal = r
	go func() {
		defer close(r.done)
		r.err = m.remove(ctx)
	}()
}

func (m *Monitor) endRemoval() {
	if m.removal != nil {
		m.removal.cancel()
		<-m.removal.done
		m.removal = nil
	}
}

// remove returns nil if the rules are gone, or if kube-proxy may be back.
func (m *Monitor) remove(ctx context.Context) error {
	for !m.hasView() && pause.For(ctx, busyPeriod) {
	}
	for attempt, gap := 1, time.Second/2; ; attempt, gap = attempt+1, 2*gap {
		if err := m.desired.AwaitApplied(ctx); err != nil {
			return err
		}
		if m.mayBeBack(ctx) {
			return nil
		}
		err := m.drain(ctx)
		if ctx.Err() != nil || m.mayBeBack(ctx) {
			return ctx.Err()
		}
		for _, family := range m.families {
			err = errors.Join(err, m.removeFamily(ctx, family))
		}
		if err == nil {
			var left bool
			if left, err = m.hasRules(true); left {
				err = errors.New("its chains are still there: the agent may lack the iptables programs of their variant")
			}
		}
		if err == nil || attempt == removalAttempts || !pause.For(ctx, gap) {
			return err
		}
	}
}

func (m *Monitor) mayBeBack(ctx context.Context) bool {
	o := m.probe(ctx)
	return o.found(kubeProxy) || o.found(silent) || o.process
}
