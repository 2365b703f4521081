package xtables

import (
	"context"
	"slices"
	"sync"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

// writeLog tells each reading that is under way which chains we have written since it
// began. A listing may show any version of those, so it says nothing about drift in them.
type writeLog struct {
	mu       sync.Mutex
	readings []*writes
}

// writes is guarded by the Backend's lock.
type writes struct{ chains map[Chain]bool }

// begin needs the Backend's lock, so that no write is under way. end does not.
func (l *writeLog) begin() *writes {
	l.mu.Lock()
	defer l.mu.Unlock()
	w := &writes{map[Chain]bool{}}
	l.readings = append(l.readings, w)
	return w
}

func (l *writeLog) end(w *writes) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.readings = slices.DeleteFunc(l.readings, func(other *writes) bool { return other == w })
}

func (l *writeLog) note(chains []chainEdit, hooks []hookEdit) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, w := range l.readings {
		for _, edit := range chains {
			w.chains[edit.Key] = true
		}
		for _, edit := range hooks {
			w.chains[edit.Key.From] = true
		}
	}
}

// whileWriting calls read with the chains that are written from now on.
func (r *Ruleset) whileWriting(ctx context.Context, lock backend.Lock, read func(written map[Chain]bool) error) error {
	if err := lock.Acquire(ctx); err != nil {
		return err
	}
	w := r.writes.begin()
	lock.Release()
	defer r.writes.end(w)
	return read(w.chains)
}

// Audit is for backend.Backend's method of that name.
func (r *Ruleset) Audit(ctx context.Context, lock backend.Lock) error {
	return r.whileWriting(ctx, lock, func(written map[Chain]bool) error {
		found, err := r.program.list(ctx, r.owns)
		if err != nil {
			return err
		}
		err = r.chains.Audit(ctx, lock, found.chains, func(chain Chain) (backend.Maybe[Rules], error) {
			rules, listed := found.chains[chain]
			if written[chain] || (!listed && r.skipped(chain)) {
				return r.chains.Held(chain), nil
			}
			return backend.Maybe[Rules]{Value: rules, Exists: listed}, nil
		})
		if err != nil {
			return err
		}
		return r.hooks.Audit(ctx, lock, found.hooks, func(hook Hook) (backend.Maybe[int], error) {
			if written[hook.From] {
				return r.hooks.Held(hook), nil
			}
			return backend.Maybe[int]{Value: found.hooks[hook], Exists: found.hooks[hook] > 0}, nil
		})
	})
}

// skipped reports whether a chain that seems missing is there. The kernel's listing
// passes over some chains if others are deleted meanwhile.
func (r *Ruleset) skipped(chain Chain) bool {
	if r.program.variant != NFT {
		return false
	}
	exists, _ := HasChain(r.program.family, NFT, chain)
	return exists
}

// Inspect compares some chains, and the hooks, with what should exist. It records nothing.
func (r *Ruleset) Inspect(ctx context.Context, lock backend.Lock, chains []Chain) (drifted []Drifted, _ error) {
	err := r.whileWriting(ctx, lock, func(written map[Chain]bool) error {
		found, err := r.program.listSome(ctx, r.owns, chains, r.flushes.hooks)
		if err != nil {
			return err
		}
		return lock.Do(ctx, func() error {
			for _, chain := range chains {
				rules, listed := found.chains[chain]
				edit := chainEdit{Key: chain, Held: backend.Maybe[Rules]{Value: rules, Exists: listed}, Want: r.chains.Want(chain)}
				if written[chain] {
					edit.Held = r.chains.Held(chain)
				}
				if edit.Held != edit.Want {
					drifted = append(drifted, driftedChains([]chainEdit{edit})...)
				}
			}
			drifted = append(drifted, driftedHooks(slices.DeleteFunc(r.hooks.Compare(found.hooks, backend.Compare), func(e hookEdit) bool {
				return written[e.Key.From] || e.Drift() == backend.Orphan
			}))...)
			return nil
		})
	})
	return drifted, err
}
