package view

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// addressIndex finds endpoints by their IPs and nodes. Both maps have one item for each copy of an endpoint.
type addressIndex struct {
	slicesWith map[netip.Addr][]state.Name
	onNode     map[string][]netip.Addr
}

func (x *addressIndex) add(c endpointCopy) {
	x.slicesWith[c.Addr] = append(x.slicesWith[c.Addr], c.slice)
	if c.Node != "" {
		x.onNode[c.Node] = append(x.onNode[c.Node], c.Addr)
	}
}

func (x *addressIndex) remove(c endpointCopy) {
	removeOne(x.slicesWith, c.Addr, c.slice)
	if c.Node != "" {
		removeOne(x.onNode, c.Node, c.Addr)
	}
}

func newAddressIndex(size int) addressIndex {
	return addressIndex{make(map[netip.Addr][]state.Name, size), map[string][]netip.Addr{}}
}

// replace follows a slice from one version to the next. Either may be nil.
func (x *addressIndex) replace(old, next *objects.Slice) {
	old, next = cmp.Or(old, &objects.Slice{}), cmp.Or(next, &objects.Slice{})
	// Most changes leave most endpoints in their places.
	stays := func(i int) bool {
		return i < min(len(old.Endpoints), len(next.Endpoints)) &&
			old.Endpoints[i].Addr == next.Endpoints[i].Addr && old.Endpoints[i].Node == next.Endpoints[i].Node
	}
	for i := range old.Endpoints {
		if !stays(i) {
			x.remove(endpointCopy{old.Name, &old.Endpoints[i]})
		}
	}
	for i := range next.Endpoints {
		if !stays(i) {
			x.add(endpointCopy{next.Name, &next.Endpoints[i]})
		}
	}
}

// indexed builds the index on first use, so that a cluster that asks nothing does not pay for it.
func (v *View) indexed() *addressIndex {
	if v.addresses == nil {
		v.addresses = new(newAddressIndex(0))
		for _, s := range v.services {
			for _, slice := range s.slices {
				v.addresses.replace(nil, slice)
			}
		}
	}
	return v.addresses
}

// listing is an endpoint, and the slice that lists it.
type listing struct {
	slice *objects.Slice
	*objects.Endpoint
}

func (v *View) listings(addr netip.Addr) (all []listing) {
	for _, name := range slices.Compact(slices.Sorted(slices.Values(v.indexed().slicesWith[addr]))) {
		slice := v.Slice(name)
		for i := range slice.Endpoints {
			if slice.Endpoints[i].Addr == addr {
				all = append(all, listing{slice, &slice.Endpoints[i]})
			}
		}
	}
	return all
}

// ServicesOf returns the Services that have an IP in their slices, and those of
// them for which some node would pick it. Both are sorted.
func (v *View) ServicesOf(addr netip.Addr) (listedBy, pickedBy []state.Name) {
	for _, l := range v.listings(addr) {
		if listedBy = append(listedBy, l.slice.Service); v.picks(l) {
			pickedBy = append(pickedBy, l.slice.Service)
		}
	}
	slices.Sort(listedBy)
	slices.Sort(pickedBy)
	return slices.Compact(listedBy), slices.Compact(pickedBy)
}

// picks need not look at hints, which choose among the cluster layer's endpoints.
func (v *View) picks(l listing) bool {
	s := v.services[l.slice.Service]
	if s.object == nil {
		return false
	}
	hasLocalPolicy := s.object.Spec.InternalLocal || s.object.Spec.ExternalLocal
	return slices.ContainsFunc(l.slice.Ports, func(port objects.SlicePort) bool {
		c := candidate{Endpoint: l.Endpoint, port: port.Port}
		return s.entries[ClusterLayer].Endpoints().Has(c.record(port.Name, state.RoleCluster)) ||
			(hasLocalPolicy && s.entries[LayerID{state.Own, l.Node}].Endpoints().Has(c.record(port.Name, state.RoleLocal)))
	})
}

// Pod is what the slices say of the pod that has some IP on a node.
type Pod struct {
	// Addrs are that IP, and the pod's IP in the other family if it is known.
	Addrs []netip.Addr
	// Elsewhere says that the slices have the IP only on other nodes.
	Elsewhere bool
	// MayHaveAnother says that an IP of the other family on that node cannot be told from the pod's.
	MayHaveAnother bool
}

// podName is empty for an endpoint that names no pod.
type podName = state.Name

func (l listing) podName() podName {
	if l.Pod == "" {
		return ""
	}
	namespace, _ := l.slice.Name.Split()
	return state.NewName(namespace, l.Pod)
}

// PodAt finds a pod by one of its IPs. The kubelet knows it only by the first.
func (v *View) PodAt(node string, addr netip.Addr) Pod {
	pod, all := Pod{Addrs: []netip.Addr{addr}}, v.listings(addr)
	own := slices.DeleteFunc(slices.Clone(all), func(l listing) bool { return l.Node != node && l.Node != "" })
	if pod.Elsewhere = len(all) > 0 && len(own) == 0; pod.Elsewhere {
		return pod
	}
	onNode := slices.Compact(slices.SortedFunc(slices.Values(v.indexed().onNode[node]), netip.Addr.Compare))
	sameFamily := func(other netip.Addr) bool { return other.Is4() == addr.Is4() }
	others := v.podsAt(node, slices.DeleteFunc(slices.Clone(onNode), sameFamily))
	if len(others) == 0 {
		return pod
	}
	names := v.podsAt(node, slices.DeleteFunc(onNode, func(other netip.Addr) bool { return !sameFamily(other) }))
	isNamed := slices.ContainsFunc(own, func(l listing) bool { return l.Pod != "" })
	for name, addrs := range others {
		switch {
		case name != "" && slices.Contains(names[name], addr):
			pod.Addrs = append(pod.Addrs, addrs...)
		case name == "" || (!isNamed && len(names[name]) == 0):
			pod.MayHaveAnother = true
		}
	}
	return pod
}

// podsAt sorts a node's IPs by the pods that have them. It leaves out the machines' own.
func (v *View) podsAt(node string, addrs []netip.Addr) map[podName][]netip.Addr {
	pods := map[podName][]netip.Addr{}
	for _, addr := range addrs {
		for _, l := range v.listings(addr) {
			if name := l.podName(); l.Node == node && v.claims.hosts[addr] == 0 && !slices.Contains(pods[name], addr) {
				pods[name] = append(pods[name], addr)
			}
		}
	}
	return pods
}
