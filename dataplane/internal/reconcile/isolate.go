package reconcile

import (
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// An isolated Service is retried as soon as it changes, and otherwise after a
// pause that grows from minIsolation to maxIsolation.
const (
	minIsolation = time.Second
	maxIsolation = 5 * time.Minute
	// retriesPerSync is small because each refusal costs trial writes, which other changes wait for.
	retriesPerSync = 2
)

// isolation is why a Service's current rules are not in the kernel.
type isolation struct {
	cause   error
	pause   time.Duration
	retryAt time.Time
	// retrying says that its current rules are staged again.
	retrying bool
}

// unstage takes refused Services out of what is staged, so that the rest can be
// written. It returns false if there is nothing to take out.
func (r *Reconciler) unstage(refusal backend.Refusal) bool {
	var changes []backend.Change
	for name, cause := range refusal {
		refused, fallback := r.staged[name], r.replaced[name]
		if refused == nil {
			continue
		}
		if !safeFallback(fallback, refused) {
			fallback = nil
		}
		changes = append(changes, backend.Change{Old: refused, New: fallback})
		r.isolate(name, cause)
	}
	if len(changes) > 0 {
		r.stageChanges(changes)
	}
	return len(changes) > 0
}

// safeFallback reports whether a Service's previous rules may go on serving in
// place of refused ones. They must hold no frontend that the Service has given
// up, and admit no source that it has shut out.
func safeFallback(previous, refused *state.Service) bool {
	if previous == nil || previous == refused || previous.Restricted != refused.Restricted ||
		!slices.Equal(previous.SourceRanges, refused.SourceRanges) {
		return false
	}
	kept := map[state.Frontend]bool{}
	for _, port := range refused.Ports {
		for _, frontend := range port.Frontends {
			kept[frontend] = true
		}
	}
	return !slices.ContainsFunc(previous.Ports, func(port state.Port) bool {
		return slices.ContainsFunc(port.Frontends, func(f state.Frontend) bool { return !kept[f] })
	})
}

// isolate records that a Service was refused or cannot be read, and schedules its retry.
func (r *Reconciler) isolate(name state.Name, cause error) {
	i := r.isolated[name]
	if i == nil {
		r.Log.Error("Cannot program a Service; the others are not affected", zap.String("service", string(name)), zap.Error(cause))
		i = &isolation{}
		r.isolated[name] = i
	}
	i.cause, i.retrying = cause, false
	i.pause = min(max(2*i.pause, minIsolation), maxIsolation)
	i.retryAt = time.Now().Add(i.pause)
}

func (r *Reconciler) dueForRetry() (names []state.Name) {
	now := time.Now()
	for name, i := range r.isolated {
		if now.After(i.retryAt) && len(names) < retriesPerSync {
			names = append(names, name)
		}
	}
	return names
}

// releaseIsolated follows a successful sync. It ends the isolation of the
// Services that were retried in it, and returns the causes of the others.
func (r *Reconciler) releaseIsolated() map[state.Name]error {
	causes := make(map[state.Name]error, len(r.isolated))
	for name, i := range r.isolated {
		if i.retrying {
			delete(r.isolated, name)
		} else {
			causes[name] = i.cause
		}
	}
	r.metrics.isolated.Set(float64(len(causes)))
	return causes
}
