package backendtest

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// population bounds the number of generated Services. The pools of addresses
// and ports are about as small, so that Services often contend for them.
const population = 16

// Generator makes random, valid Services and edits. A seed fixes them all.
type Generator struct {
	random *rand.Rand
	family state.Family
	node   backend.Node
	// drafts has a place for each name and each ClusterIP; nil if it is free.
	drafts   [population]*draft
	services map[state.Name]*state.Service
}

// draft is a Service before its conflicts with others are resolved.
type draft struct {
	state.Service
	specs []state.PortSpec
}

// NewGenerator returns a Generator that already has some Services.
func NewGenerator(seed uint64, family state.Family) *Generator {
	g := &Generator{random: rand.New(rand.NewPCG(seed, 0)), family: family, node: Node(family)}
	for i := range population * 3 / 4 {
		g.drafts[i] = g.newDraft(i)
	}
	g.services = g.resolveConflicts()
	return g
}

// Node returns the node as it is now.
func (g *Generator) Node() backend.Node { return g.node }

// Services returns the Services as they are now, sorted by name.
func (g *Generator) Services() []*state.Service {
	var all []*state.Service
	for _, name := range slices.Sorted(maps.Keys(g.services)) {
		all = append(all, g.services[name])
	}
	return all
}

// Edit makes a few changes, and returns the arguments for Stage.
func (g *Generator) Edit() (backend.Node, []backend.Change) {
	oldNode, old := g.node, g.services
	if g.oneIn(8) {
		g.editNode()
	}
	for range 1 + g.random.IntN(4) {
		g.editDraft(g.random.IntN(population))
	}
	g.services = g.resolveConflicts()

	var changes []backend.Change
	for i := range population {
		change := backend.Change{Old: old[nameOf(i)], New: g.services[nameOf(i)]}
		if change.Old.Equal(change.New) {
			if change.New == nil {
				continue
			}
			change.New, g.services[nameOf(i)] = change.Old, change.Old
			movesNodePorts := change.New.HasNodePort() && !slices.Equal(oldNode.NodePortAddrs, g.node.NodePortAddrs)
			if !g.node.Affects(oldNode, change.New) && !movesNodePorts {
				continue
			}
		}
		changes = append(changes, change)
	}
	g.random.Shuffle(len(changes), func(i, j int) { changes[i], changes[j] = changes[j], changes[i] })
	return g.node, changes
}

// nameOf gives a few Services the longest name that Kubernetes allows.
func nameOf(i int) state.Name {
	if i%5 == 4 {
		return state.NewName(strings.Repeat("n", 63), fmt.Sprintf("s%062d", i))
	}
	return state.NewName("test", fmt.Sprint("service-", i))
}

func (g *Generator) oneIn(n int) bool { return g.random.IntN(n) == 0 }

func oneOf[T any](g *Generator, choices ...T) T { return choices[g.random.IntN(len(choices))] }

func (g *Generator) editNode() {
	if g.oneIn(2) {
		g.node.Addr, g.node.NodePortAddrs = nodeBlock.addr(g.family, 1+g.random.IntN(1024)), g.someAddrs(nodeBlock)
		return
	}
	g.node = Node(g.family)
	g.node.PodCIDR = oneOf(g, g.node.PodCIDR, podBlock.prefix(g.family, 256, 8), netip.Prefix{})
	g.node.Pods = oneOf(g, g.node.Pods, backend.PodDetector{CIDR: g.node.PodCIDR},
		backend.PodDetector{Interface: "cbr0"}, backend.PodDetector{InterfacePrefix: "veth"})
	g.node.NodePortsEverywhere = g.oneIn(2)
	g.node.NodePortsOnLoopback = g.node.NodePortsEverywhere && g.family == state.IPv4
	g.node.NodePortAddrs = g.someAddrs(nodeBlock)
	g.node.ServiceCIDRs = oneOf(g, nil, g.node.ServiceCIDRs,
		[]netip.Prefix{clusterIPBlock.prefix(g.family, 0, 8), clusterIPBlock.prefix(g.family, 256, 8)})
}

func (g *Generator) editDraft(i int) {
	d := g.drafts[i]
	if d == nil {
		g.drafts[i] = g.newDraft(i)
		return
	}
	switch g.random.IntN(12) {
	case 0:
		g.drafts[i] = nil
	case 1:
		// As when both were deleted and made again between two syncs.
		if other := g.drafts[g.random.IntN(population)]; other != nil {
			d.ClusterIP, other.ClusterIP = other.ClusterIP, d.ClusterIP
		}
	case 2:
		g.drawPolicies(d)
	case 3:
		g.drawAddresses(d)
	case 4:
		g.drawPorts(d)
	case 5:
		port := &d.Ports[g.random.IntN(len(d.Ports))]
		port.Cluster, port.Local = state.Endpoints{}, state.Endpoints{}
	case 6:
		// A rollout takes a port well past the sizes at which layouts change.
		port := &d.Ports[g.random.IntN(len(d.Ports))]
		for range g.random.IntN(80) {
			g.flipEndpoint(port)
		}
	default:
		port := &d.Ports[g.random.IntN(len(d.Ports))]
		for range 1 + g.random.IntN(3) {
			g.flipEndpoint(port)
		}
	}
}

func (g *Generator) newDraft(i int) *draft {
	d := &draft{Service: state.Service{Name: nameOf(i)}}
	for n := 1; !d.ClusterIP.IsValid(); n++ {
		addr := clusterIPBlock.addr(g.family, n)
		if !slices.ContainsFunc(g.drafts[:], func(other *draft) bool { return other != nil && other.ClusterIP == addr }) {
			d.ClusterIP = addr
		}
	}
	g.drawPolicies(d)
	g.drawAddresses(d)
	g.drawPorts(d)
	return d
}

func (g *Generator) drawPolicies(d *draft) {
	d.InternalLocal, d.ExternalLocal = g.oneIn(4), g.oneIn(2)
	d.Affinity = oneOf(g, 0, 0, 0, time.Minute, 3*time.Hour)
	d.HealthCheckPort = 0
	if d.ExternalLocal && g.oneIn(2) {
		d.HealthCheckPort = 32000 + uint16(g.random.IntN(1000))
	}
}

func (g *Generator) drawAddresses(d *draft) {
	d.ExternalIPs, d.LoadBalancerIPs = g.someAddrs(externalBlock), g.someAddrs(externalBlock)
	d.Restricted, d.SourceRanges = len(d.LoadBalancerIPs) > 0 && g.oneIn(2), nil
	if d.Restricted {
		for range g.random.IntN(4) {
			from := oneOf(g, clientBlock, clientBlock, nodeBlock)
			d.SourceRanges = append(d.SourceRanges, from.prefix(g.family, g.random.IntN(1024), oneOf(g, 0, 3, 8, 12)))
		}
		d.SourceRanges = state.MergePrefixes(d.SourceRanges)
	}
}

func (g *Generator) drawPorts(d *draft) {
	d.specs, d.Ports = nil, nil
	for i := range 1 + g.random.IntN(3) {
		spec := state.PortSpec{
			Name:     []string{"", "dns", strings.Repeat("p", 63)}[i],
			Protocol: oneOf(g, state.TCP, state.TCP, state.UDP, state.SCTP),
			Port:     oneOf(g, [][]uint16{{80, 443}, {53, 1}, {8080, 65535}}[i]...),
			NodePort: oneOf(g, 0, 30000+uint16(g.random.IntN(population))),
		}
		port := state.Port{Name: spec.Name, Protocol: spec.Protocol}
		for range g.random.IntN(7) {
			g.flipEndpoint(&port)
		}
		d.specs, d.Ports = append(d.specs, spec), append(d.Ports, port)
	}
}

func (g *Generator) someAddrs(from block) []netip.Addr {
	var addrs []netip.Addr
	for n := 1; n <= 4; n++ {
		if g.oneIn(4) {
			addrs = append(addrs, from.addr(g.family, n))
		}
	}
	return addrs
}

// flipEndpoint adds an endpoint or removes one.
func (g *Generator) flipEndpoint(port *state.Port) {
	flip := func(set state.Endpoints, e netip.AddrPort, present bool) state.Endpoints {
		list := slices.DeleteFunc(set.Slice(), func(other netip.AddrPort) bool { return other == e })
		if present {
			list = append(list, e)
		}
		return sorted.Of(list...)
	}
	if !port.Cluster.Empty() && g.oneIn(4) {
		e := oneOf(g, port.Cluster.Slice()...)
		// Some stay local, as a draining endpoint does.
		port.Cluster, port.Local = flip(port.Cluster, e, false), flip(port.Local, e, port.Local.Has(e) && g.oneIn(3))
		if port.Cluster.Empty() {
			port.Local = state.Endpoints{}
		}
		return
	}
	node := g.random.IntN(3)
	e := netip.AddrPortFrom(podBlock.addr(g.family, node*256+1+g.random.IntN(12)), oneOf[uint16](g, 8080, 8080, 9090))
	port.Cluster, port.Local = flip(port.Cluster, e, true), flip(port.Local, e, node == 0)
}

// resolveConflicts gives each frontend and health-check port to the first Service that claims it.
func (g *Generator) resolveConflicts() map[state.Name]*state.Service {
	services := map[state.Name]*state.Service{}
	taken := map[state.Socket]bool{}
	claim := func(socket state.Socket) (won bool) {
		won = !taken[socket]
		taken[socket] = true
		return won
	}
	for _, d := range g.drafts {
		if d == nil {
			continue
		}
		service := d.Service
		if !claim(state.Socket{Port: service.HealthCheckPort}) {
			service.HealthCheckPort = 0
		}
		service.Ports = slices.Clone(d.Ports)
		for i, spec := range d.specs {
			for frontend := range service.Frontends(spec) {
				if claim(frontend.Socket) {
					service.Ports[i].Frontends = append(service.Ports[i].Frontends, frontend)
				}
			}
		}
		services[service.Name] = &service
	}
	return services
}
