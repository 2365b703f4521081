package view

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const large state.Name = "a/large"

// largeService has a few slices whose endpoints collide all the time, and enough idle ones to be indexed.
type largeService struct {
	*rand.Rand
	objects.Batch
}

func newLargeService(seed uint64) largeService {
	idle := &objects.Slice{Name: "a/idle", Service: large, Ports: []objects.SlicePort{{Name: "dns", Protocol: state.UDP, Port: 53}}}
	for i := range indexFrom {
		idle.Endpoints = append(idle.Endpoints, objects.Endpoint{Addr: netip.AddrFrom4([4]byte{10, 1, 0, byte(i)}), Node: "far", Serving: true})
	}
	return largeService{rand.New(rand.NewPCG(seed, 0)), objects.Batch{
		Services: map[state.Name]*objects.Service{large: {Name: large, Spec: state.Spec{
			Ports:    []state.PortSpec{{Name: "dns", Protocol: state.UDP, Port: 53}, {Name: "http", Protocol: state.TCP, Port: 80}},
			Families: []state.Addresses{{ClusterIP: netip.MustParseAddr("10.96.0.1")}},
		}}},
		Slices: map[state.Name]*objects.Slice{idle.Name: idle},
	}}
}

func (l largeService) endpoint() objects.Endpoint {
	node := func() string { return []string{"", "one", "two", "three"}[l.IntN(4)] }
	e := objects.Endpoint{
		Addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(l.IntN(12))}), Node: node(),
		Ready: l.IntN(3) == 0, Serving: l.IntN(4) > 0, Terminating: l.IntN(2) == 0,
	}
	if l.IntN(8) > 0 {
		e.ForZones = []string{[]string{"east", "west"}[l.IntN(2)], "east"}[:1+l.IntN(2)]
	}
	if l.IntN(3) > 0 {
		e.ForNodes = []string{node()}
	}
	return e
}

// change edits, makes or deletes one or two slices.
func (l largeService) change() objects.Batch {
	changed := map[state.Name]*objects.Slice{}
	for range 1 + l.IntN(2) {
		name := state.Name(fmt.Sprint("a/slice-", l.IntN(4)))
		next := &objects.Slice{Name: name, Service: large, Ports: []objects.SlicePort{
			{Name: "dns", Protocol: state.UDP, Port: 53}, {Name: "http", Protocol: state.TCP, Port: uint16(80 + l.IntN(9)/8)},
		}}
		if old := l.Slices[name]; old != nil {
			next.Endpoints = slices.DeleteFunc(slices.Clone(old.Endpoints), func(objects.Endpoint) bool { return l.IntN(5) == 0 })
		}
		next.Endpoints = slices.Insert(next.Endpoints, l.IntN(len(next.Endpoints)+1), l.endpoint())
		if changed[name] = next; l.IntN(12) == 0 {
			changed[name] = nil
		}
	}
	maps.Copy(l.Slices, changed)
	return objects.Batch{Slices: changed}
}

func digestsOf(entries map[LayerID]*state.Entry) map[LayerID]state.Digest {
	digests := map[LayerID]state.Digest{}
	for layer, entry := range entries {
		if entry != nil {
			digests[layer] = entry.Digest()
		}
	}
	return digests
}

// The twins are a new view, which selects afresh, and Stack.Resolve, which remembers nothing.
func TestALargeServiceIsEditedToWhatAFreshStartGives(t *testing.T) {
	const seeds, steps = 20, 150
	edited := 0
	for seed := range uint64(seeds) {
		l, v, published := newLargeService(seed), New(Options{}), map[LayerID]*state.Entry{}
		resolvers := map[string]*state.Resolver{"one": state.NewResolver(state.IPv4), "two": state.NewResolver(state.IPv4)}
		v.Apply(l.Batch)
		maps.Copy(published, v.services[large].entries)
		for step := range steps {
			indexBefore := v.services[large].index
			for _, edit := range v.Apply(l.change()).Edits {
				published[edit.Layer] = edit.Entry
			}
			if v.services[large].index == indexBefore {
				edited++
			}
			fresh := New(Options{})
			fresh.Apply(l.Batch)
			if got, want := digestsOf(published), digestsOf(fresh.services[large].entries); !maps.Equal(got, want) {
				t.Fatalf("seed %d, step %d: the layers are %v, want %v", seed, step, got, want)
			}
			for node, resolver := range resolvers {
				if l.IntN(3) == 0 {
					continue // this node merges changes
				}
				stack := state.Stack{published[ClusterLayer], published[LayerID{state.Zone, "west"}], published[LayerID{state.Own, node}]}
				want, _ := stack.Resolve(state.IPv4)
				if got, err := resolver.Resolve(large, stack); err != nil || !got.Equal(want) {
					t.Fatalf("seed %d, step %d: node %s resolves %+v (%v), want %+v", seed, step, node, got, err, want)
				}
			}
		}
	}
	if edited < seeds*steps/2 || edited == seeds*steps {
		t.Errorf("%d of %d changes went through the index, want most but not all", edited, seeds*steps)
	}
}
