package reconcile_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// rules has the version of each Service, which is the revision that last changed it.
type rules map[state.Name]uint64

// kernel outlives agents. The simulation's lock guards it.
type kernel struct {
	rules rules // nil if nothing of ours is there
	// failing makes reads and writes fail, and refused only the writes of those Services.
	failing bool
	refused map[state.Name]bool
}

const auditTime = 40 * time.Millisecond

var errInjected = errors.New("injected fault")

// fakeBackend keeps the contract of backend.Backend, on a simulation's kernel.
type fakeBackend struct {
	*simulation
	staged   rules
	believed rules // nil until the kernel has been read
}

func (b *fakeBackend) Stage(_ backend.Node, changes []backend.Change) {
	for _, change := range changes {
		name := change.Name()
		if versionOf(change.Old) != b.staged[name] {
			b.t.Errorf("%s is staged at version %d, but a change replaces version %d", name, b.staged[name], versionOf(change.Old))
		}
		b.staged.set(name, versionOf(change.New))
	}
}

func (r rules) set(name state.Name, version uint64) {
	r[name] = version
	if version == 0 {
		delete(r, name)
	}
}

// differences returns the Services that are not in held as they are staged.
func (b *fakeBackend) differences(held rules) (differences []backend.Difference) {
	for _, name := range names {
		if held[name] != b.staged[name] {
			differences = append(differences, backend.Difference{Service: name, Object: string(name), Drift: backend.Altered})
		}
	}
	return differences
}

// Commit takes time, so that events also fall in the middle of a sync.
func (b *fakeBackend) Commit(ctx context.Context) error {
	if !pause.For(ctx, 7*time.Millisecond) {
		return ctx.Err()
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.kernel.failing {
		return errInjected
	}
	if b.kernel.rules == nil && len(b.believed) > 0 {
		b.believed = rules{}
		return errors.New("our table is gone")
	}
	refusal := backend.Refusal{}
	for _, d := range b.differences(b.believed) {
		if b.kernel.refused[d.Service] && b.staged[d.Service] != 0 {
			refusal[d.Service] = errInjected
			b.everRefused[d.Service] = true
		}
	}
	if len(refusal) > 0 {
		return refusal
	}
	if b.kernel.rules == nil {
		b.kernel.rules = rules{}
	}
	for _, d := range b.differences(b.believed) {
		b.checkWrite(d.Service, b.staged[d.Service])
		b.kernel.rules.set(d.Service, b.staged[d.Service])
	}
	b.believed = maps.Clone(b.staged)
	return nil
}

func (b *fakeBackend) ReadBack(_ context.Context, intent backend.Intent) ([]backend.Difference, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.kernel.failing {
		return nil, errInjected
	}
	differences := b.differences(b.kernel.rules)
	if b.kernel.rules == nil {
		differences = append(differences, backend.Difference{Object: "table", Drift: backend.Missing})
	}
	if intent == backend.Repair {
		b.believed = maps.Clone(b.kernel.rules)
		b.unnoticed = false
	}
	return differences, nil
}

// Audit lists the kernel, and takes longer than several writes before it reads again what differed.
func (b *fakeBackend) Audit(ctx context.Context, lock backend.Lock) error {
	var listed rules
	b.edit(func() { listed, b.auditBegan = maps.Clone(b.kernel.rules), time.Now() })
	pause.For(ctx, auditTime)
	return backend.Each(ctx, lock, slices.Values(names), func(name state.Name) error {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.kernel.failing {
			return errInjected
		}
		if believed, held := b.believed[name], b.kernel.rules[name]; listed[name] != believed && held != believed {
			return backend.ErrDrift
		}
		return nil
	})
}

func (b *fakeBackend) Inspect(ctx context.Context, lock backend.Lock, _ *state.Service) ([]backend.Difference, error) {
	pause.For(ctx, auditTime)
	return nil, lock.Do(ctx, func() error { return nil })
}

func (b *fakeBackend) Intact(context.Context) (bool, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.kernel.rules != nil, nil
}

func (b *fakeBackend) Close() error { return nil }

// bystanders are the parts of an agent that play no role in the loop's promises.
type bystanders struct{}

func (bystanders) Describe(state.Family, state.Stack) (backend.Node, error) {
	return backend.Node{}, nil
}
func (bystanders) Inherit(*state.Service)                             {}
func (bystanders) Expect([]backend.Change)                            {}
func (bystanders) Changed(backend.Node, []backend.Change)             {}
func (bystanders) SuspectAll()                                        {}
func (bystanders) Update(backend.Node, map[state.Name]*state.Service) {}
