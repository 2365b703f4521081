package reconcile

import (
	"context"
	"iter"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// awaitView is the phase waiting. It returns once there is a view that may be written.
func (r *Reconciler) awaitView(ctx context.Context, ticks <-chan time.Time) {
	for servingPorts, hadRules := false, false; ; {
		// A checkpoint must not get in front of a running kube-proxy's rules, which are current.
		origin, alone := r.desired.Origin(), !r.KubeProxyRunning()
		if origin == desired.Replica || (origin == desired.CurrentCheckpoint && alone) {
			return
		}
		intact, err := r.Backend.Intact(ctx)
		if err == nil && !intact && origin == desired.OutdatedCheckpoint && alone {
			r.Log.Info("The kernel has none of our rules; writing the checkpoint's")
			if hadRules {
				r.metrics.flushRepairs.Inc()
			}
			return
		}
		hadRules = hadRules || intact
		r.queue.SetServing(intact || origin == desired.SupersededCheckpoint)
		if origin != desired.NoView && !servingPorts {
			servingPorts = true
			r.serveHealthPortsFromCheckpoint()
		}
		select {
		case <-r.queue.Ready():
		case <-ticks:
		case <-ctx.Done():
			return
		}
	}
}

// serveHealthPortsFromCheckpoint answers for rules that this run has not written.
// Slightly old counts are better than the node leaving every load balancer for
// as long as the control plane is down.
func (r *Reconciler) serveHealthPortsFromCheckpoint() {
	snapshot, _ := r.desired.Snapshot()
	services := map[state.Name]*state.Service{}
	r.replaced = map[state.Name]*state.Service{}
	for service := range r.services(snapshot.View) {
		if service.HealthCheckPort != 0 {
			services[service.Name] = service
			// The first write must update this port too, even if the Service is gone by then.
			r.replaced[service.Name] = nil
		}
	}
	if node, err := r.NodeSource.Describe(r.Family, snapshot.Stack(state.Unnamed)); err == nil {
		r.HealthPorts.Update(node, services)
	}
}

// services yields the Services of a view that exist in this family and can be read.
func (r *Reconciler) services(view *state.View) iter.Seq[*state.Service] {
	return func(yield func(*state.Service) bool) {
		for name := range view[state.Cluster].All() {
			if service, _ := view.Stack(name).Resolve(r.Family); service != nil && !yield(service) {
				return
			}
		}
	}
}
