package ipvs

import (
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/ipvs/ipset"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// model is what the kernel should hold. It never touches the kernel.
type model struct {
	node backend.Node
	// otherAddrs are the addresses of the node's other links.
	otherAddrs set[netip.Addr]

	// frontends are as Services claim them, so a NodePort has no address yet.
	frontends map[state.Socket]*server
	servers   map[state.Socket]*server
	// dirty are the sockets at which the kernel may differ from servers.
	dirty   set[state.Socket]
	detours map[state.Socket]detour

	// users names a Service once for each time that it needs an entry.
	users map[member][]state.Name
	sets  [roleCount]backend.Ledger[ipset.Entry, struct{}]
	bound backend.Ledger[netip.Addr, struct{}]
}

func newModel() *model {
	return &model{
		frontends: map[state.Socket]*server{}, servers: map[state.Socket]*server{},
		dirty: set[state.Socket]{}, detours: map[state.Socket]detour{}, users: map[member][]state.Name{},
	}
}

// stage applies changes, and reports whether the iptables rules depend on them.
func (m *model) stage(node backend.Node, changes []backend.Change) (rulesChanged bool) {
	before := m.node
	m.node = node
	// Every old claim goes first, since a frontend may pass between Services.
	var touched []state.Socket
	for _, change := range changes {
		for frontend := range serversOf(before, change.Old) {
			delete(m.frontends, frontend)
			touched = appendSockets(touched, before, frontend)
		}
	}
	for _, change := range changes {
		for frontend, s := range serversOf(node, change.New) {
			m.frontends[frontend] = s
			touched = appendSockets(touched, node, frontend)
		}
		m.use(change.Name(), membersOf(node, change.New))
		m.release(change.Name(), membersOf(before, change.Old))
	}
	rulesChanged = node.Pods != before.Pods || !node.Drain.Equal(before.Drain)
	for _, socket := range touched {
		if old, next := m.servers[socket], m.serverFor(socket); old != next {
			m.replace(socket, old, next)
			rulesChanged = m.setDetour(socket, next) || rulesChanged
		}
	}
	return rulesChanged
}

// appendSockets adds the sockets at which a frontend is served.
func appendSockets(sockets []state.Socket, node backend.Node, frontend state.Socket) []state.Socket {
	if !frontend.Addr.IsUnspecified() {
		return append(sockets, frontend)
	}
	for _, addr := range node.NodePortAddrs {
		sockets = append(sockets, state.Socket{Addr: addr, Protocol: frontend.Protocol, Port: frontend.Port})
	}
	return sockets
}

// serverFor returns the server for a socket, or nil. As in the other modes, a
// frontend that names the address beats a NodePort with the same number.
func (m *model) serverFor(socket state.Socket) *server {
	if s := m.frontends[socket]; s != nil || !slices.Contains(m.node.NodePortAddrs, socket.Addr) {
		return s
	}
	socket.Addr = state.FamilyOf(socket.Addr).Unspecified()
	return m.frontends[socket]
}

func (m *model) replace(socket state.Socket, old, next *server) {
	if next != nil {
		m.servers[socket] = next
		m.use(next.service.Name, next.members(socket))
	} else {
		delete(m.servers, socket)
	}
	if old != nil {
		m.release(old.service.Name, old.members(socket))
	}
	if old == nil || next == nil || old.service.Affinity != next.service.Affinity || !old.targets().Equal(next.targets()) {
		m.dirty.add(socket)
	}
}

func (m *model) setDetour(socket state.Socket, s *server) (changed bool) {
	old, had := m.detours[socket]
	next, has := s.detour(socket)
	if !has {
		delete(m.detours, socket)
		return had
	}
	m.detours[socket] = next
	return next != old
}

func (m *model) use(service state.Name, members []member) {
	for _, key := range members {
		m.users[key] = append(m.users[key], service)
		if len(m.users[key]) == 1 {
			m.updateLedgers(key)
		}
	}
}

func (m *model) release(service state.Name, members []member) {
	for _, key := range members {
		if users := m.users[key]; len(users) > 1 {
			i := slices.Index(users, service)
			m.users[key] = slices.Delete(users, i, i+1)
		} else {
			delete(m.users, key)
			m.updateLedgers(key)
		}
	}
}

// updateLedgers marks an ipset entry as wanted for as long as a Service uses it.
func (m *model) updateLedgers(key member) {
	wanted := len(m.users[key]) > 0
	if key.role == ownAddresses {
		wanted = wanted && !m.otherAddrs.has(key.entry.Addr)
		want(&m.bound, key.entry.Addr, wanted)
	}
	want(&m.sets[key.role], key.entry, wanted)
}

func want[K comparable](ledger *backend.Ledger[K, struct{}], key K, wanted bool) {
	if wanted {
		ledger.Set(key, struct{}{})
	} else {
		ledger.Delete(key)
	}
}

// setOtherAddrs takes the addresses of the node's other links. While another link
// holds an address, we neither bind it nor reject packets to its other ports.
func (m *model) setOtherAddrs(otherAddrs set[netip.Addr]) {
	before := m.otherAddrs
	m.otherAddrs = otherAddrs
	for _, addrs := range [...]set[netip.Addr]{before, otherAddrs} {
		for addr := range addrs {
			m.updateLedgers(member{ownAddresses, addrEntry(addr)})
		}
	}
}

// usersOf returns the Services that need an entry, each once.
func (m *model) usersOf(key member) []state.Name {
	return slices.Compact(slices.Sorted(slices.Values(m.users[key])))
}
