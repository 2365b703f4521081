package store

import (
	"maps"
	"net/netip"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

func slice(name string, version uint64, address string) Row[objects.Slice] {
	return Row[objects.Slice]{&objects.Slice{
		Name: state.NewName("a", name), Service: "a/web", Endpoints: []objects.Endpoint{{Addr: netip.MustParseAddr(address)}},
	}, version}
}

func put(s *Store, row Row[objects.Slice]) { s.SliceTable.Put(row.Object.Name, row, time.Time{}) }

func remove(s *Store, name state.Name, version uint64) {
	s.SliceTable.Put(name, Row[objects.Slice]{Version: version}, time.Time{})
}

func listedStore(t *testing.T) *Store {
	s := New()
	for _, markListed := range []func(uint64){s.ServiceTable.MarkListed, s.SliceTable.MarkListed, s.NodeTable.MarkListed, s.CIDRTable.MarkListed} {
		if len(s.Changed()) != 0 {
			t.Fatal("a batch was offered before every kind had been listed")
		}
		markListed(1)
	}
	<-s.Changed()
	s.Take()
	s.Done()
	return s
}

func TestVersionsTellChangesFromProgress(t *testing.T) {
	s := listedStore(t)
	put(s, slice("one", 5, "10.0.0.1"))
	put(s, slice("one", 6, "10.0.0.1")) // an edit of nothing in use
	<-s.Changed()
	if batch := s.Take(); len(batch.Slices) != 1 || batch.Versions.Slices != 5 {
		t.Errorf("got %+v, want one slice at the version that changed it", batch)
	}
	if reached, _ := s.Progress(); reached.Slices >= 5 {
		t.Errorf("progress is %d before the reader has acted", reached.Slices)
	}
	s.Done()
	s.SliceTable.Advance(9)
	if reached, _ := s.Progress(); reached.Slices != 9 || len(s.Changed()) != 0 {
		t.Errorf("after a bookmark, progress is %d with %d batches waiting", reached.Slices, len(s.Changed()))
	}
}

func TestAListingThatGoesBackInTimeIsBelieved(t *testing.T) {
	s := listedStore(t)
	put(s, slice("new", 50, "10.0.0.1"))
	s.Take()
	s.SliceTable.Replace(map[state.Name]Row[objects.Slice]{"a/old": slice("old", 7, "10.0.0.2")}, 10)
	batch := s.Take()
	if gone, listed := batch.Slices["a/new"]; gone != nil || !listed || batch.Slices["a/old"] == nil || batch.Versions.Slices != 10 {
		t.Errorf("got %+v", batch)
	}
}

func TestAListingBesideAWatchUndoesNothing(t *testing.T) {
	s := listedStore(t)
	expect := func(when, want string) {
		t.Helper()
		if _, got := s.ServiceAndSlices("a/web"); len(got) != 1 || got[0].Endpoints[0].Addr.String() != want {
			t.Errorf("%s: want one slice with %s", when, want)
		}
	}
	put(s, slice("one", 20, "10.0.0.2"))
	s.SliceTable.Refresh(map[state.Name]Row[objects.Slice]{"a/one": slice("one", 5, "10.0.0.1")}, 10)
	expect("after an older listing", "10.0.0.2")
	s.SliceTable.Refresh(map[state.Name]Row[objects.Slice]{"a/two": slice("two", 25, "10.0.0.3")}, 30)
	put(s, slice("one", 21, "10.0.0.4"))
	expect("after a newer listing, and an event from before it", "10.0.0.3")
}

func TestAConsistentReadIsObservedOnlyWithItsDeletions(t *testing.T) {
	s := listedStore(t)
	put(s, slice("one", 5, "10.0.0.1"))
	put(s, slice("two", 6, "10.0.0.2"))
	read := ConsistentRead{Service: "a/web", SliceVersions: map[state.Name]uint64{"a/one": 7}, ReadAt: state.Versions{Services: 20, Slices: 20}}
	for _, step := range []struct {
		what string
		do   func()
		want bool
	}{
		{"at first", func() {}, false},
		{"after the edit", func() { put(s, slice("one", 7, "10.0.0.1")) }, false},
		{"after the deletion", func() { remove(s, "a/two", 8) }, true},
		{"after a later slice", func() { put(s, slice("three", 21, "10.0.0.3")) }, true},
	} {
		if step.do(); s.observed(read) != step.want {
			t.Errorf("%s: got %t", step.what, !step.want)
		}
	}
}

func TestASliceThatCameAndWentBeforeAConsistentReadIsNeverServed(t *testing.T) {
	s := listedStore(t)
	if !s.observed(ConsistentRead{Service: "a/web", ReadAt: state.Versions{Services: 20, Slices: 20}}) {
		t.Fatal("an empty store has not observed a read that found nothing")
	}
	put(s, slice("brief", 10, "10.0.0.1"))
	if batch := s.Take(); len(batch.Slices) != 0 {
		t.Errorf("a lagging watch brought back %v", batch.Slices)
	}
	remove(s, "a/brief", 11)
	put(s, slice("later", 21, "10.0.0.2"))
	if batch := s.Take(); len(batch.Slices) != 1 || batch.Slices["a/later"] == nil {
		t.Errorf("after the read: got %v", batch.Slices)
	}
}

func TestASliceIsListedOnlyUnderItsCurrentService(t *testing.T) {
	s := listedStore(t)
	expect := func(when string, web, other int) {
		t.Helper()
		_, ofWeb := s.ServiceAndSlices("a/web")
		_, ofOther := s.ServiceAndSlices("a/other")
		if len(ofWeb) != web || len(ofOther) != other {
			t.Errorf("%s: the Services have %d and %d slices, want %d and %d", when, len(ofWeb), len(ofOther), web, other)
		}
	}
	put(s, slice("one", 5, "10.0.0.1"))
	put(s, slice("two", 6, "10.0.0.2"))
	put(s, slice("two", 7, "10.0.0.3"))
	expect("at first", 2, 0)
	moved := slice("two", 8, "10.0.0.3")
	moved.Object.Service = "a/other"
	put(s, moved)
	expect("after a new label", 1, 1)
	remove(s, "a/one", 9)
	expect("after a deletion", 0, 1)
}

func TestABatchSaysWhenEachEndpointTurnedUnready(t *testing.T) {
	s, one, two := listedStore(t), netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
	row := func(version uint64, oneReady, twoReady bool) Row[objects.Slice] {
		return Row[objects.Slice]{&objects.Slice{Name: "a/s", Endpoints: []objects.Endpoint{{Addr: one, Ready: oneReady}, {Addr: two, Ready: twoReady}}}, version}
	}
	put(s, row(2, true, true))
	put(s, row(3, false, true))
	put(s, row(4, false, false))
	if got := s.Take().Flips["a/s"]; !maps.Equal(got, objects.Flips{one: 3, two: 4}) {
		t.Errorf("three events in one batch gave %v", got)
	}
	s.SliceTable.Replace(map[state.Name]Row[objects.Slice]{"a/s": row(5, true, false)}, 5)
	put(s, row(6, true, true))
	if got := s.Take().Flips["a/s"]; !maps.Equal(got, objects.Flips{two: 6}) {
		t.Errorf("a listing and an event gave %v", got)
	}
}
