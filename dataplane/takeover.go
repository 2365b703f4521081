package dataplane

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// The removal of other modes is tried again ever more slowly, and reported after so many attempts.
	maxRemovalPause = 5 * time.Minute
	quietRemovals   = 6
)

// kubeProxyAddresses are the agent's own, since both have the same configuration.
func (c *Config) kubeProxyAddresses() takeover.Addresses {
	return takeover.Addresses{Health: c.HealthzAddress, Metrics: c.MetricsAddress}
}

func (a *agent) families() (families []state.Family) {
	for _, s := range a.syncers {
		families = append(families, s.family)
	}
	return families
}

// HasView implements takeover.Agent. A checkpoint does not count: it may be older than kube-proxy's rules.
func (a *agent) HasView() bool { return a.inbox.currentStanding() == received }

// AwaitApplied implements takeover.Agent.
func (a *agent) AwaitApplied(ctx context.Context) error { return a.inbox.awaitApplied(ctx) }

// StatusChanged implements takeover.Agent. A port that is taken may now be a fault.
func (a *agent) StatusChanged() { a.reportDue.raise() }

// RemoveKubeProxy implements takeover.Agent.
func (a *agent) RemoveKubeProxy(ctx context.Context) error {
	var errs []error
	for _, s := range a.syncers {
		errs = append(errs, s.removeKubeProxy(ctx))
	}
	return errors.Join(errs...)
}

func (s *syncer) removeKubeProxy(ctx context.Context) error {
	defer s.flows.SuspectAll() // as after the removal of other modes
	found, err := takeover.RemoveRules(ctx, s.family)
	if err != nil {
		return err
	} else if found {
		s.log.Info("Removed the chains that kube-proxy left")
	}
	return s.between(ctx, func() error { return ipvs.RemoveKubeProxy(ctx, s.family, s.agent.config.IPVS.ExcludeCIDRs) })
}

// retireOtherModes removes what an earlier run in another mode has left. It is
// called once this run's rules serve.
func (s *syncer) retireOtherModes(ctx context.Context) {
	kubeProxy := s.agent.kubeProxy
	if shared, _ := ipvs.HasKubeProxySets(s.family); shared {
		// A kube-proxy in IPVS mode uses the virtual servers that we made.
		s.removeOtherModes(ctx, true)
		if !kubeProxy.Await(ctx, func(takeover.Status) bool {
			shared, _ = ipvs.HasKubeProxySets(s.family)
			return !shared
		}) {
			return
		}
	}
	s.removeOtherModes(ctx, false)
}

// removeOtherModes tries until it works. Some hosts make it fail for good, such
// as one whose iptables cannot read its own tables, so it warns only once.
func (s *syncer) removeOtherModes(ctx context.Context, keepServers bool) {
	for gap, attempts := time.Second/2, 1; ctx.Err() == nil; gap, attempts = min(2*gap, maxRemovalPause), attempts+1 {
		err := s.agent.config.removeModes(ctx, s.family, s.backend, keepServers)
		if err == nil {
			// Until now, the old rules could still send a flow to an endpoint that is gone.
			s.flows.SuspectAll()
			return
		}
		if attempts == quietRemovals {
			s.log.Warn("Cannot check for, or remove, the rules of other modes; trying again from time to time", zap.Error(err))
		}
		pause.For(ctx, gap)
	}
}

// awaitKubeProxy returns nil once kube-proxy can forward in our place.
func (a *agent) awaitKubeProxy(ctx context.Context) error {
	const (
		checkPeriod    = time.Second
		reminderPeriod = time.Minute
	)
	check := takeover.NewSyncCheck(a.config.kubeProxyAddresses())
	for reason, logged := "", (time.Time{}); ; {
		err := check.Synced(ctx)
		switch {
		case ctx.Err() != nil:
			return errors.New("stopped while waiting for kube-proxy; nothing was removed")
		case err == nil:
			a.log.Info("kube-proxy has written its rules")
			return nil
		case err.Error() != reason || time.Since(logged) > reminderPeriod:
			reason, logged = err.Error(), time.Now()
			a.log.Info("Waiting for kube-proxy to write its rules before removing ours. If the node is to have no kube-proxy, "+
				"pass --await-kube-proxy=false or set SWITCHYARD_AWAIT_KUBE_PROXY=false", zap.String("reason", reason))
		}
		pause.For(ctx, checkPeriod)
	}
}
