package view

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// indexFrom is the number of endpoints from which a Service has an index.
const indexFrom = 200

// index lets a change of a large Service cost what changed. Whether an endpoint is
// selected depends only on its other copies, on the endpoints of its node, and on its
// pool's census. So the usual selection is run on just those, before and after.
type index struct {
	slices   []*objects.Slice // as they were last selected from
	censuses []census
	addressIndex
}

// newIndex returns nil for a small Service.
func newIndex(sorted []*objects.Slice, censuses []census) *index {
	count := 0
	for _, slice := range sorted {
		count += len(slice.Endpoints)
	}
	if count < indexFrom {
		return nil
	}
	x := &index{slices.Clone(sorted), censuses, newAddressIndex(count)}
	for _, slice := range sorted {
		x.replace(nil, slice)
	}
	return x
}

// endpointCopy is an endpoint in one slice.
type endpointCopy struct {
	slice state.Name
	*objects.Endpoint
}

func removeOne[K, V comparable](lists map[K][]V, key K, value V) {
	i := slices.Index(lists[key], value)
	if lists[key] = slices.Delete(lists[key], i, i+1); len(lists[key]) == 0 {
		delete(lists, key)
	}
}

// follow moves the index to a Service's new slices. It returns the records of the
// endpoints that this may affect, as they were and as they are. If it reports
// false, the change affects them all, and the index is of no more use.
func (x *index) follow(service *objects.Service, sorted []*objects.Slice) (before, after selection, ok bool) {
	removed, added := changedCopies(x.slices, sorted)
	affected := x.affected(slices.Concat(removed, added))
	oldPools := gather(service, x.only(affected))
	for _, c := range removed {
		x.remove(c)
	}
	for _, c := range added {
		x.add(c)
	}
	x.slices = append(x.slices[:0], sorted...)
	pools := gather(service, x.only(affected))
	for i, old := range x.censuses {
		if x.censuses[i] = old.replace(oldPools[i].census(), pools[i].census()); x.censuses[i].policy() != old.policy() {
			return nil, nil, false
		}
	}
	return selectEndpoints(oldPools, x.censuses), selectEndpoints(pools, x.censuses), true
}

// replace returns the census after a part of what it counts has changed.
func (c census) replace(old, next census) census {
	return census{
		c.ready - old.ready + next.ready,
		c.withoutZoneHints - old.withoutZoneHints + next.withoutZoneHints,
		c.withoutNodeHints - old.withoutNodeHints + next.withoutNodeHints,
	}
}

// affected returns the addresses of some copies, and all others on the nodes of any of their copies.
func (x *index) affected(changed []endpointCopy) map[netip.Addr]bool {
	addrs, nodes := map[netip.Addr]bool{}, map[string]bool{}
	for _, c := range changed {
		addrs[c.Addr], nodes[c.Node] = true, true
	}
	for _, slice := range x.only(addrs) {
		for _, e := range slice.Endpoints {
			nodes[e.Node] = true
		}
	}
	for node := range nodes {
		for _, addr := range x.onNode[node] {
			addrs[addr] = true
		}
	}
	return addrs
}

// only returns the slices, sorted, with nothing but the endpoints that have some addresses.
func (x *index) only(addrs map[netip.Addr]bool) []*objects.Slice {
	parts := map[state.Name]*objects.Slice{}
	for addr := range addrs {
		for _, name := range slices.Compact(slices.Sorted(slices.Values(x.slicesWith[addr]))) {
			whole := findSlice(x.slices, name)
			if parts[name] == nil {
				parts[name] = &objects.Slice{Name: name, Family: whole.Family, Ports: whole.Ports}
			}
			for i := range whole.Endpoints {
				if whole.Endpoints[i].Addr == addr {
					parts[name].Endpoints = append(parts[name].Endpoints, whole.Endpoints[i])
				}
			}
		}
	}
	return slices.SortedFunc(maps.Values(parts), func(a, b *objects.Slice) int { return cmp.Compare(a.Name, b.Name) })
}

func byName(s *objects.Slice, name state.Name) int { return cmp.Compare(s.Name, name) }

func findSlice(sorted []*objects.Slice, name state.Name) *objects.Slice {
	i, _ := slices.BinarySearchFunc(sorted, name, byName)
	return sorted[i]
}

// changedCopies compares two sorted lists of slices.
func changedCopies(before, after []*objects.Slice) (removed, added []endpointCopy) {
	for len(before)+len(after) > 0 {
		old, next := &objects.Slice{}, &objects.Slice{}
		switch {
		case len(before) > 0 && len(after) > 0 && before[0].Name == after[0].Name:
			old, next, before, after = before[0], after[0], before[1:], after[1:]
		case len(after) == 0 || (len(before) > 0 && before[0].Name < after[0].Name):
			old, before = before[0], before[1:]
		default:
			next, after = after[0], after[1:]
		}
		if old != next {
			removed, added = append(removed, copiesNotIn(old, next)...), append(added, copiesNotIn(next, old)...)
		}
	}
	return removed, added
}

// copiesNotIn returns the copies of each address that another version of the slice does not list alike.
func copiesNotIn(slice, other *objects.Slice) (differing []endpointCopy) {
	theirs := copiesByAddr(other)
	if slice.Family != other.Family || !slices.Equal(slice.Ports, other.Ports) {
		theirs = nil
	}
	for addr, ours := range copiesByAddr(slice) {
		if !slices.EqualFunc(ours, theirs[addr], func(a, b endpointCopy) bool { return a.Equal(b.Endpoint) }) {
			differing = append(differing, ours...)
		}
	}
	return differing
}

func copiesByAddr(slice *objects.Slice) map[netip.Addr][]endpointCopy {
	copies := make(map[netip.Addr][]endpointCopy, len(slice.Endpoints))
	for i := range slice.Endpoints {
		e := &slice.Endpoints[i]
		copies[e.Addr] = append(copies[e.Addr], endpointCopy{slice.Name, e})
	}
	return copies
}
