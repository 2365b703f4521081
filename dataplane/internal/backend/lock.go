package backend

import (
	"context"
	"iter"

	"golang.org/x/sync/semaphore"
)

// Lock guards a Backend. It is given out in the order in which it was asked for, so
// a change waits for at most one step of each reader.
type Lock struct{ turn *semaphore.Weighted }

func NewLock() Lock { return Lock{semaphore.NewWeighted(1)} }

// Acquire fails only if ctx has ended.
func (l Lock) Acquire(ctx context.Context) error { return l.turn.Acquire(ctx, 1) }

func (l Lock) Release() { l.turn.Release(1) }

// Do calls f with the lock held.
func (l Lock) Do(ctx context.Context, f func() error) error {
	if err := l.Acquire(ctx); err != nil {
		return err
	}
	defer l.Release()
	return f()
}

// Each visits items with the lock held, and lets others have it after each one. items may
// range over a map that they change: Go then visits once each key that is there throughout.
func Each[T any](ctx context.Context, lock Lock, items iter.Seq[T], visit func(T) error) error {
	if err := lock.Acquire(ctx); err != nil {
		return err
	}
	for item := range items {
		err := visit(item)
		lock.Release()
		if err == nil {
			err = lock.Acquire(ctx)
		}
		if err != nil {
			return err
		}
	}
	lock.Release()
	return nil
}
