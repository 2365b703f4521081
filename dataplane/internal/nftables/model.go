package nftables

import (
	"math/rand/v2"

	"github.com/zeebo/xxh3"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// model is what the table should hold, and what the kernel is believed to hold.
// It never touches the kernel.
type model struct {
	layout     *layout
	services   map[state.Name]*state.Service
	affinities map[state.Name]*affinity
	// oversized has the Services that cannot be written, and why.
	oversized backend.Refusal

	contents map[*set]*contents
	// digests has the same keys as chains.
	digests backend.Ledger[string, chainDigest]
	chains  map[string]chain
	// extraRefs counts the references to a member or a chain beyond the first.
	extraRefs map[object]int
	repairs   repairs

	lastAffinityID affinityID
	scratch        rules
}

// contents is the elements of one set.
type contents struct {
	members backend.Ledger[key, value]
	lists   map[key]*slotList
	// dirty has the lists in which the kernel may not hold the wanted endpoints.
	dirty map[key]*slotList
}

// chainDigest stands for a chain's rules, which are rendered again when needed.
// The zero value stands for rules that are not ours.
type chainDigest uint64

func digestOf(rules nfnetlink.Attrs) chainDigest { return chainDigest(xxh3.Hash(rules)) }

// slotList is one frontend's slots in one map of endpoints.
type slotList struct {
	want state.Endpoints
	held placement
}

func newModel(settings backend.Settings) *model {
	m := &model{
		layout:   &layout{family: settings.Family, masqueradeMark: settings.MasqueradeMark, masqueradeAll: settings.MasqueradeAll},
		services: map[state.Name]*state.Service{}, affinities: map[state.Name]*affinity{}, oversized: backend.Refusal{},
		contents: map[*set]*contents{}, chains: map[string]chain{}, extraRefs: map[object]int{},
		// The kernel may still hold clients under the IDs of an earlier run.
		lastAffinityID: affinityID(rand.Uint32()),
		scratch:        rules{family: settings.Family},
	}
	for _, s := range sets {
		m.contents[s] = &contents{lists: map[key]*slotList{}}
		m.contents[s].members.Forget()
	}
	m.acquire(m.layout.fixedObjects())
	m.acquire(m.layout.nodeObjects())
	return m
}

func (m *model) version(name state.Name) version {
	return version{&m.layout.node, m.services[name], m.affinities[name]}
}

// transition takes a Service from one version to another.
type transition struct{ from, to version }

func (m *model) stage(node backend.Node, changes []backend.Change) {
	transitions := make([]transition, len(changes))
	for i, change := range changes {
		transitions[i].from = m.version(change.Name())
	}
	if !node.Equal(m.layout.node) {
		old, next := m.layout.nodeObjects(), *m.layout
		m.releaseElements(old)
		m.releaseChains(old.chains)
		next.node = node
		m.layout = &next
		m.acquire(m.layout.nodeObjects())
	}
	for i, change := range changes {
		name := change.Name()
		putOrDelete(m.services, name, change.New)
		putOrDelete(m.affinities, name, m.nextAffinity(m.affinities[name], change.New))
		transitions[i].to = m.version(name)
		putOrDelete(m.oversized, name, transitions[i].to.firewall().check())
	}
	m.replace(transitions)
}

func putOrDelete[K, V comparable](m map[K]V, k K, v V) {
	if v == *new(V) {
		delete(m, k)
	} else {
		m[k] = v
	}
}

// replace releases the old elements first, because a frontend may pass between Services. It releases
// the old chains last, so that none is rendered again. An object that stays is not written again.
func (m *model) replace(transitions []transition) {
	var oldChains []chain
	for _, t := range transitions {
		old := t.from.beyond(t.to)
		m.releaseElements(old)
		oldChains = append(oldChains, old.chains...)
	}
	for _, t := range transitions {
		m.acquire(t.to.beyond(t.from))
	}
	m.releaseChains(oldChains)
}

func (m *model) acquire(objs objects) {
	for _, entry := range objs.members {
		if members := &m.contents[entry.set].members; members.Want(entry.key).Exists {
			m.extraRefs[object{element: entry.element}]++
		} else {
			members.Set(entry.key, entry.value)
		}
	}
	for _, l := range objs.lists {
		m.contents[l.set].markDirty(l.key).want = l.endpoints
	}
	for _, c := range objs.chains {
		if _, exists := m.chains[c.name]; exists {
			m.extraRefs[object{chain: c.name}]++
		} else {
			m.chains[c.name] = c
			m.digests.Set(c.name, digestOf(m.scratch.of(c)))
		}
	}
}

func (m *model) releaseElements(objs objects) {
	for _, entry := range objs.members {
		if !m.dropRef(object{element: entry.element}) {
			m.contents[entry.set].members.Delete(entry.key)
		}
	}
	for _, l := range objs.lists {
		m.contents[l.set].markDirty(l.key).want = state.Endpoints{}
	}
}

func (m *model) releaseChains(chains []chain) {
	for _, c := range chains {
		if !m.dropRef(object{chain: c.name}) {
			delete(m.chains, c.name)
			m.digests.Delete(c.name)
		}
	}
}

// dropRef takes one reference from an object, and reports whether any remain.
func (m *model) dropRef(o object) (shared bool) {
	others := m.extraRefs[o]
	putOrDelete(m.extraRefs, o, max(others-1, 0))
	return others > 0
}

// list returns a copy of a frontend's list, which is empty if it has none.
func (c *contents) list(frontend key) slotList {
	if l := c.lists[frontend]; l != nil {
		return *l
	}
	return slotList{}
}

func (c *contents) markDirty(frontend key) *slotList {
	l := c.lists[frontend]
	if l == nil {
		l = &slotList{}
		c.lists[frontend] = l
	}
	if c.dirty == nil {
		c.dirty = map[key]*slotList{}
	}
	c.dirty[frontend] = l
	return l
}

// forget records that the kernel holds nothing of the set.
func (c *contents) forget() {
	c.members.Forget()
	for frontend := range c.lists {
		c.markDirty(frontend).held = placement{}
	}
}
