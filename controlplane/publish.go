package controlplane

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/events"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
)

// revisionsPerRound trades the bytes that each revision adds to an update against
// the time that a change waits to be published.
const revisionsPerRound = 10

// guardTick is how late a hold can end.
const guardTick = 500 * time.Millisecond

// publish is the store's one reader and the feed's one writer. The first change after
// a quiet spell leaves at once; those that follow closely are merged into the next revision.
func (r *replica) publish(ctx context.Context) {
	var ticks <-chan time.Time
	for first := true; ; first = false {
		tick := false
		select {
		case <-r.store.Changed():
		case <-ticks:
			if tick = true; !r.guard.Waiting() {
				continue
			}
		case <-ctx.Done():
			return
		}
		before := r.feed.Stats().Revision
		r.publishBatch(tick)
		stats := r.feed.Stats()
		if first {
			r.awaitHolds(ctx)
			ticks = time.Tick(guardTick)
			r.log.Info("Serving", zap.Int("services", stats.Services))
			r.streams.Ready()
			r.server.UpdateHealth()
		}
		if gap := r.streams.Round() / revisionsPerRound; stats.Revision != before && gap >= time.Millisecond {
			time.Sleep(gap)
		}
	}
}

// withView calls f between two revisions.
func (r *replica) withView(f func(v *view.View, revision uint64)) {
	r.publishing.Lock()
	defer r.publishing.Unlock()
	f(r.view, r.feed.Stats().Revision)
}

func (r *replica) problemsOf(name state.Name) (problems []objects.Problem) {
	r.withView(func(v *view.View, _ uint64) { problems = v.ProblemsOf(name) })
	return problems
}

// publishBatch publishes what has changed in the store, or on a tick what time has changed in the guard.
func (r *replica) publishBatch(tick bool) {
	batch := objects.Batch{Versions: r.versions}
	if !tick {
		batch = r.store.Take()
		r.versions = batch.Versions
		defer r.store.Done()
	}
	r.publishing.Lock()
	defer r.publishing.Unlock()
	batch, notices := r.guard.Apply(batch, time.Now())
	// The first listing is no change.
	head, news := r.feed.Stats().Revision, batch
	if head == 0 {
		news = objects.Batch{}
	}
	record := r.history.Prepare(news, r.view)
	outcome := r.view.Apply(batch)
	if head > 0 {
		record.Expect(outcome, head+1)
	}
	// Streams that the revision wakes pass the list on at once.
	if addresses := r.replicas(); r.streams.SetReplicas(addresses) {
		r.peers.Set(addresses)
	}
	r.feed.Publish(outcome, batch.Versions, batch.Triggers)
	record.Record()

	r.fleet.PutNodes(batch.Nodes)
	if r.taints != nil {
		r.taints.PutNodes(batch.Nodes)
	}
	for _, reason := range objects.Reasons {
		r.problems.WithLabelValues(string(reason)).Set(float64(r.view.Problems(reason)))
	}
	for _, notice := range notices {
		r.announce(notice)
	}
	for _, problem := range outcome.Problems {
		r.events.Record(events.Event{
			About: events.AboutService(problem.Service), Warning: true,
			Reason: string(problem.Reason), Action: "Program", Note: problem.Note, Occasion: problem.Note,
		})
	}
}

func (r *replica) replicas() []string {
	if len(r.config.Peers) > 0 {
		return r.config.Peers
	}
	var addresses []string
	for _, address := range r.view.Replicas() {
		addresses = append(addresses, address.String())
	}
	return addresses
}
