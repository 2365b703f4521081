package history

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// maxKeptEndpoints bounds one change. It is more than is shown, so that a slice's worth can be undone.
	maxKeptEndpoints = 100
	// In a Service of more slices, an endpoint that moves between them is taken to come and go.
	maxSearchedSlices = 10
)

// Batch is one batch of objects on its way to the nodes. Nearly all the work is
// left to Record, so that no change waits for the history.
type Batch struct {
	history  *History
	view     *view.View
	drafts   map[state.Name]*draft
	rezoned  map[string]string
	versions state.Versions // only of the kinds that have changed
	revision *revision
}

// draft is one Service before and after a batch.
type draft struct {
	before         *objects.Service
	removed, added []*objects.Slice
	edited         bool
}

// Prepare is called before the view takes a batch in.
func (h *History) Prepare(batch objects.Batch, v *view.View) *Batch {
	b := &Batch{history: h, view: v, drafts: map[state.Name]*draft{}, rezoned: map[string]string{}}
	for name := range batch.Services {
		b.draft(name)
		b.versions.Services = batch.Versions.Services
	}
	for name, next := range batch.Slices {
		if old := v.Slice(name); old != nil {
			b.draft(old.Service).removed = append(b.draft(old.Service).removed, old)
		}
		if next != nil {
			b.draft(next.Service).added = append(b.draft(next.Service).added, next)
		}
		b.versions.Slices = batch.Versions.Slices
	}
	for name, next := range batch.Nodes {
		if old := v.Node(name); old != nil && next != nil && old.Zone != next.Zone {
			b.rezoned[name] = next.Zone
		}
	}
	return b
}

func (b *Batch) draft(name state.Name) *draft {
	if b.drafts[name] == nil {
		b.drafts[name] = &draft{}
		b.drafts[name].before, _ = b.view.Service(name)
	}
	return b.drafts[name]
}

// Expect is called before the outcome is published, since an agent may report it at once.
func (b *Batch) Expect(outcome view.Outcome, number uint64) {
	for _, edit := range outcome.Edits {
		if edit.Name == state.Unnamed {
			continue
		}
		if b.revision == nil {
			b.revision = &revision{number: number, published: time.Now(), versions: b.versions, users: 1}
		}
		b.draft(edit.Name).edited = true
		b.revision.everyone = b.revision.everyone || edit.Layer == view.ClusterLayer
	}
	if b.revision != nil {
		b.history.mu.Lock()
		defer b.history.mu.Unlock()
		b.history.revisions.all = append(b.history.revisions.all, b.revision)
	}
}

// Record is called once the outcome has been published.
func (b *Batch) Record() {
	h, at := b.history, time.Now()
	if b.revision != nil {
		at = b.revision.published
	}
	for _, name := range slices.Sorted(maps.Keys(b.drafts)) {
		d := b.drafts[name]
		change := d.describe(b.view.Service(name))
		if change == nil {
			continue
		}
		change.Service = string(name)
		e := newEntry(at, &pb.HistoryEntry{Kind: &pb.HistoryEntry_Change{Change: change}})
		e.digest = xxh3.HashString(string(e.encoded)) | 1
		h.mu.Lock()
		if d.edited {
			e.revision = b.revision
			b.revision.users++
		}
		h.add(string(name), e)
		h.mu.Unlock()
	}
	for node, zone := range b.rezoned {
		h.recordNodeEvent(node, pb.NodeEvent_KIND_ZONE_CHANGED, zone)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.revisions.release(b.revision)
}

// describe returns nil if nothing has changed that people would know the Service by.
func (d *draft) describe(after *objects.Service, all []*objects.Slice) *pb.ServiceChange {
	change := &pb.ServiceChange{Kind: pb.ServiceChange_KIND_EDITED}
	switch {
	case after == nil && d.before == nil:
		return nil
	case after == nil:
		return &pb.ServiceChange{Kind: pb.ServiceChange_KIND_DELETED}
	case d.before == nil || d.before.UID != after.UID:
		// Its slices may have come before it.
		change.Kind, d.removed, d.added = pb.ServiceChange_KIND_CREATED, nil, all
	}
	if d.before != after {
		change.Fields = changedFields(d.before, after)
	}
	if change.GetKind() == pb.ServiceChange_KIND_EDITED && len(d.removed) > 0 && len(d.added) > 0 {
		change.Fields = appendField(change.Fields, "target ports", targetPorts(d.removed), targetPorts(d.added))
	}
	change.Endpoints, change.EndpointCount = changedEndpoints(d.removed, d.added, all)
	if change.GetKind() == pb.ServiceChange_KIND_EDITED && len(change.GetFields())+len(change.GetEndpoints()) == 0 {
		if !d.edited || len(d.added)+len(d.removed) > 0 {
			return nil
		}
		change.Fields = []*pb.FieldChange{{Name: "the addresses that it has won or lost"}}
	}
	change.WithoutEndpoints = !slices.ContainsFunc(all, (*objects.Slice).Usable)
	return change
}

// changedEndpoints returns some of those that differ, sorted, and their number.
func changedEndpoints(removed, added, all []*objects.Slice) (changes []*pb.EndpointChange, count uint32) {
	var old, next []objects.Endpoint
	if len(removed) == 1 && len(added) == 1 {
		old, next = withoutCommonEnds(removed[0].Endpoints, added[0].Endpoints)
	} else {
		old, next = endpointsOf(removed), endpointsOf(added)
	}
	pairs := map[netip.Addr][2]*objects.Endpoint{}
	for side, list := range [...][]objects.Endpoint{old, next} {
		for i := range list {
			pair := pairs[list[i].Addr]
			pair[side] = cmp.Or(pair[side], &list[i])
			pairs[list[i].Addr] = pair
		}
	}
	for _, slice := range all {
		if len(all) > maxSearchedSlices || slices.Contains(added, slice) {
			continue
		}
		for i := range slice.Endpoints {
			if e := &slice.Endpoints[i]; pairs[e.Addr] != [2]*objects.Endpoint{} {
				pairs[e.Addr] = [2]*objects.Endpoint{cmp.Or(pairs[e.Addr][0], e), cmp.Or(pairs[e.Addr][1], e)}
			}
		}
	}
	maps.DeleteFunc(pairs, func(_ netip.Addr, p [2]*objects.Endpoint) bool { return p[0] != nil && p[1] != nil && p[0].Equal(p[1]) })
	for _, addr := range slices.SortedFunc(maps.Keys(pairs), netip.Addr.Compare)[:min(len(pairs), maxKeptEndpoints)] {
		changes = append(changes, describeEndpoint(pairs[addr][0], pairs[addr][1]))
	}
	return changes, uint32(len(pairs))
}

func withoutCommonEnds(a, b []objects.Endpoint) (_, _ []objects.Endpoint) {
	for len(a) > 0 && len(b) > 0 && a[0].Equal(&b[0]) {
		a, b = a[1:], b[1:]
	}
	for len(a) > 0 && len(b) > 0 && a[len(a)-1].Equal(&b[len(b)-1]) {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	return a, b
}

func endpointsOf(all []*objects.Slice) (endpoints []objects.Endpoint) {
	for _, slice := range all {
		endpoints = append(endpoints, slice.Endpoints...)
	}
	return endpoints
}

// describeEndpoint takes nil for one of the two.
func describeEndpoint(before, after *objects.Endpoint) *pb.EndpointChange {
	e := cmp.Or(after, before)
	return &pb.EndpointChange{Address: e.Addr.String(), Node: e.Node, Pod: e.Pod, Before: condition(before), After: condition(after)}
}

func condition(e *objects.Endpoint) pb.EndpointCondition {
	switch {
	case e == nil:
		return pb.EndpointCondition_ENDPOINT_CONDITION_ABSENT
	case e.Ready:
		return pb.EndpointCondition_ENDPOINT_CONDITION_READY
	case e.Draining():
		return pb.EndpointCondition_ENDPOINT_CONDITION_TERMINATING
	case e.Terminating:
		return pb.EndpointCondition_ENDPOINT_CONDITION_STOPPING
	}
	return pb.EndpointCondition_ENDPOINT_CONDITION_UNREADY
}
