package feed

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// world is a small cluster whose names and addresses collide all the time.
type world struct {
	*rand.Rand
	services map[state.Name]*corev1.Service
	slices   map[state.Name]*discoveryv1.EndpointSlice
	nodes    map[string]*corev1.Node
	// The twin counts the frontends that went to a younger Service, and those that source ranges held back.
	stoodIn, heldBack int
}

var (
	nodeNames    = []string{"n1", "n2", "n3", "n4"}
	zoneNames    = []string{"east", "west"}
	serviceNames = []state.Name{"a/x", "a/y", "a/z", "a-b/x", "a-b/y", "default/kubernetes"}
)

func newWorld(seed uint64) *world {
	return &world{
		Rand:     rand.New(rand.NewPCG(seed, 0)),
		services: map[state.Name]*corev1.Service{}, slices: map[state.Name]*discoveryv1.EndpointSlice{}, nodes: map[string]*corev1.Node{},
	}
}

func pick[T any](w *world, from ...T) T { return from[w.IntN(len(from))] }

func (w *world) ip(v6 bool) string {
	if v6 {
		return fmt.Sprintf("fd00::%d", 1+w.IntN(6))
	}
	return fmt.Sprintf("10.0.0.%d", 1+w.IntN(6))
}

func (w *world) meta(name state.Name) metav1.ObjectMeta {
	namespace, short := name.Split()
	return metav1.ObjectMeta{Namespace: namespace, Name: short, CreationTimestamp: metav1.NewTime(time.Unix(int64(w.IntN(2)), 0))}
}

// change edits a few objects, and returns them converted.
func (w *world) change() objects.Batch {
	batch := objects.Batch{Services: map[state.Name]*objects.Service{}, Slices: map[state.Name]*objects.Slice{}, Nodes: map[string]*objects.Node{}}
	for range 1 + w.IntN(3) {
		switch kind, remove := w.IntN(6), w.IntN(6) == 0; {
		case kind == 0:
			name := pick(w, nodeNames...)
			if w.nodes[name], batch.Nodes[name] = w.node(name), nil; remove {
				delete(w.nodes, name)
			} else {
				batch.Nodes[name] = objects.NewNode(w.nodes[name], labels.Everything())
			}
		case kind <= 2:
			name := pick(w, serviceNames...)
			if w.services[name], batch.Services[name] = w.service(name), nil; remove {
				delete(w.services, name)
			} else {
				batch.Services[name] = objects.NewService(w.services[name])
			}
		default:
			owner := pick(w, serviceNames...)
			namespace, _ := owner.Split()
			name := state.NewName(namespace, pick(w, "s1", "s2", "s3", "s4"))
			if w.slices[name], batch.Slices[name] = w.slice(name, owner), nil; remove {
				delete(w.slices, name)
			} else {
				batch.Slices[name] = objects.NewSlice(w.slices[name])
			}
		}
	}
	return batch
}

func (w *world) node(name string) *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelTopologyZone: pick(w, "", "east", "west", "north")}},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: w.ip(false)}}},
	}
}

func (w *world) service(name state.Name) *corev1.Service {
	s := &corev1.Service{ObjectMeta: w.meta(name)}
	s.Spec.ClusterIPs = pick(w, []string{w.ip(false)}, []string{w.ip(true)}, []string{w.ip(true), w.ip(false)}, []string{w.ip(false), w.ip(true)})
	s.Spec.ClusterIP = pick(w, s.Spec.ClusterIPs[0], s.Spec.ClusterIPs[0], s.Spec.ClusterIPs[0], corev1.ClusterIPNone)
	for i, portName := range []string{"", "b"}[:1+w.IntN(2)] {
		s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{
			Name: portName, Protocol: pick(w, corev1.ProtocolTCP, corev1.ProtocolUDP), Port: int32(80 + i), NodePort: pick(w, 0, int32(30000+i)),
		})
	}
	for range w.IntN(3) {
		s.Spec.ExternalIPs = append(s.Spec.ExternalIPs, w.ip(w.IntN(3) == 0))
		s.Status.LoadBalancer.Ingress = append(s.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: w.ip(w.IntN(3) == 0)})
	}
	if w.IntN(4) > 0 { // an address that is nobody's ClusterIP, and that most Services want
		s.Status.LoadBalancer.Ingress = append(s.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: "192.0.2.1"})
	}
	s.Spec.LoadBalancerSourceRanges = pick(w, nil, []string{"10.0.0.0/8"}, []string{"10.1.0.0/16"}, []string{"10.1.0.0/16", "192.168.0.0/16", "fd00::/8"})
	return s
}

func (w *world) slice(name, owner state.Name) *discoveryv1.EndpointSlice {
	_, service := owner.Split()
	s := &discoveryv1.EndpointSlice{ObjectMeta: w.meta(name), AddressType: pick(w, discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6)}
	s.Labels = map[string]string{discoveryv1.LabelServiceName: service}
	for _, portName := range []string{"", "b"} {
		s.Ports = append(s.Ports, discoveryv1.EndpointPort{Name: &portName, Protocol: new(pick(w, corev1.ProtocolTCP, corev1.ProtocolUDP)), Port: new(pick[int32](w, 80, 80, 81))})
	}
	zoneHints, nodeHints := w.IntN(3) > 0, w.IntN(2) == 0
	for range w.IntN(5) {
		maybe := func() *bool { return pick(w, nil, new(true), new(false)) }
		e := discoveryv1.Endpoint{
			Addresses:  []string{w.ip(s.AddressType == discoveryv1.AddressTypeIPv6)},
			NodeName:   pick(w, nil, &nodeNames[0], &nodeNames[1], &nodeNames[2]),
			Conditions: discoveryv1.EndpointConditions{Ready: maybe(), Serving: maybe(), Terminating: maybe()},
			Hints:      &discoveryv1.EndpointHints{},
		}
		for range 1 + w.IntN(2) {
			if zoneHints {
				e.Hints.ForZones = append(e.Hints.ForZones, discoveryv1.ForZone{Name: pick(w, zoneNames...)})
			}
			if nodeHints {
				e.Hints.ForNodes = append(e.Hints.ForNodes, discoveryv1.ForNode{Name: pick(w, nodeNames...)})
			}
		}
		s.Endpoints = append(s.Endpoints, e)
	}
	return s
}

// listing returns all objects, as a new replica would list them.
func (w *world) listing() objects.Batch {
	batch := objects.Batch{Services: map[state.Name]*objects.Service{}, Slices: map[state.Name]*objects.Slice{}, Nodes: map[string]*objects.Node{}}
	for name, o := range w.services {
		batch.Services[name] = objects.NewService(o)
	}
	for name, o := range w.slices {
		batch.Slices[name] = objects.NewSlice(o)
	}
	for name, o := range w.nodes {
		batch.Nodes[name] = objects.NewNode(o, labels.Everything())
	}
	return batch
}

// The rest is the naive twin. It works out one node's forwarding from the API
// objects, from scratch, with no layers and none of the product's code.

type wanted struct {
	service *corev1.Service
	port    string
	v6      bool
	kind    string
	socket  string
	ip      string
}

func (w *world) wants() (all []wanted) {
	for _, s := range w.services {
		for _, clusterIP := range s.Spec.ClusterIPs {
			v6 := strings.Contains(clusterIP, ":")
			roles := map[string]string{}
			for _, ip := range s.Spec.ExternalIPs {
				roles[ip] = "ExternalIP"
			}
			for _, ingress := range s.Status.LoadBalancer.Ingress {
				roles[ingress.IP] = "LoadBalancerIP"
			}
			roles[clusterIP] = "ClusterIP"
			for _, p := range s.Spec.Ports {
				for ip, kind := range roles {
					if strings.Contains(ip, ":") == v6 && s.Spec.ClusterIP != corev1.ClusterIPNone {
						all = append(all, wanted{s, p.Name, v6, kind, socketText(ip, p.Port, p.Protocol), ip})
					}
				}
				if p.NodePort != 0 && s.Spec.ClusterIP != corev1.ClusterIPNone {
					all = append(all, wanted{s, p.Name, v6, "NodePort", socketText(map[bool]string{false: "0.0.0.0", true: "::"}[v6], p.NodePort, p.Protocol), ""})
				}
			}
		}
	}
	return all
}

func socketText(ip string, port int32, protocol corev1.Protocol) string {
	return fmt.Sprintf("%s/%s", netip.AddrPortFrom(netip.MustParseAddr(ip), uint16(port)), strings.ToLower(string(protocol)))
}

func (w *world) slicesOf(namespace, service string) (sorted []*discoveryv1.EndpointSlice) {
	for _, name := range slices.Sorted(maps.Keys(w.slices)) {
		if s := w.slices[name]; s.Namespace == namespace && s.Labels[discoveryv1.LabelServiceName] == service {
			sorted = append(sorted, s)
		}
	}
	return sorted
}

// naive returns one line for each fact about a node's forwarding.
func (w *world) naive(node string) []string {
	hosts, reserved := map[string]bool{}, map[string]bool{}
	for _, n := range w.nodes {
		hosts[n.Status.Addresses[0].Address] = true
	}
	for _, s := range w.slicesOf("default", "kubernetes") {
		for _, e := range s.Endpoints {
			for _, p := range s.Ports {
				hosts[e.Addresses[0]], reserved[socketText(e.Addresses[0], *p.Port, *p.Protocol)] = true, true
			}
		}
	}
	facts, all := map[string]bool{}, w.wants()
	for _, c := range all {
		name, free := c.service.Namespace+"/"+c.service.Name, c.kind == "ExternalIP" || c.kind == "LoadBalancerIP"
		if (!free || !reserved[c.socket]) && w.naiveWinner(all, c.socket) == c {
			facts[fmt.Sprintf("%s:%s frontend %s %s", name, c.port, c.kind, c.socket)] = true
		}
		if free && hosts[c.ip] {
			facts[fmt.Sprintf("%s host %s", name, c.ip)] = true
		}
		for _, fact := range w.naiveEndpoints(node, c) {
			facts[fmt.Sprintf("%s:%s %s", name, c.port, fact)] = true
		}
	}
	return slices.Sorted(maps.Keys(facts))
}

func (w *world) naiveWinner(all []wanted, socket string) wanted {
	rank := func(c wanted) string {
		return fmt.Sprintf("%t %d %s\x00%s", c.kind != "ClusterIP", c.service.CreationTimestamp.Unix(), c.service.Namespace, c.service.Name)
	}
	rivals := slices.DeleteFunc(slices.Clone(all), func(c wanted) bool { return c.socket != socket })
	slices.SortFunc(rivals, func(a, b wanted) int { return strings.Compare(rank(a), rank(b)) })
	first := rivals[0]
	rivals = slices.DeleteFunc(rivals, func(c wanted) bool { return c.service.Namespace != first.service.Namespace })
	if first.kind == "ClusterIP" || len(rivals) == 1 {
		return first
	}
	for i, c := range rivals {
		if !slices.ContainsFunc(w.naiveEndpoints("stranger", c), func(fact string) bool { return strings.HasPrefix(fact, "cluster ") }) {
			continue
		}
		if slices.ContainsFunc(rivals[:i], func(older wanted) bool { return admitsMore(c, older) }) {
			w.heldBack++
			continue
		}
		w.stoodIn += min(i, 1)
		return c
	}
	return first
}

// admitsMore tries one client from each region that the world's source ranges tell apart.
func admitsMore(c, than wanted) bool {
	admits := func(c wanted, client string) bool {
		ranges := slices.DeleteFunc(slices.Clone(c.service.Spec.LoadBalancerSourceRanges), func(r string) bool { return strings.Contains(r, ":") != c.v6 })
		return c.kind != "LoadBalancerIP" || len(ranges) == 0 ||
			slices.ContainsFunc(ranges, func(r string) bool { return netip.MustParsePrefix(r).Contains(netip.MustParseAddr(client)) })
	}
	return slices.ContainsFunc([]string{"10.1.0.1", "10.2.0.1", "192.168.0.1", "192.0.2.1", "fd00::1", "2001:db8::1"}, func(client string) bool {
		return admits(c, client) && !admits(than, client)
	})
}

type copyOf struct {
	discoveryv1.Endpoint
	target                      string
	ready, serving, terminating bool
}

func (w *world) naiveEndpoints(node string, c wanted) (facts []string) {
	protocol := c.service.Spec.Ports[slices.IndexFunc(c.service.Spec.Ports, func(p corev1.ServicePort) bool { return p.Name == c.port })].Protocol
	best := map[string]copyOf{}
	for _, s := range w.slicesOf(c.service.Namespace, c.service.Name) {
		for _, p := range s.Ports {
			for _, e := range s.Endpoints {
				target := netip.AddrPortFrom(netip.MustParseAddr(e.Addresses[0]), uint16(*p.Port)).String()
				next := copyOf{e, target, ptr.Deref(e.Conditions.Ready, true), ptr.Deref(e.Conditions.Serving, true), ptr.Deref(e.Conditions.Terminating, false)}
				score := func(c copyOf) string { return fmt.Sprint(!c.terminating, c.ready) }
				if old, seen := best[target]; *p.Name == c.port && *p.Protocol == protocol &&
					(s.AddressType == discoveryv1.AddressTypeIPv6) == c.v6 && (!seen || score(next) > score(old)) {
					best[target] = next
				}
			}
		}
	}
	where := func(from []copyOf, keep func(copyOf) bool) []copyOf {
		return slices.DeleteFunc(slices.Clone(from), func(c copyOf) bool { return !keep(c) })
	}
	firstOf := func(choices ...[]copyOf) []copyOf {
		return choices[max(slices.IndexFunc(choices, func(c []copyOf) bool { return len(c) > 0 }), 0)]
	}
	all := slices.Collect(maps.Values(best))
	ready, draining := where(all, func(c copyOf) bool { return c.ready }), where(all, func(c copyOf) bool { return c.serving && c.terminating })
	var forNode, forZone []copyOf
	if len(where(ready, func(c copyOf) bool { return len(c.Hints.ForNodes) == 0 })) == 0 {
		forNode = where(ready, func(c copyOf) bool { return slices.Contains(c.Hints.ForNodes, discoveryv1.ForNode{Name: node}) })
	}
	if n := w.nodes[node]; n != nil && len(where(ready, func(c copyOf) bool { return len(c.Hints.ForZones) == 0 })) == 0 {
		forZone = where(ready, func(c copyOf) bool {
			return slices.Contains(c.Hints.ForZones, discoveryv1.ForZone{Name: n.Labels[corev1.LabelTopologyZone]})
		})
	}
	here := func(c copyOf) bool { return ptr.Deref(c.NodeName, "") == node }
	cluster := firstOf(forNode, forZone, ready, draining)
	stillServing := where(all, func(c copyOf) bool {
		return protocol == corev1.ProtocolUDP && (c.ready || c.serving) && !slices.ContainsFunc(cluster, func(used copyOf) bool { return used.target == c.target })
	})
	for role, set := range map[string][]copyOf{"cluster": cluster, "local": where(ready, here), "still serving": stillServing} {
		if role == "local" && len(set) == 0 {
			role, set = "draining", where(draining, here)
		}
		for _, e := range set {
			facts = append(facts, role+" "+e.target)
		}
	}
	return facts
}
