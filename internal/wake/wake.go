// Package wake lets one goroutine tell another that there is work, without waiting for it.
package wake

// Signal merges the wake-ups that its receiver has not yet seen.
type Signal chan struct{}

// New returns a Signal that is not raised.
func New() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
