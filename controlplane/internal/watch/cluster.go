package watch

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/wake"
)

const clusterReads = 4

// clusterGuard keeps the objects of two clusters out of one batch. Kinds are listed
// one by one. After etcd is emptied, the new cluster's slices could otherwise be
// published beside the old one's Services, in a view that agents take for their own.
type clusterGuard struct {
	// changed has the guard's goroutine list everything.
	changed wake.Signal

	mu sync.Mutex
	// uid is that of the Service "kubernetes" at the last listing, and nil before the first.
	uid     *types.UID
	release func() // set while the store is held
}

// checkedSink runs a check after each listing.
type checkedSink struct {
	sink
	check func(context.Context) error
}

func (c checkedSink) list(ctx context.Context, list listFunc) (listing, error) {
	all, err := c.sink.list(ctx, list)
	if err != nil {
		return listing{}, err
	}
	return all, c.check(ctx)
}

// keepClustersApart has each listing checked before it reaches the store. It must
// be called before the reflectors run.
func (s *Source) keepClustersApart(ctx context.Context, running *sync.WaitGroup) {
	guard := &clusterGuard{changed: wake.New()}
	for _, r := range s.all() {
		r.sink = checkedSink{r.sink, func(ctx context.Context) error { return s.checkCluster(ctx, guard) }}
	}
	running.Go(func() {
		// The publisher cannot stop while it waits for the store.
		defer guard.releaseStore(ctx)
		for {
			select {
			case <-guard.changed:
			case <-ctx.Done():
				return
			}
			var listings sync.WaitGroup
			for _, r := range s.versioned() {
				listings.Go(func() { _ = r.relist(ctx) }) // fails only when ctx ends
			}
			listings.Wait()
			guard.releaseStore(ctx)
		}
	})
}

// checkCluster holds the store if the API server may be another cluster's than at the last listing.
func (s *Source) checkCluster(ctx context.Context, guard *clusterGuard) error {
	uid, err := s.readClusterUID(ctx)
	guard.mu.Lock()
	defer guard.mu.Unlock()
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return fmt.Errorf("reading the Service \"kubernetes\", to tell which cluster this is: %w", err)
	}
	if guard.uid != nil && *guard.uid != uid {
		s.log.Warn("The Service \"kubernetes\" has been replaced, so this may be another cluster; listing everything before any of it is served")
		if guard.release == nil {
			guard.release = s.store.Hold()
		}
		guard.changed.Raise()
	}
	guard.uid = &uid
	return nil
}

// readClusterUID returns "" if there is no Service "kubernetes". It tries more
// than once, because its failure wastes a whole listing.
func (s *Source) readClusterUID(ctx context.Context) (types.UID, error) {
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	for backoff, attempt := newBackoff(), 1; ; attempt++ {
		list, err := s.options.Client.CoreV1().Services(metav1.NamespaceDefault).List(ctx, metav1.ListOptions{FieldSelector: "metadata.name=kubernetes"})
		if err == nil {
			for _, service := range list.Items {
				if service.Name == "kubernetes" { // a fake client ignores the selector
					return service.UID, nil
				}
			}
			return "", nil
		}
		if attempt == clusterReads || !pause.For(ctx, backoff.Step()) {
			return "", err
		}
	}
}

// releaseStore lets the publisher go on, unless the cluster has changed once more and the replica still runs.
func (g *clusterGuard) releaseStore(ctx context.Context) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.release != nil && (len(g.changed) == 0 || ctx.Err() != nil) {
		g.release()
		g.release = nil
	}
}
