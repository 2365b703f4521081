package nftables

import (
	"cmp"
	"maps"
	"net/netip"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// affinityID stands for an endpoint of a Service with session affinity. It is never zero.
//
// An ID lasts as long as its endpoint, even over restarts. An endpoint that comes
// back gets a new ID, so that it does not take back clients that have moved on.
type affinityID uint32

func (id affinityID) key(p state.Protocol) key { return protocolKey(p) + numberKey(id) }

// affinity is one Service's IDs and their slots. It is not changed once it is in use.
type affinity struct {
	ids   map[affinityTarget]affinityID
	slots map[pool][]affinityID
}

type affinityTarget struct {
	port     string
	protocol state.Protocol
	endpoint netip.AddrPort
}

// pool names one of a port's two sets of endpoints.
type pool struct {
	port  string
	local bool
}

func (r route) pool() pool { return pool{r.port.Name, r.local} }

func newAffinity() *affinity {
	return &affinity{map[affinityTarget]affinityID{}, map[pool][]affinityID{}}
}

// nextAffinity keeps what it can of last, which may be nil. It returns nil for a Service without affinity.
func (m *model) nextAffinity(last *affinity, service *state.Service) *affinity {
	if service == nil || service.Affinity == 0 {
		return nil
	}
	if last == nil {
		last = &affinity{}
	}
	next := newAffinity()
	for r := range routes(service) {
		if next.slots[r.pool()] != nil {
			continue
		}
		var ids []affinityID
		for endpoint := range r.endpoints().First(state.MaxAffinityEndpoints).All() {
			target := affinityTarget{r.port.Name, r.port.Protocol, endpoint}
			id := cmp.Or(next.ids[target], last.ids[target])
			if id == 0 {
				id = m.newAffinityID(target.protocol)
			}
			next.ids[target], ids = id, append(ids, id)
		}
		next.slots[r.pool()] = refill(last.slots[r.pool()], ids)
	}
	return next
}

func (m *model) newAffinityID(p state.Protocol) affinityID {
	for taken := &m.contents[affinityEndpoints].members; ; {
		m.lastAffinityID++
		if k := m.lastAffinityID.key(p); m.lastAffinityID != 0 && !taken.Want(k).Exists && !taken.Held(k).Exists {
			return m.lastAffinityID
		}
	}
}

// refill orders ids so that as many as possible keep their slots.
func refill(last, ids []affinityID) []affinityID {
	unplaced := make(map[affinityID]bool, len(ids))
	for _, id := range ids {
		unplaced[id] = true
	}
	slots := make([]affinityID, len(ids))
	for slot, id := range last[:min(len(last), len(ids))] {
		if unplaced[id] {
			slots[slot], unplaced[id] = id, false
		}
	}
	free := 0
	for _, id := range ids {
		for unplaced[id] {
			if slots[free] == 0 {
				slots[free], unplaced[id] = id, false
			}
			free++
		}
	}
	return slots
}

// adoptAffinity takes over the IDs of an earlier run, so that clients keep their endpoints.
// The model must already believe what the kernel holds. found may have more IDs for a Service.
func (m *model) adoptAffinity(found map[state.Name]*affinity) {
	held := func(s *set, k key) value { return m.contents[s].members.Held(k).Value }
	for name := range m.affinities {
		theirs := cmp.Or(found[name], newAffinity())
		for r := range routes(m.services[name]) {
			var ids []affinityID
			for {
				number := held(r.picker.affinitySlots, r.frontend+numberKey(uint32(len(ids))))
				if number == "" {
					break
				}
				_, id := key(number).cutNumber()
				ids = append(ids, affinityID(id))
				endpoint := held(affinityEndpoints, affinityID(id).key(r.port.Protocol)).endpoint()
				theirs.ids[affinityTarget{r.port.Name, r.port.Protocol, endpoint}] = affinityID(id)
			}
			if len(ids) > len(theirs.slots[r.pool()]) {
				theirs.slots[r.pool()] = ids
			}
		}
		without := m.version(name)
		without.affinity = nil
		m.replace([]transition{{m.version(name), without}})
		// An ID that another Service has would lead to that Service's endpoint.
		maps.DeleteFunc(theirs.ids, func(target affinityTarget, id affinityID) bool {
			return m.contents[affinityEndpoints].members.Want(id.key(target.protocol)).Exists
		})
		m.affinities[name] = m.nextAffinity(theirs, without.service)
		m.replace([]transition{{without, m.version(name)}})
	}
}
