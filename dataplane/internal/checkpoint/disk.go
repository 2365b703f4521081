package checkpoint

import (
	"errors"
	"sync/atomic"
	"time"
)

const (
	// markerTimeout is the longest that an update waits for the disk.
	markerTimeout = 500 * time.Millisecond
	// diskTimeout bounds all other waits, and so the delay of a start or a stop.
	diskTimeout = 10 * time.Second
)

var errDiskHangs = errors.New("the state folder's disk does not answer")

// diskIO runs operations on a disk, one at a time. A system call cannot be
// cancelled, so one that hangs is left behind in a goroutine.
type diskIO struct{ busy atomic.Bool }

// do returns errDiskHangs when the time is up, or at once while an earlier operation
// still hangs. The caller must then not read what the operation writes.
func (d *diskIO) do(timeout time.Duration, operation func() error) error {
	if d.busy.Swap(true) {
		return errDiskHangs
	}
	done := make(chan error, 1)
	go func() {
		err := operation()
		d.busy.Store(false)
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(timeout):
		return errDiskHangs
	}
}
