package state

import (
	"errors"
	"iter"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/sorted"
)

// Resolve lays the entries over one another. It returns nil if the Service
// does not exist in the family.
func (s Stack) Resolve(family Family) (*Service, error) {
	service, err := s.resolveHeader(family)
	if service == nil {
		return nil, err
	}
	found := newPortLists(service)
	for level, entry := range s {
		if err := found.add(Level(level), entry.Endpoints().All()); err != nil {
			return nil, err
		}
	}
	for i := range service.Ports {
		port, lists := &service.Ports[i], &found.ports[i]
		port.SelectedBy, port.LocalDraining = lists.narrowest(), lists.localDraining
		port.Cluster, port.Local = sorted.Of(lists.selected[port.SelectedBy]...), sorted.Of(lists.local...)
		port.Serving, port.Unplaced = sorted.Of(lists.serving...), sorted.Of(lists.unplaced...)
	}
	return service, nil
}

// resolveHeader is Resolve without the endpoints.
func (s Stack) resolveHeader(family Family) (*Service, error) {
	if s[Cluster].Header() == "" || s[Cluster].Name() == Unnamed {
		return nil, nil
	}
	spec, err := DecodeSpec(s[Cluster].Header())
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(spec.Families, func(a Addresses) bool { return FamilyOf(a.ClusterIP) == family })
	if i < 0 {
		return nil, nil
	}
	service := &Service{
		Name: s[Cluster].Name(), Addresses: spec.Families[i],
		InternalLocal: spec.InternalLocal, ExternalLocal: spec.ExternalLocal,
		Affinity: spec.Affinity, HealthCheckPort: spec.HealthCheckPort,
		Ports: make([]Port, len(spec.Ports)),
	}
	slices.SortFunc(spec.Conflicts, Socket.Compare)
	for i, portSpec := range spec.Ports {
		port := &service.Ports[i]
		port.Name, port.Protocol = portSpec.Name, portSpec.Protocol
		for frontend := range service.Frontends(portSpec) {
			if _, inConflict := slices.BinarySearchFunc(spec.Conflicts, frontend.Socket, Socket.Compare); !inConflict {
				port.Frontends = append(port.Frontends, frontend)
			}
		}
	}
	return service, nil
}

// portLists sorts endpoint records by the port and the list that they are for.
type portLists struct {
	service *Service
	byName  map[string]int
	ports   []lists
}

type lists struct {
	selected                 [len(Levels)][]netip.AddrPort
	local, serving, unplaced []netip.AddrPort
	localDraining            bool
}

func newPortLists(service *Service) portLists {
	p := portLists{service, make(map[string]int, len(service.Ports)), make([]lists, len(service.Ports))}
	for i, port := range service.Ports {
		p.byName[port.Name] = i
	}
	return p
}

func (p portLists) add(level Level, records iter.Seq[Record]) error {
	for record := range records {
		e, err := DecodeEndpoint(record)
		if err != nil {
			return err
		}
		if i, known := p.byName[e.PortName]; known && FamilyOf(e.Target.Addr()) == FamilyOf(p.service.ClusterIP) {
			p.ports[i].add(level, e, p.service.Ports[i].Protocol)
		}
	}
	return nil
}

func (l *lists) add(level Level, e Endpoint, protocol Protocol) {
	switch e.Role {
	case RoleLocal:
		l.local, l.localDraining = append(l.local, e.Target), e.Draining
		return
	case RoleCluster:
		l.selected[level] = append(l.selected[level], e.Target)
	case RoleStillServing:
	default:
		return
	}
	// The narrower layers choose among the cluster layer's endpoints, which has each once.
	if level == Cluster && protocol == UDP {
		l.serving = append(l.serving, e.Target)
	}
	if level == Cluster && e.Unplaced {
		l.unplaced = append(l.unplaced, e.Target)
	}
}

// narrowest returns the last layer that selects any endpoint.
func (l *lists) narrowest() Level {
	level := Own
	for level > Cluster && len(l.selected[level]) == 0 {
		level--
	}
	return level
}

// followFrom is the number of endpoint records from which a Resolver remembers a Service.
const followFrom = 200

// Resolver resolves Services in one family, again and again. It remembers the large
// ones, so that resolving one of those costs only the records that have changed.
type Resolver struct {
	family Family
	large  map[Name]resolution
}

type resolution struct {
	stack   Stack
	service *Service
}

func NewResolver(family Family) *Resolver { return &Resolver{family, map[Name]resolution{}} }

// Resolve gives what Stack.Resolve would. The caller may change the result, but not its endpoints.
func (r *Resolver) Resolve(name Name, stack Stack) (service *Service, err error) {
	if last, known := r.large[name]; known {
		service = last.follow(stack)
	}
	if service == nil {
		service, err = stack.Resolve(r.family)
	}
	if service != nil && stack[Cluster].Endpoints().Len() >= followFrom {
		r.large[name] = resolution{stack, service}
	} else {
		delete(r.large, name)
	}
	return service, err
}

// follow edits the endpoints of the last resolution. It returns nil if that is not enough.
func (last resolution) follow(stack Stack) *Service {
	if stack[Cluster].Header() != last.stack[Cluster].Header() {
		return nil
	}
	service, _ := stack.resolveHeader(FamilyOf(last.service.ClusterIP)) // this header has been read before
	removed, added := newPortLists(service), newPortLists(service)
	for _, level := range Levels {
		out, in := last.stack[level].Endpoints().Diff(stack[level].Endpoints())
		if errors.Join(removed.add(level, slices.Values(out)), added.add(level, slices.Values(in))) != nil {
			return nil
		}
	}
	for i := range service.Ports {
		if !service.Ports[i].follow(&last.service.Ports[i], &removed.ports[i], &added.ports[i]) {
			return nil
		}
	}
	return service
}

// follow gives a port the endpoints of its last form, edited. It fails if another layer now selects them.
func (p *Port) follow(last *Port, removed, added *lists) (ok bool) {
	ok = true
	edit := func(set Endpoints, removed, added []netip.AddrPort) Endpoints {
		edited, err := set.Edit(removed, added)
		ok = ok && err == nil
		return edited
	}
	p.SelectedBy = last.SelectedBy
	p.Cluster = edit(last.Cluster, removed.selected[p.SelectedBy], added.selected[p.SelectedBy])
	p.Local = edit(last.Local, removed.local, added.local)
	p.Serving = edit(last.Serving, removed.serving, added.serving)
	p.Unplaced = edit(last.Unplaced, removed.unplaced, added.unplaced)
	// A node's local endpoints are all ready or all draining.
	p.LocalDraining = added.localDraining || (last.LocalDraining && len(added.local) == 0 && !p.Local.Empty())
	return ok && added.narrowest() <= p.SelectedBy && (p.SelectedBy == Cluster || !p.Cluster.Empty())
}
