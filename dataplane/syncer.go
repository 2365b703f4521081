package dataplane

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/conntrack"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/health"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// tick is how often a syncer looks for a flush, and for work that waits on time.
	tick = 500 * time.Millisecond
	// A failed write is tried again after a pause that grows from minRetry to maxRetry.
	minRetry = 50 * time.Millisecond
	maxRetry = 900 * time.Millisecond
)

// syncer keeps one family's part of the kernel in step with the inbox. Its
// fields belong to the goroutine in run.
type syncer struct {
	agent       *agent
	family      state.Family
	lane        *lane
	backend     backend.Backend
	flows       *conntrack.Cleaner
	healthPorts *health.Ports
	log         *zap.Logger
	metrics     syncMetrics
	errands     chan func() // run between syncs

	surroundings
	staged map[state.Name]*state.Service // what the back end has been told
	// committed has what the kernel holds of Services staged since the last
	// successful write, and triggers the times of the events behind those changes.
	committed map[state.Name]*state.Service
	triggers  []time.Time
	// unwritten says that the back end has something to write.
	unwritten bool
	isolated  map[state.Name]*isolation
	audits    audits
}

func (a *agent) newSyncer(ctx context.Context, family state.Family) (*syncer, error) {
	settings := backend.Settings{
		Family: family, MasqueradeMark: 1 << a.config.MasqueradeBit, MasqueradeAll: a.config.MasqueradeAll,
		Log:     a.log.With(zap.Stringer("family", family)),
		Metrics: prometheus.WrapRegistererWith(prometheus.Labels{"ip_family": family.String()}, a.registry),
	}
	b, err := a.newBackend(ctx, settings)
	if err != nil {
		return nil, err
	}
	return &syncer{
		agent: a, family: family, lane: a.inbox.addLane(family), backend: b, log: settings.Log,
		flows:       conntrack.NewCleaner(settings),
		healthPorts: health.NewPorts(func() bool { return a.health().Healthy() }, a.reportDue.raise),
		metrics:     newSyncMetrics(settings.Metrics, a.config.Mode),
		staged:      map[state.Name]*state.Service{},
		isolated:    map[state.Name]*isolation{},
		errands:     make(chan func()),
		unwritten:   true,
		audits:      audits{owed: true},
	}, nil
}

// run syncs until ctx ends. It fails only if the node cannot be served at all.
func (s *syncer) run(ctx context.Context) error {
	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	retire := sync.OnceFunc(func() { background.Go(func() { s.retireOtherModes(ctx) }) })

	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	s.awaitView(ctx, ticker.C)
	for retry := minRetry; ctx.Err() == nil; {
		err := s.sync(ctx)
		if fatal, ok := errors.AsType[unservable](err); ok {
			return fatal
		} else if err != nil {
			select {
			case errand := <-s.errands:
				errand()
			case <-time.After(retry):
			case <-ctx.Done():
			}
			retry = min(2*retry, maxRetry)
			continue
		}
		retry = minRetry
		retire()
		if gap := s.agent.config.MinSyncPeriod; gap > 0 {
			pause.For(ctx, gap)
		}
		s.awaitWork(ctx, ticker.C)
	}
	return nil
}

// awaitView returns once there is a view that may be written. Until then an
// earlier run's rules are left to serve.
func (s *syncer) awaitView(ctx context.Context, ticks <-chan time.Time) {
	for answering, wasIntact := false, false; ; {
		// A checkpoint must not get in front of the current rules of a kube-proxy.
		standing, alone := s.agent.inbox.currentStanding(), !s.agent.kubeProxy.Running()
		if standing == received || (standing == restored && alone) {
			return
		}
		intact, err := s.backend.Intact(ctx)
		if err == nil && !intact && standing == outdated && alone {
			s.log.Info("The kernel has none of our rules; writing the checkpoint's")
			if wasIntact {
				s.metrics.repairs[true].Inc()
			}
			return
		}
		wasIntact = wasIntact || intact
		s.agent.inbox.record(s.lane, func(p *progress) { p.serving = intact || standing == outdatedElsewhere })
		if standing != noView && !answering {
			answering = true
			s.answerFromCheckpoint()
		}
		select {
		case <-s.lane.woken:
		case <-ticks:
		case <-ctx.Done():
			return
		}
	}
}

// answerFromCheckpoint serves health-check node ports for rules that this run
// has not written. Slightly old counts are better than the node leaving every
// load balancer for as long as the control plane is down.
func (s *syncer) answerFromCheckpoint() {
	view, services := s.agent.inbox.snapshot(), map[state.Name]*state.Service{}
	for name := range view[state.Cluster].All() {
		if service, _ := view.Stack(name).Resolve(s.family); service != nil && service.HealthCheckPort != 0 {
			services[name] = service
		}
	}
	if node, err := s.describeNode(view.Stack(state.Unnamed)); err == nil {
		s.healthPorts.Update(listenAddrs(s.family, node), services)
	}
	// The first write must speak for these too, even if they are gone by then.
	s.committed = map[state.Name]*state.Service{}
	for name := range services {
		s.committed[name] = nil
	}
}

func (s *syncer) awaitWork(ctx context.Context, ticks <-chan time.Time) {
	for {
		select {
		case <-s.lane.woken:
			return
		case errand := <-s.errands:
			errand()
		case <-ticks:
			if s.chores(ctx) {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

// sync takes what is waiting, writes it, and records the outcome.
func (s *syncer) sync(ctx context.Context) error {
	began := time.Now()
	w := s.agent.inbox.take(s.lane, s.dueForRetry(began))
	full, err := s.stage(w)
	wrote := s.unwritten
	if err == nil && s.unwritten {
		full = full || s.audits.owed
		err = s.write(ctx)
		s.metrics.observeSync(time.Since(began), full)
	}
	if err != nil {
		if ctx.Err() == nil {
			s.fail(ctx, err)
		}
		return err
	}
	changed := s.settle()
	now := time.Now()
	s.metrics.lastSync.Set(unixSeconds(now))
	if s.agent.inbox.record(s.lane, func(p *progress) {
		if p.err != nil {
			s.log.Info("Kernel writes work again")
		}
		if wrote {
			p.lastSync, p.duration = now, now.Sub(began)
		}
		p.serving, p.applied, p.err, p.isolated = true, w.mark, nil, s.isolatedCauses()
	}) {
		s.agent.reportDue.raise()
	}
	if changed > 0 {
		s.log.Debug("Synced", zap.Int("services", changed), zap.Duration("took", now.Sub(began)))
	}
	return nil
}

func (s *syncer) fail(ctx context.Context, err error) {
	s.metrics.failures.Inc()
	standingBy := errors.Is(err, ipvs.ErrKubeProxyRunning)
	if standingBy {
		// It forwards what we may not write, but the ports can still be ours.
		s.updateHealthPorts()
	}
	s.suspectFlush(ctx)
	s.agent.inbox.record(s.lane, func(p *progress) {
		switch {
		case p.err != nil && p.err.Error() == err.Error():
		case standingBy:
			s.log.Info("Writing nothing to IPVS until kube-proxy has stopped")
		default:
			s.log.Error("Cannot write to the kernel; trying again", zap.Error(err))
		}
		p.err = err
	})
	s.agent.reportDue.raise()
}
