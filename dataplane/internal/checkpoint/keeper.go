package checkpoint

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const (
	// Under churn, checkpoints are spaced so that they write saveRate bytes a second.
	saveRate     = 32 << 10
	minSavePause = 500 * time.Millisecond
	maxSavePause = time.Minute
	// failedSavePause is the wait after a save that failed.
	failedSavePause = 10 * time.Second
)

// Keeper connects a Store to a running agent. It logs the store's errors, and returns none.
type Keeper struct {
	store    *Store
	notice   VoidNotice
	mode     string
	log      *zap.Logger
	failures prometheus.Counter

	mu     sync.Mutex
	newest Marker
	// markerFailing says that the marker lacks the newest view. No update waits for the disk then.
	markerFailing bool
	// noticePosted says that the kernel may have a notice, this run's or an earlier one's.
	noticePosted bool
}

// NewKeeper returns the Keeper of an agent that runs in the given mode.
func NewKeeper(store *Store, notice VoidNotice, mode string, log *zap.Logger, metrics prometheus.Registerer) *Keeper {
	return &Keeper{
		store: store, notice: notice, mode: mode, log: log,
		failures: metric.With(metrics).Counter("switchyard_agent_checkpoint_failures_total", "Checkpoints that could not be saved."),
	}
}

// Restore returns what the agent starts from. hasRules reports whether the kernel has an earlier run's rules.
func (k *Keeper) Restore(hasRules func() bool) desired.Snapshot {
	saved, err := k.store.Load()
	if err != nil {
		k.log.Error("Cannot use the checkpoint; the rules stay as they are until a replica answers", zap.Error(err))
	}
	marker := k.store.Marker()
	if mode := k.notice.Read(); mode != "" {
		marker, k.noticePosted = &Marker{Mode: mode, Void: true}, true
	}
	initial := Assess(saved, marker, k.mode, marker == nil && hasRules())
	if saved != nil {
		k.log.Info("Loaded the checkpoint; it counts as stale until a replica answers",
			zap.Stringer("digest", saved.View.Digests()), zap.Bool("matchesLastWrite", initial.Origin == desired.CurrentCheckpoint))
	}
	return initial
}

// WriteAhead puts a view that is about to reach the kernel into the marker, or
// else makes the marker void.
func (k *Keeper) WriteAhead(versions state.Versions, digests state.Digests) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.newest = Marker{Versions: versions, Digests: digests, Mode: k.mode}
	if !k.markerFailing {
		k.writeMarker()
	}
}

// retryMarker is called when the disk has shown that it works.
func (k *Keeper) retryMarker() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.markerFailing {
		k.writeMarker()
	}
}

// writeMarker needs the lock.
func (k *Keeper) writeMarker() {
	err := k.store.SetMarker(k.newest)
	switch {
	case err == nil && k.noticePosted:
		k.noticePosted = k.notice.Post("") != nil
	case err != nil && !k.markerFailing:
		k.log.Warn("Cannot write to the state folder; after a restart, rules will not be repaired until a replica answers", zap.Error(err))
		k.noticePosted = true
		if err := k.notice.Post(k.mode); err != nil {
			k.log.Error("Cannot mark the checkpoint as outdated; delete it before the agent next starts", zap.Error(err))
		}
	}
	k.markerFailing = err != nil
}

// Run saves the view some time after each change, and once more when ctx ends.
func (k *Keeper) Run(ctx context.Context, from *desired.State) {
	defer k.save(from)
	for {
		select {
		case <-from.Changed():
		case <-ctx.Done():
			return
		}
		// The kernel write goes first, because on a small node the two would share a core.
		for gap := minSavePause; pause.For(ctx, gap); gap = failedSavePause + minSavePause {
			if size, saved := k.save(from); saved {
				pause.For(ctx, min(time.Duration(size)*time.Second/saveRate, maxSavePause))
				break
			}
		}
	}
}

// save writes the checkpoint, if the view has come from a replica.
func (k *Keeper) save(from *desired.State) (size int, ok bool) {
	snapshot, _ := from.Snapshot()
	if snapshot.Origin != desired.Replica {
		return 0, true
	}
	size, err := k.store.Save(&Checkpoint{Node: k.store.node, View: snapshot.View, Versions: snapshot.Versions, LastNode: snapshot.Node, Replicas: snapshot.Replicas})
	if err != nil {
		k.failures.Inc()
		k.log.Warn("Cannot save the checkpoint; forwarding carries on", zap.Error(err))
		return 0, false
	}
	k.retryMarker()
	return size, true
}
