package modes

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// A failed removal is retried ever more slowly, and is logged once, after quietAttempts.
const (
	maxRemovalPause = 5 * time.Minute
	quietAttempts   = 6
)

// removal deletes Switchyard's objects in one family.
type removal struct {
	family state.Family
	// spare is the back end whose objects stay, if there is one.
	spare               backend.Backend
	spareVirtualServers bool
	// drainer, if set, first lets the connections in IPVS end.
	drainer *ipvs.Drainer
}

func (r removal) run(ctx context.Context) error {
	// The modes do not wait for each other, because a drain can take minutes.
	var removals sync.WaitGroup
	errs := make([]error, len(table))
	for i, mode := range table {
		removals.Go(func() { errs[i] = mode.remove(ctx, r) })
	}
	removals.Wait()
	return errors.Join(errs...)
}

func (r removal) describe(mode string, err error) error {
	if err != nil {
		return fmt.Errorf("removing the %s objects of %s mode: %w", r.family, mode, err)
	}
	return nil
}

// RemoveAll deletes the objects of every mode, in every family.
func RemoveAll(ctx context.Context) (err error) {
	for _, family := range HostFamilies() {
		err = errors.Join(err, removal{family: family}.run(ctx))
	}
	return err
}

// RemoveOthers deletes what an earlier run in another mode has left, and calls
// removed each time that rules may have gone. This run's rules must already serve.
func (f Family) RemoveOthers(ctx context.Context, kubeProxy *takeover.Monitor, drainer *ipvs.Drainer, removed func()) {
	// A kube-proxy in IPVS mode uses the virtual servers that we made, so those wait for it to go.
	shared := func() bool {
		found, _ := ipvs.HasKubeProxySets(f.Family)
		return found
	}
	r := removal{f.Family, f.Backend, shared(), drainer}
	if r.spareVirtualServers {
		r.retry(ctx, f.Log, removed)
		kubeProxy.Await(ctx, func(takeover.Status) bool { return !shared() })
		r.spareVirtualServers = false
	}
	r.retry(ctx, f.Log, removed)
}

// retry runs the removal until it works or ctx ends. On some hosts it never works,
// such as one whose iptables cannot read its own tables.
func (r removal) retry(ctx context.Context, log *zap.Logger, removed func()) {
	for gap, attempt := time.Second/2, 1; ctx.Err() == nil; gap, attempt = min(2*gap, maxRemovalPause), attempt+1 {
		err := r.run(ctx)
		if err == nil {
			removed()
			return
		}
		if attempt == quietAttempts {
			log.Warn("Cannot check for, or remove, the rules of other modes; trying again from time to time", zap.Error(err))
		}
		pause.For(ctx, gap)
	}
}
