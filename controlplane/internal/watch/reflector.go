package watch

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	apiwatch "k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/wake"
)

// reflector lists and watches one resource into the store. It is not client-go's
// because a listing must be consistent, be available on request, and never be
// held whole in memory.
type reflector struct {
	resource string
	sink     sink
	list     listFunc
	watch    func(ctx context.Context, namespace string, options metav1.ListOptions) (apiwatch.Interface, error)
	// informer, if set, supplies events in place of a watch of our own.
	informer cache.SharedInformer
	// optional kinds count as listed even if the API lacks or forbids them.
	optional bool
	// unversioned objects come from client-go's fake, in the tests of an embedding program.
	unversioned bool
	log         *zap.Logger

	relists store.Relists
	reopen  wake.Signal // asks for a new watch from the same version
	// sinkMu holds an informer's events and a refresh back during a listing, which
	// may be older than they are and would overwrite them.
	sinkMu sync.Mutex

	informed atomic.Bool // the informer is in use
	listing  atomic.Bool
	current  atomic.Bool // it has listed, and its watch is running
	broke    atomic.Bool // its watch has been cut off since the last contact
	// listedAt is when the last listing began that replaced the table.
	listedAt atomic.Pointer[time.Time]
	// delivered is nil until the first listing.
	delivered atomic.Pointer[proof]
}

// listFunc returns one page, which has been checked.
type listFunc func(ctx context.Context, namespace string, options metav1.ListOptions) (page, error)

// typedClient is the part of a generated client that a reflector uses.
type typedClient[L page] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (apiwatch.Interface, error)
}

func newReflector[L page, C typedClient[L]](resource, selector string, client func(namespace string) C, sink sink, log *zap.Logger) *reflector {
	r := &reflector{
		resource: resource, sink: sink, log: log.With(zap.String("resource", resource)),
		relists: make(store.Relists), reopen: wake.New(),
	}
	r.list = func(ctx context.Context, namespace string, options metav1.ListOptions) (page, error) {
		ctx, cancel := context.WithTimeout(ctx, pageTimeout)
		defer cancel()
		options.LabelSelector = selector
		list, err := client(namespace).List(ctx, options)
		if err != nil {
			return nil, err
		}
		return list, r.checkPage(list)
	}
	r.watch = func(ctx context.Context, namespace string, options metav1.ListOptions) (apiwatch.Interface, error) {
		options.LabelSelector = selector
		return client(namespace).Watch(ctx, options)
	}
	r.listedAt.Store(&time.Time{})
	return r
}

const (
	pageTimeout = time.Minute
	// steadyAge is how long a watch must last for a back-off to start afresh.
	steadyAge = time.Minute
	// optionalRetry is how often an optional kind that is not served is asked for again.
	optionalRetry = 5 * time.Minute
)

// newBackoff paces requests that cost the API server little.
func newBackoff() wait.Backoff {
	return wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: 100, Cap: 3 * time.Second}
}

// newListBackoff paces listings, whatever their reason.
func newListBackoff() wait.Backoff {
	return wait.Backoff{Duration: 200 * time.Millisecond, Factor: 2, Jitter: 0.5, Steps: 100, Cap: 20 * time.Second}
}

// relist gives up the watch, and returns once a listing that began after the call is in the store.
func (r *reflector) relist(ctx context.Context) error { return r.relists.Request(ctx) }

func (r *reflector) listedSince(at time.Time) bool { return r.listedAt.Load().After(at) }

// refresh is like relist, but the watch goes on delivering meanwhile.
func (r *reflector) refresh(ctx context.Context) error {
	before := r.sink.Seen()
	all, err := r.sink.list(ctx, r.list)
	if err != nil {
		return err
	}
	if parseVersion(all.version) < before {
		// etcd has been restored, so the watch is of no more use.
		return r.relist(ctx)
	}
	r.sinkMu.Lock()
	defer r.sinkMu.Unlock()
	all.refresh()
	return nil
}

func (r *reflector) run(ctx context.Context) {
	var requests []chan struct{}
	if r.informer != nil {
		var subscription sync.WaitGroup
		defer subscription.Wait()
		requests = r.untilRelist(ctx, 0, r.subscribe(ctx, &subscription))
	}
	for listings, dials := newListBackoff(), newBackoff(); ctx.Err() == nil; {
		requests = append(requests, r.waitingRequests()...)
		version, err := r.listOnce(ctx)
		if err != nil {
			r.current.Store(false)
			// A server that cannot be dialled bears no load, and its return should be seen soon.
			backoff := &listings
			if failure, ok := errors.AsType[*net.OpError](err); ok && failure.Op == "dial" {
				backoff = &dials
			}
			r.listFailed(ctx, err, backoff)
			continue
		}
		r.log.Info("Listed", zap.String("resourceVersion", version))
		for _, request := range requests {
			close(request)
		}
		began := time.Now()
		requests = r.untilRelist(ctx, listings.Step(), func(ctx context.Context) { r.stream(ctx, version) })
		if time.Since(began) > steadyAge {
			listings, dials = newListBackoff(), newBackoff()
		}
	}
}

func (r *reflector) listOnce(ctx context.Context) (version string, _ error) {
	r.sinkMu.Lock()
	defer r.sinkMu.Unlock()
	r.listing.Store(true)
	defer r.listing.Store(false)
	began := time.Now()
	all, err := r.sink.list(ctx, r.list)
	if err != nil {
		return "", err
	}
	all.replace()
	r.listedAt.Store(&began)
	// Only the first listing counts as delivery. Later ones must not hide a dead watch.
	r.delivered.CompareAndSwap(nil, &proof{at: time.Now()})
	return all.version, nil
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

// untilRelist runs work until it returns or a listing is requested, and returns the
// requests. It takes at least the given time, during which the work goes on.
func (r *reflector) untilRelist(ctx context.Context, least time.Duration, work func(context.Context)) (requests []chan struct{}) {
	working, cancel := context.WithCancel(ctx)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		work(working)
	}()
	pause.For(ctx, least)
	select {
	case request := <-r.relists:
		requests = append(requests, request)
	case <-ended:
	}
	cancel()
	<-ended
	return requests
}

// waitingRequests takes the requests that the next listing will meet.
func (r *reflector) waitingRequests() (requests []chan struct{}) {
	for {
		select {
		case request := <-r.relists:
			requests = append(requests, request)
		default:
			return requests
		}
	}
}
