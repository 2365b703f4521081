package watch

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	apiwatch "k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/pause"
)

// reflector lists and watches one resource into the store. It is not client-go's
// because a listing must be consistent, be available on request, and never be
// held whole in memory.
type reflector struct {
	resource string
	sink     sink
	list     func(context.Context, metav1.ListOptions) (runtime.Object, error)
	watch    func(context.Context, metav1.ListOptions) (apiwatch.Interface, error)
	// informer, if set, supplies events in place of a watch of our own.
	informer cache.SharedInformer
	// optional kinds count as listed even if the API lacks or forbids them.
	optional bool
	log      *zap.Logger

	relists store.Relists
	// sinkMu holds an informer's events back during a listing, which may be older
	// than they are and would overwrite them.
	sinkMu  sync.Mutex
	listing atomic.Bool
	current atomic.Bool // it has listed, and its watch is running
}

// typedClient is the part of a generated client that a reflector uses.
type typedClient[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (apiwatch.Interface, error)
}

func newReflector[L runtime.Object](resource, selector string, client typedClient[L], sink sink, log *zap.Logger) *reflector {
	return &reflector{
		resource: resource, sink: sink, log: log.With(zap.String("resource", resource)),
		relists: make(store.Relists),
		list: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			ctx, cancel := context.WithTimeout(ctx, pageTimeout)
			defer cancel()
			options.LabelSelector = selector
			return client.List(ctx, options)
		},
		watch: func(ctx context.Context, options metav1.ListOptions) (apiwatch.Interface, error) {
			options.LabelSelector = selector
			return client.Watch(ctx, options)
		},
	}
}

const (
	pageTimeout = time.Minute
	// watchLife is how long one watch request lasts, before jitter. It bounds how
	// long one that has stalled on a live connection goes unnoticed.
	watchLife = 70 * time.Second
	// optionalRetry is how often an optional kind that is not served is asked for again.
	optionalRetry = 5 * time.Minute
)

func newBackoff() wait.Backoff {
	return wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: 100, Cap: 3 * time.Second}
}

// relist returns once a listing that began after the call is in the store.
func (r *reflector) relist(ctx context.Context) error { return r.relists.Request(ctx) }

func (r *reflector) run(ctx context.Context) {
	var requested chan struct{}
	if r.informer != nil {
		var subscription sync.WaitGroup
		defer subscription.Wait()
		requested = r.untilRelist(ctx, r.subscribe(ctx, &subscription))
	}
	for backoff := newBackoff(); ctx.Err() == nil; {
		version, err := r.listOnce(ctx)
		if err != nil {
			r.current.Store(false)
			r.listFailed(ctx, err, &backoff)
			continue
		}
		r.log.Info("Listed", zap.String("resourceVersion", version))
		if requested != nil {
			close(requested)
		}
		began := time.Now()
		requested = r.untilRelist(ctx, func(ctx context.Context) { r.stream(ctx, version) })
		if requested != nil || time.Since(began) > time.Minute {
			backoff = newBackoff()
		} else {
			pause.For(ctx, backoff.Step())
		}
	}
}

func (r *reflector) listOnce(ctx context.Context) (version string, _ error) {
	r.sinkMu.Lock()
	defer r.sinkMu.Unlock()
	r.listing.Store(true)
	defer r.listing.Store(false)
	return r.sink.relist(ctx, r.list)
}

func (r *reflector) listFailed(ctx context.Context, err error, backoff *wait.Backoff) {
	switch {
	case ctx.Err() != nil:
	case r.optional && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err)):
		r.log.Info("Carrying on without this resource", zap.Error(err))
		r.sink.MarkListed(0)
		pause.For(ctx, optionalRetry)
	default:
		r.log.Warn("Cannot list; what was listed before stays in force", zap.Error(err))
		pause.For(ctx, backoff.Step())
	}
}

// untilRelist runs work until it returns or a listing is requested, and returns the request.
func (r *reflector) untilRelist(ctx context.Context, work func(context.Context)) (requested chan struct{}) {
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		work(ctx)
	}()
	select {
	case requested = <-r.relists:
	case <-ended:
	}
	cancel()
	<-ended
	return requested
}

// stream passes on changes after a version. It returns when only a listing can continue.
func (r *reflector) stream(ctx context.Context, version string) {
	if r.informer != nil {
		r.current.Store(true)
		<-ctx.Done()
		return
	}
	for backoff := newBackoff(); ctx.Err() == nil; {
		began := time.Now()
		err := r.watchOnce(ctx, &version)
		if ctx.Err() != nil {
			return
		}
		r.current.Store(false)
		if apierrors.IsResourceExpired(err) || apierrors.IsGone(err) ||
			apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) {
			r.log.Info("The watch cannot resume", zap.Error(err))
			return
		}
		if err != nil {
			r.log.Warn("The watch failed; what was seen so far stays in force", zap.Error(err))
		}
		if time.Since(began) > time.Minute {
			backoff = newBackoff()
		} else {
			pause.For(ctx, backoff.Step())
		}
	}
}

func (r *reflector) watchOnce(ctx context.Context, version *string) error {
	life := wait.Jitter(watchLife, 0.5)
	// The deadline ends a watch whose server has stopped speaking.
	ctx, cancel := context.WithTimeout(ctx, life+10*time.Second)
	defer cancel()
	w, err := r.watch(ctx, metav1.ListOptions{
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
		case <-ctx.Done():
		}
		o, isObject := event.Object.(object)
		switch {
		case event.Type == "":
			return nil
		case event.Type == apiwatch.Error:
			return apierrors.FromObject(event.Object)
		case !isObject:
			return errors.New("an event holds no object")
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
