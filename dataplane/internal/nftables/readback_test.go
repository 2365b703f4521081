package nftables

import (
	"bytes"
	"encoding/binary"
	"reflect"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// encodeElement returns the attributes of the one element that write adds. The
// kernel dumps an element in the same form.
func encodeElement(family state.Family, write func(*writer)) nfnetlink.Attrs {
	w := writer{Batch: new(nfnetlink.Conn).NewBatch(), table: tableName, family: family}
	write(&w)
	item, _ := w.Attrs()[2*nfnetlink.HeaderSize:].Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Cut()
	return item
}

func decodeElement(in *set, items ...nfnetlink.Attrs) listing {
	found := listing{members: map[key]value{}, lists: map[key][]filledSlot{}}
	for _, item := range items {
		found.add(in, item)
	}
	return found
}

// eachExample visits the elements of generated Services, with what each must read as.
func eachExample(visit func(in *set, item nfnetlink.Attrs, want listing)) {
	for _, family := range state.Families {
		g, m := backendtest.NewGenerator(1, family), newModel(backendtest.Settings(family))
		m.stage(g.Node(), backendtest.Created(g.Services()...))
		for name := range m.services {
			objs := m.version(name).objects()
			for _, e := range objs.members {
				want := decodeElement(e.set)
				want.members[e.key] = e.value
				visit(e.set, encodeElement(family, func(w *writer) { w.putElement(e.element, "", e.value, false) }), want)
			}
			for _, l := range objs.lists {
				want, f := decodeElement(l.set), filledSlot{3, l.endpoints.At(0)}
				want.lists[l.key] = []filledSlot{f}
				visit(l.set, encodeElement(family, func(w *writer) { w.putElement(l.element, numberKey(f.slot), endpointValue(f.endpoint), false) }), want)
			}
		}
	}
}

func TestElementsAreDecodedAsTheyWereEncoded(t *testing.T) {
	eachExample(func(in *set, item nfnetlink.Attrs, want listing) {
		if found := decodeElement(in, item); !reflect.DeepEqual(found, want) {
			t.Errorf("%x in %s was read as %+v", []byte(item), in, found)
		}
	})
}

func TestAMemberThatComesTwiceIsNoticed(t *testing.T) {
	item := encodeElement(state.IPv4, func(w *writer) { w.putElement(element{clusterIPs, "\x0a\x60\x00\x01"}, "", "", false) })
	if decodeElement(clusterIPs, item).repeats || !decodeElement(clusterIPs, item, item).repeats {
		t.Error("a true dump and one that was cut by a resize cannot be told apart")
	}
}

// Any element can be described, and is read such that deleting it names the kernel's own key.
func FuzzElement(f *testing.F) {
	seeded := map[*set]bool{}
	eachExample(func(in *set, item nfnetlink.Attrs, _ listing) {
		if !seeded[in] {
			seeded[in] = true
			f.Add(uint8(slices.Index(sets, in)), []byte(item))
		}
	})
	f.Fuzz(func(t *testing.T, setNumber uint8, item []byte) {
		in := sets[int(setNumber)%len(sets)]
		found := decodeElement(in, slices.Clip(item))
		var description string
		deletion := encodeElement(state.IPv4, func(w *writer) {
			remove := func(e element, slot key) {
				description += object{element: e}.describe(state.IPv4)
				w.deleteElement(e, slot)
			}
			for k := range found.members {
				remove(element{in, k}, "")
			}
			for k, slots := range found.lists {
				remove(element{in, k}, numberKey(slots[0].slot))
			}
		})
		key := func(item nfnetlink.Attrs) []byte { return item.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE) }
		if len(item) < elementRoom && !bytes.Equal(key(deletion), key(item)) {
			t.Errorf("%s has the key %x, and would be deleted as %x", description, key(item), key(deletion))
		}
	})
}

// Any rules can be read, and those that pass for ours have our timeout.
func FuzzRule(f *testing.F) {
	render := func(timeout time.Duration) nfnetlink.Attrs {
		return (&rules{}).of(kindOf(addressClass.usual, 1, timeout).chains()[2])
	}
	f.Add([]byte(render(time.Hour)))
	f.Add([]byte(render(time.Minute)))
	f.Fuzz(func(t *testing.T, listed []byte) {
		theirs := nfnetlink.Attrs(slices.Clip(listed))
		first, _ := theirs.Cut()
		parseAffinityRule(first)
		if sameRules(render(time.Hour), theirs) && !bytes.Contains(theirs, binary.BigEndian.AppendUint64(nil, 3_600_000)) {
			t.Error("rules with another timeout pass for ours")
		}
	})
}
