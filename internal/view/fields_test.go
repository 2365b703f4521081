package view

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/vary"
)

// cluster is one object of each kind, in which every field that agents need has an effect.
type cluster struct {
	Service objects.Service
	// Ready and Draining differ in their endpoint's conditions, since no one state makes all three matter.
	Ready, Draining objects.Slice
	Node            objects.Node
	CIDR            objects.ServiceCIDR
}

func exampleCluster() cluster {
	addrs := func(text string) []netip.Addr { return []netip.Addr{netip.MustParseAddr(text)} }
	ranges := func() []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")} }
	slice := func(name state.Name, endpoint objects.Endpoint) objects.Slice {
		endpoint.ForZones, endpoint.ForNodes = []string{"east"}, []string{"one"}
		return objects.Slice{
			Name: name, Service: "a/web", Endpoints: []objects.Endpoint{endpoint},
			Ports: []objects.SlicePort{{Name: "http", Protocol: state.TCP, Port: 8080}},
		}
	}
	return cluster{
		Service: objects.Service{Name: "a/web", Problems: []objects.Problem{{}}, Spec: state.Spec{
			Ports: []state.PortSpec{{Name: "http", Protocol: state.TCP, Port: 80}},
			Families: []state.Addresses{{
				ClusterIP: netip.MustParseAddr("10.96.0.1"), ExternalIPs: addrs("192.0.2.1"), LoadBalancerIPs: addrs("192.0.2.9"),
				SourceRanges: ranges(), HostIPs: addrs("192.0.2.9"),
			}},
			Conflicts: []state.Socket{{Addr: netip.MustParseAddr("192.0.2.9"), Protocol: state.TCP, Port: 80}},
		}},
		Ready:    slice("a/ready", objects.Endpoint{Addr: netip.MustParseAddr("10.1.0.1"), Node: "one", Ready: true}),
		Draining: slice("a/draining", objects.Endpoint{Addr: netip.MustParseAddr("10.2.0.1"), Node: "two", Serving: true, Terminating: true}),
		Node:     objects.Node{Node: state.Node{Name: "one", Addrs: addrs("192.0.2.1"), PodCIDRs: ranges()}, AllAddrs: addrs("192.0.2.1"), Taints: []string{"new"}},
		CIDR:     objects.ServiceCIDR{Ranges: ranges()},
	}
}

func (c cluster) digests() map[LayerID]state.Digest {
	digests := map[LayerID]state.Digest{}
	for _, edit := range New(Options{}).Apply(objects.Batch{
		Services:     map[state.Name]*objects.Service{c.Service.Name: &c.Service},
		Slices:       map[state.Name]*objects.Slice{c.Ready.Name: &c.Ready, c.Draining.Name: &c.Draining},
		Nodes:        map[string]*objects.Node{c.Node.Name: &c.Node},
		ServiceCIDRs: map[string]*objects.ServiceCIDR{"only": &c.CIDR},
	}).Edits {
		digests[edit.Layer] = digests[edit.Layer].Plus(edit.Entry.Digest())
	}
	return digests
}

func TestEveryFieldOfAnObjectReachesAView(t *testing.T) {
	// These are for Events, the fleet's status, the startup taint or the guard, or only break ties.
	notForAgents := []string{
		".Service.UID", ".Service.Created", ".Service.Problems", ".Service.WantsSlices", ".Service.Unguarded", ".Slice.Name", ".Slice.Endpoints[0].Pod",
		".Node.WantsAgent", ".Node.Taints", ".Node.Ready", ".Node.ReadySince", ".Node.Unguarded",
	}
	before, reaches := exampleCluster().digests(), map[string]bool{}
	for path, changed := range vary.Each(exampleCluster) {
		if kind, rest, _ := strings.Cut(path[1:], "."); kind == "Ready" || kind == "Draining" {
			path = ".Slice." + rest
		}
		reaches[path] = reaches[path] || !maps.Equal(before, changed.digests())
	}
	for path, reached := range reaches {
		if field, _, _ := strings.Cut(path, "["); reached == (slices.Contains(notForAgents, field) || slices.Contains(notForAgents, path)) {
			t.Errorf("a change of %s changes a view: got %t, want %t", path, reached, !reached)
		}
	}
}

func TestEndpointsThatDifferInAnyFieldAreNotEqual(t *testing.T) {
	example := func() *objects.Endpoint { return &exampleCluster().Ready.Endpoints[0] }
	for path, changed := range vary.Each(example) {
		if example().Equal(changed) {
			t.Errorf("Equal ignores Endpoint%s", path)
		}
	}
}
