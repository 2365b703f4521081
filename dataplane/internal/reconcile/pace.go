package reconcile

import "time"

// Where a write costs the whole table, writing each change as it comes could take a
// whole core. So each write earns a pause of writeSpacing times what it took, up to
// maxWritePause. Quiet time is saved up to maxSavedTime, and is set against those pauses.
const (
	writeSpacing  = 6
	maxWritePause = time.Second
	maxSavedTime  = time.Second
)

// pacer says when the next write may begin.
type pacer struct{ next time.Time }

// charge records a write, and returns how long to pause after it.
func (p *pacer) charge(began, ended time.Time) time.Duration {
	if earliest := began.Add(-maxSavedTime); p.next.Before(earliest) {
		p.next = earliest
	}
	took := ended.Sub(began)
	p.next = p.next.Add(took + min(writeSpacing*took, maxWritePause))
	return p.next.Sub(ended)
}
