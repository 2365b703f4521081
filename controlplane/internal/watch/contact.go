package watch

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/pause"
)

const (
	probePeriod  = 2 * time.Second
	probeTimeout = 5 * time.Second
)

// readFrom is where the API server takes a read from, as the resource version that asks for it.
type readFrom string

const (
	fromEtcd  readFrom = ""
	fromCache readFrom = "0" // which also feeds the watches
)

// serverVersion makes a read of at most one object, and returns the version of the reply.
func (r *reflector) serverVersion(ctx context.Context, from readFrom) (uint64, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	list, err := r.list(ctx, metav1.NamespaceDefault, metav1.ListOptions{FieldSelector: "metadata.name=kubernetes", ResourceVersion: string(from)})
	if err != nil {
		return 0, err
	}
	return parseVersion(list.GetResourceVersion()), nil
}

// keepContact notes each moment at which etcd answers and the watches deliver.
func (s *Source) keepContact(ctx context.Context, running *sync.WaitGroup) {
	var (
		highest  uint64
		failedAt time.Time // of the last probe, if it failed
	)
	for ; ctx.Err() == nil; pause.For(ctx, probePeriod) {
		began := time.Now()
		highest = max(highest, s.services.sink.Seen())
		version, err := s.services.serverVersion(ctx, fromEtcd)
		if apierrors.IsTooManyRequests(err) || ctx.Err() != nil {
			continue
		} else if err != nil {
			if failedAt.IsZero() {
				s.log.Warn("Lost contact with the API server; agents keep their views", zap.Error(err))
			}
			failedAt = began
			s.checkConnection(ctx)
			continue
		}
		if version < highest {
			s.log.Info("Listing everything again, because the resource version has fallen")
			s.relistSince(ctx, running, began, s.all())
		}
		// While the API server was away, etcd may have been restored and then have passed
		// its old version. The numbers cannot show that, but no watch lives through it.
		broken := slices.DeleteFunc(s.all(), func(r *reflector) bool { return !r.broke.Swap(false) })
		if !failedAt.IsZero() {
			s.log.Info("Contact with the API server is back", zap.Int("brokenWatches", len(broken)))
			s.relistSince(ctx, running, failedAt, broken)
		}
		highest, failedAt = version, time.Time{}
		if !slices.ContainsFunc(s.versioned(), func(r *reflector) bool { return !r.delivers() }) {
			s.contact.Store(new(time.Now()))
		}
	}
}

// checkConnection tells a slow etcd, which leaves the watches sound, from an API
// server that is out of reach. A read of the cache does not need etcd.
func (s *Source) checkConnection(ctx context.Context) {
	_, err := s.services.serverVersion(ctx, fromCache)
	if err == nil || apierrors.IsTooManyRequests(err) {
		return
	}
	for _, r := range s.versioned() {
		// An informer does not tell when its watch breaks.
		if r.informed.Load() {
			r.broke.Store(true)
		}
	}
	// client-go would go on using a dead connection for 45 seconds. One that is
	// merely slow must be left alone while a listing is under way on it.
	listing := slices.ContainsFunc(s.versioned(), func(r *reflector) bool { return r.listing.Load() })
	if errors.Is(err, context.DeadlineExceeded) && s.options.CloseConnections != nil && !listing {
		s.options.CloseConnections()
	}
}

// relistSince returns once each of the reflectors has a listing from after that time, or ctx ends.
func (s *Source) relistSince(ctx context.Context, running *sync.WaitGroup, since time.Time, reflectors []*reflector) {
	var required sync.WaitGroup
	for _, r := range reflectors {
		switch {
		case r.listedSince(since):
		case r.optional:
			// Contact does not depend on a resource that the API server may not serve.
			running.Go(func() {
				ctx, cancel := context.WithTimeout(ctx, pageTimeout)
				defer cancel()
				_ = r.relist(ctx)
			})
		default:
			// A listing that was due anyway will do, so the request is withdrawn if one comes first.
			wanted, withdraw := context.WithCancel(ctx)
			required.Go(func() {
				defer withdraw()
				_ = r.relist(wanted)
			})
			required.Go(func() {
				defer withdraw()
				for !r.listedSince(since) && wanted.Err() == nil {
					pause.For(wanted, probePeriod/10)
				}
			})
		}
	}
	required.Wait()
}
