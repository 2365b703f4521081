package store

import (
	"context"
	"maps"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// ConsistentRead is how one Service and its slices stood in etcd at one moment.
// Objects that are not proxied count as absent.
type ConsistentRead struct {
	Service        state.Name
	ServiceVersion uint64 // 0 if absent
	SliceVersions  map[state.Name]uint64
	ReadAt         state.Versions
}

// WaitObserved returns once the store has caught up with a read, and its reader has acted on that.
func (s *Store) WaitObserved(ctx context.Context, read ConsistentRead) error {
	if err := s.await(ctx, func() bool { return s.observed(read) }); err != nil {
		return err
	}
	return s.Drain(ctx)
}

// observed reports whether the tables have caught up with a read. If they have, it
// keeps a lagging watch from taking them back. It needs the lock.
func (s *Store) observed(r ConsistentRead) bool {
	if !s.ServiceTable.listed || !s.SliceTable.listed || !s.ServiceTable.observed(r.Service, r.ServiceVersion, r.ReadAt.Services) {
		return false
	}
	for name, version := range r.SliceVersions {
		if !s.SliceTable.observed(name, version, r.ReadAt.Slices) {
			return false
		}
	}
	for _, name := range s.SliceTable.owned[r.Service] {
		if !s.SliceTable.observed(name, r.SliceVersions[name], r.ReadAt.Slices) {
			return false
		}
	}
	s.ServiceTable.markVerified(r.Service, r.ReadAt.Services)
	s.SliceTable.markVerified(r.Service, r.ReadAt.Slices)
	return true
}

func (t *Table[K, V]) markVerified(service state.Name, version uint64) {
	t.verified[service] = max(t.verified[service], version)
	maps.DeleteFunc(t.verified, func(_ state.Name, version uint64) bool { return version <= t.seen })
}

// observed reports whether the table has caught up with an object that had a
// version, or 0 for being absent, at readAt. It looks at the object's own row
// because, without events, the table's version moves only about once a minute.
func (t *Table[K, V]) observed(key K, version, readAt uint64) bool {
	row, present := t.rows[key]
	if version == 0 {
		return t.seen >= readAt || !present
	}
	return t.seen >= readAt || (present && row.Version >= version)
}
