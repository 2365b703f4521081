package view

import (
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// selectAfresh returns all of a Service's entries, and renews its index.
func (s *service) selectAfresh(header state.Record, used []*objects.Slice) map[LayerID]*state.Entry {
	pools := gather(s.object, used)
	censuses := make([]census, len(pools))
	for i, p := range pools {
		censuses[i] = p.census()
	}
	s.index = newIndex(used, censuses)
	selected := selectEndpoints(pools, censuses)
	entries := make(map[LayerID]*state.Entry, len(selected)+1)
	entries[ClusterLayer] = state.NewEntry(s.object.Name, header, selected[ClusterLayer])
	delete(selected, ClusterLayer)
	for layer, records := range selected {
		entries[layer] = state.NewEntry(s.object.Name, "", records)
	}
	return entries
}

// replaceEntries gives a Service these entries and no others.
func (s *service) replaceEntries(name state.Name, entries map[LayerID]*state.Entry, out *Outcome) {
	for layer, entry := range entries {
		if old := s.entries[layer]; old.Digest() == entry.Digest() {
			entries[layer] = old // the feed holds that copy
		} else {
			out.Edits = append(out.Edits, Edit{layer, name, entry})
		}
	}
	for layer := range s.entries {
		if entries[layer] == nil {
			out.Edits = append(out.Edits, Edit{layer, name, nil})
		}
	}
	s.entries = entries
}

// editEntries brings an indexed Service up to date. It changes no entry if it reports false.
func (s *service) editEntries(header state.Record, used []*objects.Slice, out *Outcome) bool {
	before, after, ok := s.index.follow(s.object, used)
	if !ok {
		return false
	}
	layers := map[LayerID]state.Record{} // with the header of each
	for _, selected := range [...]selection{before, after} {
		for layer := range selected {
			layers[layer] = ""
		}
	}
	layers[ClusterLayer] = header
	var edits []Edit
	for layer, header := range layers {
		removed, added := sorted.Of(before[layer]...).Diff(sorted.Of(after[layer]...))
		entry, err := s.entries[layer].Edit(s.object.Name, header, removed, added)
		if err != nil {
			return false
		}
		if entry.Digest() != s.entries[layer].Digest() {
			edits = append(edits, Edit{layer, s.object.Name, entry})
		}
	}
	for _, edit := range edits {
		if s.entries[edit.Layer] = edit.Entry; edit.Entry == nil {
			delete(s.entries, edit.Layer)
		}
	}
	out.Edits = append(out.Edits, edits...)
	return true
}
