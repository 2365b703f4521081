package lab

import (
	"context"
	"fmt"
	"time"
)

// Poll calls try until it returns nil, at once and then ever more slowly, so
// that a long wait takes little from what it waits for. When ctx ends first, it
// returns try's last error.
func Poll(ctx context.Context, try func() error) error {
	began := time.Now()
	for pause := time.Millisecond; ; pause = min(2*pause, max(100*time.Millisecond, time.Since(began)/30)) {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w (%w)", err, context.Cause(ctx))
		case <-time.After(pause):
		}
	}
}
