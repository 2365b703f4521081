package store

import (
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// The guard must know whether a Node or its endpoints turned unready first. A batch
// has only each object's last version, so these note that event by event.

func stampReadySince(current *objects.Node, next Row[objects.Node]) {
	if current != nil && current.Ready == next.Object.Ready {
		next.Object.ReadySince = current.ReadySince
	} else if next.Version != 0 {
		next.Object.ReadySince = next.Version
	}
}

func (s *Store) noteFlips(name state.Name, before *objects.Slice, next Row[objects.Slice], listed bool) {
	if listed {
		delete(s.flips, name)
		return
	}
	flips := s.flips[name]
	// Looking up only the unready endpoints of each version finds every flip, and they are few.
	note := func(unready, ready *objects.Slice) {
		for i := range unready.Endpoints {
			if e := &unready.Endpoints[i]; !e.Ready {
				if other := ready.Find(e.Addr, i); other != nil && other.Ready {
					if flips == nil {
						flips = objects.Flips{}
					}
					flips[e.Addr] = next.Version
				}
			}
		}
	}
	if before != nil && next.Object != nil {
		note(before, next.Object)
		note(next.Object, before)
	}
	s.flips[name] = flips
}
