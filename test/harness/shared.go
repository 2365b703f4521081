package harness

import (
	"context"
	"maps"
	"slices"
	"sync"
	"testing"
)

// MaxShared is how many tests can hold a cluster from [Shared] at once. More wait.
const MaxShared = 4

var (
	leases = make(chan struct{}, MaxShared)

	idleMu sync.Mutex
	idle   []*base
)

// Shared is like [New], but spares the start of an API server and a control
// plane by reusing those of a finished test with equal options. The test has
// them to itself while it runs, and must leave them working.
func Shared(t testing.TB, options Options) *Cluster {
	t.Helper()
	leases <- struct{}{}
	t.Cleanup(func() { <-leases })
	b, err := takeIdle(options.withDefaults())
	Must(t, err)

	var c *Cluster
	t.Cleanup(func() {
		if t.Failed() { // it may have broken them
			Must(t, b.Lab.Close())
			return
		}
		Must(t, b.Store.Delete(context.Background(), slices.Collect(maps.Values(c.applied))...))
		idleMu.Lock()
		defer idleMu.Unlock()
		idle = append(idle, b)
	})
	c = b.bind(t)
	return c
}

func takeIdle(options Options) (*base, error) {
	idleMu.Lock()
	i := slices.IndexFunc(idle, func(b *base) bool { return b.Options == options })
	if i < 0 {
		idleMu.Unlock()
		return newBase(options)
	}
	defer idleMu.Unlock()
	b := idle[i]
	idle = slices.Delete(idle, i, i+1)
	return b, nil
}
