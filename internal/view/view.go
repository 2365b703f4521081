// Package view decides what each node must forward: which Service gets a
// contested frontend, and which endpoints each layer selects.
//
// It is pure: objects in, entries out. The same objects give the same entries,
// in whatever order they arrived, and a change costs only the Services it affects.
package view

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// LayerID names one layer: the cluster's, a zone's or a node's.
type LayerID struct {
	Level state.Level
	Name  string // of the zone or node
}

// ClusterLayer is the layer that all nodes share.
var ClusterLayer = LayerID{Level: state.Cluster}

// Edit replaces one entry of one layer; a nil Entry removes it.
type Edit struct {
	Layer LayerID
	Name  state.Name
	Entry *state.Entry
}

// Outcome is what one batch of objects changed.
type Outcome struct {
	Edits []Edit
	// Zones has the new zone of each node whose zone changed; "" for none.
	Zones map[string]string
	// Problems has only those that are new.
	Problems []Problem
}

// Problem is something about a Service that its owner should be told.
type Problem struct {
	Service *objects.Service
	objects.Problem
}

// Options say what the objects do not: mainly, which addresses belong to the cluster's own servers.
type Options struct {
	// Servers are the API servers and replicas known from configuration.
	Servers []netip.AddrPort
	// Reachable is where else this replica answers. Those addresses may be
	// Services' own, which IPVS mode binds to every node.
	Reachable []netip.AddrPort
	// OwnService is the Service whose endpoints are the replicas.
	OwnService state.Name
	// Identify puts the cluster's identity into every view. Manifests have none.
	Identify bool
}

// View holds the objects, and the entries last computed from them.
type View struct {
	services   map[state.Name]*service
	sliceOwner map[state.Name]state.Name
	nodes      map[string]*objects.Node
	cidrs      map[string]*objects.ServiceCIDR
	oldest     []*objects.Service // whose UIDs are the cluster's identity
	claims     claims
	dirty      map[state.Name]bool // to be recomputed before Apply returns
	problems   map[objects.Reason]int
	addresses  *addressIndex // nil until it is first needed
}

// service exists while a Service or a slice has its name.
type service struct {
	object   *objects.Service
	slices   []*objects.Slice // sorted by name
	entries  map[LayerID]*state.Entry
	index    *index // nil unless the Service is large
	problems []objects.Problem
	// served has the frontends with endpoints. It is nil until a conflict needs it.
	served map[state.Socket]bool
}

// New returns a view of no objects.
func New(options Options) *View {
	v := &View{
		services:   map[state.Name]*service{},
		sliceOwner: map[state.Name]state.Name{},
		nodes:      map[string]*objects.Node{},
		cidrs:      map[string]*objects.ServiceCIDR{},
		problems:   map[objects.Reason]int{},
	}
	v.claims = newClaims(options, func(name state.Name) { v.dirty[name] = true })
	return v
}

// Apply takes in changed objects.
func (v *View) Apply(batch objects.Batch) Outcome {
	var out Outcome
	v.dirty = map[state.Name]bool{}
	for name, object := range batch.Services {
		s := v.touch(name)
		if s.object != nil && object != nil && s.object.UID != object.UID {
			v.setProblems(s, nil) // the new Service has not had their Events
		}
		v.claims.replace(s.object, object)
		s.object, s.index = object, nil
	}
	for name, slice := range batch.Slices {
		v.putSlice(name, slice)
	}
	for name, node := range batch.Nodes {
		v.putNode(name, node, &out)
	}
	maps.Copy(v.cidrs, batch.ServiceCIDRs)
	if v.findOldest(batch.Services) || len(batch.ServiceCIDRs) > 0 {
		out.Edits = append(out.Edits, v.clusterRecord())
	}
	for name := range v.dirty {
		v.claims.reopen(v.services[name].object)
	}
	v.claims.decide(v.serves)
	v.claims.reserve(v.dirty, v.slicesOf)
	for name := range v.dirty {
		v.recompute(name, &out)
	}
	return out
}

// touch returns a Service's state, and marks it to be recomputed.
func (v *View) touch(name state.Name) *service {
	v.dirty[name] = true
	if v.services[name] == nil {
		v.services[name] = &service{}
	}
	v.services[name].served = nil
	return v.services[name]
}

func (v *View) slicesOf(name state.Name) []*objects.Slice {
	if s := v.services[name]; s != nil {
		return s.slices
	}
	return nil
}

// Service returns a Service, which may be nil, and its slices. The list lasts until the next Apply.
func (v *View) Service(name state.Name) (*objects.Service, []*objects.Slice) {
	if s := v.services[name]; s != nil {
		return s.object, s.slices
	}
	return nil, nil
}

// Node returns nil if there is none of that name.
func (v *View) Node(name string) *objects.Node { return v.nodes[name] }

// Slice returns nil if there is none of that name.
func (v *View) Slice(name state.Name) *objects.Slice {
	if owner, known := v.sliceOwner[name]; known {
		return findSlice(v.services[owner].slices, name)
	}
	return nil
}

func (v *View) putSlice(name state.Name, slice *objects.Slice) {
	if v.addresses != nil {
		v.addresses.replace(v.Slice(name), slice)
	}
	if owner, known := v.sliceOwner[name]; known {
		s := v.touch(owner)
		i, _ := slices.BinarySearchFunc(s.slices, name, byName)
		s.slices = slices.Delete(s.slices, i, i+1)
		delete(v.sliceOwner, name)
	}
	if slice != nil {
		s := v.touch(slice.Service)
		i, _ := slices.BinarySearchFunc(s.slices, name, byName)
		s.slices = slices.Insert(s.slices, i, slice)
		v.sliceOwner[name] = slice.Service
	}
}

func (v *View) putNode(name string, node *objects.Node, out *Outcome) {
	var before, after objects.Node
	if old := v.nodes[name]; old != nil {
		before = *old
	}
	edit := Edit{Layer: LayerID{state.Own, name}, Name: state.Unnamed}
	if node == nil {
		delete(v.nodes, name)
	} else {
		v.nodes[name], after = node, *node
		edit.Entry = state.NewEntry(state.Unnamed, node.Encode(), nil)
	}
	out.Edits = append(out.Edits, edit)
	v.claims.moveHost(before.AllAddrs, after.AllAddrs)
	if before.Zone != after.Zone {
		if out.Zones == nil {
			out.Zones = map[string]string{}
		}
		out.Zones[name] = after.Zone
	}
}

func (v *View) clusterRecord() Edit {
	var ranges []netip.Prefix
	for name, cidr := range v.cidrs {
		if cidr == nil {
			delete(v.cidrs, name)
		} else {
			ranges = append(ranges, cidr.Ranges...)
		}
	}
	return Edit{ClusterLayer, state.Unnamed, state.NewEntry(state.Unnamed, state.EncodeCluster(state.MergePrefixes(ranges), v.identity()), nil)}
}

// recompute works out one Service's entries, and reports those that differ.
func (v *View) recompute(name state.Name, out *Outcome) {
	s := v.services[name]
	var problems []objects.Problem
	if s.object == nil {
		s.replaceEntries(name, nil, out)
	} else {
		spec, conflicts := v.claims.completeSpec(s.object)
		used, excess := withinLimits(s.object, s.slices)
		problems = slices.Concat(s.object.Problems, conflicts, excess)
		if header := spec.Encode(); s.index == nil || !s.editEntries(header, used, out) {
			s.replaceEntries(name, s.selectAfresh(header, used), out)
		}
	}
	for _, problem := range problems {
		if !slices.Contains(s.problems, problem) {
			out.Problems = append(out.Problems, Problem{s.object, problem})
		}
	}
	v.setProblems(s, problems)
	if s.object == nil && len(s.slices) == 0 {
		delete(v.services, name)
	}
}

func (v *View) setProblems(s *service, problems []objects.Problem) {
	for _, problem := range s.problems {
		v.problems[problem.Reason]--
	}
	for _, problem := range problems {
		v.problems[problem.Reason]++
	}
	s.problems = problems
}

// ProblemsOf returns a Service's, which must not be changed.
func (v *View) ProblemsOf(name state.Name) []objects.Problem {
	return cmp.Or(v.services[name], &service{}).problems
}

// Problems returns how many problems of one reason Services have now.
func (v *View) Problems(reason objects.Reason) int { return v.problems[reason] }

// Replicas returns the gRPC addresses in the slices of the control plane's own
// Service, sorted: those of its port "grpc", or of its only port.
func (v *View) Replicas() []netip.AddrPort {
	var replicas []netip.AddrPort
	for _, slice := range v.slicesOf(v.claims.options.OwnService) {
		for _, port := range slice.Ports {
			for _, endpoint := range slice.Endpoints {
				if port.Name == "grpc" || len(slice.Ports) == 1 {
					replicas = append(replicas, netip.AddrPortFrom(endpoint.Addr, port.Port))
				}
			}
		}
	}
	slices.SortFunc(replicas, netip.AddrPort.Compare)
	return slices.Compact(replicas)
}
