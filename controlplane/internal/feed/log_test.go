package feed

import (
	"sync"
	"testing"
)

func TestALogThatIsReadWhileItIsWrittenGivesOnlyLaterRevisions(t *testing.T) {
	const revisions, kept = 200_000, 4
	l := newLog(kept * overhead)
	var readers sync.WaitGroup
	for range 4 {
		readers.Go(func() {
			for seen := uint64(0); seen < revisions; {
				head := l.head.Load().number
				switch r := l.after(seen); {
				case r == nil && head > seen:
					t.Errorf("nothing follows %d, though %d was published", seen, head)
					return
				case r == nil:
				case r.number <= seen || (r.number > seen+1 && seen+1+kept > l.head.Load().number):
					t.Errorf("%d follows %d, with the head at %d", r.number, seen, l.head.Load().number)
					return
				default:
					seen = r.number
				}
			}
		})
	}
	for number := uint64(1); number <= revisions; number++ {
		l.append(&revision{number: number, size: overhead})
	}
	readers.Wait()
}
