package nftables

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// model is what the table should hold, and what the kernel is believed to hold.
// It never touches the kernel.
type model struct {
	layout   layout
	services map[state.Name]*state.Service

	members backend.Ledger[element, string]
	// digests has the same keys as chains.
	digests backend.Ledger[string, chainDigest]
	chains  map[string]chain
	lists   map[element]*slotList
	// dirty has the lists in which the kernel may not hold the wanted endpoints.
	dirty map[element]*slotList
	// extraRefs counts the references to a member or a chain beyond the first.
	extraRefs map[object]int
	repairs   repairs

	affinityIDs    map[state.Name]affinityIDs
	lastAffinityID uint32
	scratch        rules
}

// object is a chain, or else an element.
type object struct {
	chain string
	element
}

func (o object) String() string {
	if o.chain != "" {
		return "chain " + o.chain
	}
	return o.element.String()
}

// chainDigest stands for a chain's rules, which are rendered again when needed.
// The zero value stands for rules that are not ours.
type chainDigest struct {
	digest       uint64
	rules, bytes int
}

// slotList is one frontend's slots in one map of endpoints.
type slotList struct {
	want []netip.AddrPort
	held placement
}

func newModel(settings backend.Settings) *model {
	m := &model{
		layout:      layout{family: settings.Family, masqueradeMark: settings.MasqueradeMark, masqueradeAll: settings.MasqueradeAll},
		services:    map[state.Name]*state.Service{},
		chains:      map[string]chain{},
		lists:       map[element]*slotList{},
		extraRefs:   map[object]int{},
		affinityIDs: map[state.Name]affinityIDs{},
		// The kernel may still hold clients under the IDs of an earlier run.
		lastAffinityID: rand.Uint32(),
		scratch:        rules{family: settings.Family},
	}
	m.acquire(m.layout.fixedObjects())
	return m
}

// stage releases the old objects before it acquires the new ones, because a frontend
// may pass between Services. An object that is in both is not written again.
func (m *model) stage(node backend.Node, changes []backend.Change) {
	for _, change := range changes {
		if old := m.services[change.Name()]; old != nil {
			m.release(m.layout.serviceObjects(old))
		}
	}
	if !node.Equal(m.layout.node) {
		m.release(m.layout.fixedObjects())
		m.layout.node = node
		m.acquire(m.layout.fixedObjects())
	}
	for _, change := range changes {
		name := change.Name()
		if change.New == nil {
			delete(m.services, name)
			delete(m.affinityIDs, name)
			continue
		}
		m.services[name] = change.New
		objs := m.layout.serviceObjects(change.New)
		m.assignAffinityIDs(name, objs.affinityKeys)
		m.acquire(objs)
	}
}

func (m *model) acquire(objs objects) {
	for _, entry := range objs.members {
		if m.members.Want(entry.element).Exists {
			m.extraRefs[object{element: entry.element}]++
		} else {
			m.members.Set(entry.element, entry.text)
		}
	}
	for _, c := range objs.chains {
		if _, exists := m.chains[c.name]; exists {
			m.extraRefs[object{chain: c.name}]++
		} else {
			m.chains[c.name] = c
			m.updateDigest(c)
		}
	}
	for _, l := range objs.lists {
		m.markDirty(l.element).want = l.endpoints
	}
}

func (m *model) release(objs objects) {
	for _, entry := range objs.members {
		if !m.dropRef(object{element: entry.element}) {
			m.members.Delete(entry.element)
		}
	}
	for _, c := range objs.chains {
		if !m.dropRef(object{chain: c.name}) {
			delete(m.chains, c.name)
			m.digests.Delete(c.name)
		}
	}
	for _, l := range objs.lists {
		m.markDirty(l.element).want = nil
	}
}

// dropRef takes one reference from an object, and reports whether any remain.
func (m *model) dropRef(o object) (shared bool) {
	others := m.extraRefs[o]
	if others > 1 {
		m.extraRefs[o]--
	} else {
		delete(m.extraRefs, o)
	}
	return others > 0
}

func (m *model) markDirty(e element) *slotList {
	l := m.lists[e]
	if l == nil {
		l = &slotList{}
		m.lists[e] = l
	}
	if m.dirty == nil {
		m.dirty = map[element]*slotList{}
	}
	m.dirty[e] = l
	return l
}

func (m *model) assignAffinityIDs(service state.Name, affinityKeys []affinityKey) {
	if len(affinityKeys) == 0 {
		delete(m.affinityIDs, service)
		return
	}
	old, next := m.affinityIDs[service], make(affinityIDs, len(affinityKeys))
	for _, key := range affinityKeys {
		id, kept := old[key]
		if !kept {
			m.lastAffinityID++
			id = m.lastAffinityID
		}
		next[key] = id
	}
	m.affinityIDs[service] = next
}

func (m *model) updateDigest(c chain) {
	r := m.render(c, m.affinityIDs[c.affinityPort.service])
	m.digests.Set(c.name, chainDigest{xxh3.Hash(r.Attrs()), r.count, r.Len()})
}

// render returns rules that are valid until it is called again.
func (m *model) render(c chain, ids affinityIDs) *rules {
	m.scratch.Reset()
	m.scratch.count, m.scratch.affinityIDs = 0, ids
	c.render(&m.scratch)
	return &m.scratch
}

// eachUser calls visit for every object of every Service. It is slow, and is used
// only to find the Services that drift or an error affects.
func (m *model) eachUser(visit func(state.Name, object)) {
	for _, name := range slices.Sorted(maps.Keys(m.services)) {
		objs := m.layout.serviceObjects(m.services[name])
		for _, entry := range objs.members {
			visit(name, object{element: entry.element})
		}
		for _, l := range objs.lists {
			visit(name, object{element: l.element})
		}
		for _, c := range objs.chains {
			visit(name, object{chain: c.name})
		}
	}
}
