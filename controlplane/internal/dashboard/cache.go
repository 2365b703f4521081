package dashboard

import (
	"context"
	"sync"
	"time"
)

// cache shares one answer for a while, so that a room full of open pages costs the replicas no more than one.
type cache[T any] struct {
	mu     sync.Mutex
	latest *T
	taken  time.Time
}

func (c *cache[T]) get(ctx context.Context, life time.Duration, read func(context.Context) (*T, error)) (_ *T, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.latest == nil || time.Since(c.taken) >= life {
		// Others will be given the result, so this caller's leaving must not cut it short.
		c.latest, err = read(context.WithoutCancel(ctx))
		c.taken = time.Now()
	}
	return c.latest, err
}
