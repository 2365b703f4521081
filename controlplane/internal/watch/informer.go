package watch

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	"k8s.io/client-go/tools/cache"

	"github.com/switchyard-proxy/switchyard/internal/wake"
)

// subscribe feeds the store from the reflector's shared informer for as long as
// ctx lasts. The work it returns waits for the informer's first listing.
func (r *reflector) subscribe(ctx context.Context, running *sync.WaitGroup) func(context.Context) {
	missed := wake.New()
	put := func(item any) {
		r.sinkMu.Lock()
		defer r.sinkMu.Unlock()
		if o, ok := item.(object); ok {
			r.sink.put(o)
		}
	}
	registration, err := r.informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    put,
		UpdateFunc: func(_, item any) { put(item) },
		DeleteFunc: func(item any) {
			r.sinkMu.Lock()
			defer r.sinkMu.Unlock()
			if o, ok := item.(object); ok {
				r.sink.remove(o)
				return
			}
			// The informer missed the deletion and cannot say when it happened,
			// so only a listing can place it among the other changes.
			missed.Raise()
		},
	})
	if err != nil {
		r.log.Error("Cannot use the shared informer; watching directly", zap.Error(err))
		return func(context.Context) {}
	}
	r.informed.Store(true)
	running.Go(func() {
		for ctx.Err() == nil {
			select {
			case <-missed:
				_ = r.relist(ctx)
			case <-ctx.Done():
			}
		}
		_ = r.informer.RemoveEventHandler(registration)
	})
	return func(ctx context.Context) {
		if cache.WaitForCacheSync(ctx.Done(), registration.HasSynced) {
			version := parseVersion(r.informer.LastSyncResourceVersion())
			r.sink.MarkListed(version)
			r.delivered.Store(&proof{version, time.Now()})
			r.stream(ctx, "")
		}
	}
}
