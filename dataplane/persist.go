package dataplane

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/checkpoint"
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

// restore loads the checkpoint, and works out how far it can be trusted.
func (a *agent) restore(ctx context.Context) {
	newest, noted := a.store.Newest()
	a.inbox.versions = newest.Versions
	a.rulesOfUnknownAge = !noted && slices.ContainsFunc(a.syncers, func(s *syncer) bool {
		intact, _ := s.backend.Intact(ctx)
		return intact
	})
	saved, err := a.store.Load()
	if err != nil {
		a.log.Error("Cannot use the checkpoint; the rules stay as they are until a replica answers", zap.Error(err))
	}
	if saved == nil {
		return
	}
	standing, versions := outdated, saved.Versions
	if noted {
		if versions = newest.Versions; newest.Digests == saved.View.Digests() {
			standing = restored
		} else if newest.Mode != string(a.config.Mode) {
			standing = outdatedElsewhere
		}
	}
	for _, s := range a.syncers {
		for name := range saved.View[state.Cluster].All() {
			service, _ := saved.View.Stack(name).Resolve(s.family)
			s.flows.Inherit(service)
		}
	}
	a.inbox.load(saved.View, standing, versions, saved.Replicas)
	a.log.Info("Loaded the checkpoint; it counts as stale until a replica answers",
		zap.Stringer("digest", saved.View.Digests()), zap.Bool("matchesLastWrite", standing == restored))
}

// keepCheckpoint saves the view whenever it has changed, off the path of changes.
func (a *agent) keepCheckpoint(ctx context.Context) error {
	for {
		select {
		case <-a.saveDue:
		case <-ctx.Done():
			return nil
		}
		// The kernel write goes first: on a small node the two would share a core.
		if !pause.For(ctx, minSavePause) {
			return nil
		}
		gap := failedSavePause
		if size, saved := a.save(); saved {
			gap = min(time.Duration(size)*time.Second/saveRate, maxSavePause)
		} else {
			a.saveDue.raise()
		}
		pause.For(ctx, gap)
	}
}

// save writes the checkpoint, if the view has come from a replica.
func (a *agent) save() (size int, ok bool) {
	a.saving.Lock()
	defer a.saving.Unlock()
	in := a.inbox
	in.mu.Lock()
	if in.standing != received {
		in.mu.Unlock()
		return 0, true
	}
	c := &checkpoint.Checkpoint{Node: a.config.Node, View: in.view.Clone(), Versions: in.versions, Replicas: in.replicas}
	in.mu.Unlock()
	size, err := a.store.Save(c)
	if err != nil {
		a.checkpointFailures.Inc()
		a.log.Warn("Cannot save the checkpoint; forwarding carries on", zap.Error(err))
	}
	return size, err == nil
}
