package nftables

import (
	"bytes"
	"net/netip"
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

func decodeElement(family state.Family, in set, item nfnetlink.Attrs) listing {
	l := lister{model: &model{layout: layout{family: family}}}
	l.members, l.lists = map[element]string{}, map[element]placement{}
	collectors := map[element]*slotCollector{}
	l.readElement(in, item, collectors)
	for e, collector := range collectors {
		l.lists[e], _ = collector.placement()
	}
	return l.listing
}

// eachExample visits the elements of generated Services, with a test for what each must read as.
func eachExample(visit func(family state.Family, in set, item nfnetlink.Attrs, matches func(listing) bool)) {
	for _, family := range state.Families {
		g := backendtest.NewGenerator(1, family)
		for _, service := range g.Services() {
			objs := layout{family: family, node: g.Node()}.serviceObjects(service)
			for _, m := range objs.members {
				visit(family, m.set, encodeElement(family, func(w *writer) { w.addMember(m.element, m.text) }), func(found listing) bool {
					text, exists := found.members[m.element]
					return exists && text == m.text
				})
			}
			for _, l := range objs.lists {
				visit(family, l.set, encodeElement(family, func(w *writer) { w.addEndpoint(l.element, 3, l.endpoints[0]) }), func(found listing) bool {
					held := found.lists[l.element]
					return slices.Equal(held.endpoints, l.endpoints[:1]) && held.slots[0] == 3
				})
			}
		}
	}
}

func TestElementsAreDecodedAsTheyWereEncoded(t *testing.T) {
	eachExample(func(family state.Family, in set, item nfnetlink.Attrs, matches func(listing) bool) {
		if found := decodeElement(family, in, item); !matches(found) {
			t.Errorf("%x in %s was read as %+v", []byte(item), in, found)
		}
	})
}

// Any element is either foreign, or is read such that deleting it names the kernel's own key.
func FuzzElement(f *testing.F) {
	seeded := map[[2]int]bool{}
	eachExample(func(family state.Family, in set, item nfnetlink.Attrs, _ func(listing) bool) {
		if kind := [2]int{int(family), int(in)}; !seeded[kind] {
			seeded[kind] = true
			f.Add(uint8(family), uint8(in), []byte(item))
		}
	})
	f.Fuzz(func(t *testing.T, familyNumber, setNumber uint8, item []byte) {
		family, in := state.Families[familyNumber%2], set(setNumber)%setCount
		found := decodeElement(family, in, slices.Clip(item))
		if count := len(found.foreign) + len(found.members) + len(found.lists); count != 1 {
			t.Fatalf("one element was read as %d: %+v", count, found)
		}
		deletion := encodeElement(family, func(w *writer) {
			for _, e := range found.foreign {
				w.deleteForeign(e)
			}
			for e := range found.members {
				w.deleteElement(e, 0)
			}
			for e, held := range found.lists {
				w.deleteElement(e, held.slots[0])
			}
		})
		key := func(item nfnetlink.Attrs) []byte { return item.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE) }
		if in != affinity && len(item) < elementRoom && !bytes.Equal(key(deletion), key(item)) {
			t.Errorf("the key %x would be deleted as %x", key(item), key(deletion))
		}
	})
}

func affinityRule(endpoint netip.AddrPort, id uint32) nfnetlink.Attrs {
	r := rules{family: state.FamilyOf(endpoint.Addr())}
	r.rule().chance(1, 3).carries(state.TCP).setAffinity(id, time.Hour).sendTo(endpoint)
	return r.Attrs()
}

// Any rule can be read, and one that passes for ours has our endpoint and affinity ID.
func FuzzRule(f *testing.F) {
	const id = 77
	for _, family := range state.Families {
		f.Add(uint8(family), []byte(affinityRule(backendtest.SpareEndpoint(family, 0), id)))
		f.Add(uint8(family), []byte(affinityRule(backendtest.SpareEndpoint(family, 0), id+1)))
		f.Add(uint8(family), []byte(affinityRule(backendtest.SpareEndpoint(family, 1), id)))
	}
	f.Fuzz(func(t *testing.T, familyNumber uint8, listed []byte) {
		endpoint := backendtest.SpareEndpoint(state.Families[familyNumber%2], 0)
		theirs := nfnetlink.Attrs(slices.Clip(listed))
		first, _ := theirs.Cut()
		gotEndpoint, gotID := parseAffinityRule(first)
		if sameRules(affinityRule(endpoint, id), theirs) && (gotEndpoint != endpoint || gotID != id) {
			t.Errorf("a rule for %s with the ID %d passes for ours", gotEndpoint, gotID)
		}
	})
}
