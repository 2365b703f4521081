package watch

import (
	"context"
	"errors"
	"io"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	apiwatch "k8s.io/apimachinery/pkg/watch"

	"github.com/switchyard-proxy/switchyard/internal/pause"
)

// watchLife is how long one watch request lasts, before jitter.
const watchLife = 70 * time.Second

// stream passes on changes after a version. It returns when only a listing can continue.
func (r *reflector) stream(ctx context.Context, version string) {
	if r.informed.Load() {
		r.current.Store(true)
		<-ctx.Done()
		return
	}
	for backoff := newBackoff(); ctx.Err() == nil; {
		began, life := time.Now(), wait.Jitter(watchLife, 0.5).Truncate(time.Second)
		err := r.watchOnce(ctx, &version, life)
		if ctx.Err() != nil {
			return
		}
		r.current.Store(false)
		if cannotResume(err) {
			r.log.Info("The watch cannot resume", zap.Error(err))
			return
		}
		if time.Since(began) < life && !apierrors.IsTooManyRequests(err) {
			r.broke.Store(true)
		}
		if err != nil {
			r.log.Warn("The watch failed; what was seen so far stays in force", zap.Error(err))
		}
		if time.Since(began) > steadyAge {
			backoff = newBackoff()
		} else {
			pause.For(ctx, backoff.Step())
		}
	}
}

func cannotResume(err error) bool {
	return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) ||
		apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge)
}

func (r *reflector) watchOnce(ctx context.Context, version *string, life time.Duration) error {
	// The deadline ends a watch whose server has stopped speaking.
	ctx, cancel := context.WithTimeout(ctx, life+10*time.Second)
	defer cancel()
	w, err := r.watch(ctx, metav1.NamespaceAll, metav1.ListOptions{
		ResourceVersion: *version, AllowWatchBookmarks: true, TimeoutSeconds: new(int64(life.Seconds())),
	})
	if err != nil {
		return err
	}
	defer w.Stop()
	r.current.Store(true)
	for {
		var event apiwatch.Event
		select {
		case event = <-w.ResultChan():
		case <-r.reopen:
		case <-ctx.Done():
		}
		o, err := r.checkEvent(event)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case event.Type == apiwatch.Bookmark:
			r.sink.Advance(parseVersion(o.GetResourceVersion()))
		case event.Type == apiwatch.Deleted:
			r.sink.remove(o)
		default:
			r.sink.put(o)
		}
		*version = o.GetResourceVersion()
	}
}
