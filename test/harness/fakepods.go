package harness

import (
	"fmt"
	"net/netip"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// FakePods is one host that stands for thousands of remote pods. It answers TCP at
// each of their addresses, under its own name.
type FakePods struct {
	*lab.Host
	addresses lab.Prefixes
}

// AddFakePods adds fake pods that the nodes, and their pods, can reach.
func (c *Cluster) AddFakePods(name string, nodes ...*lab.Node) *FakePods {
	c.t.Helper()
	host := c.AddHost(name)
	number := 100 + host.IP[lab.IPv4].As4()[3]%100
	fakes := &FakePods{Host: host, addresses: lab.Prefixes{
		netip.MustParsePrefix(fmt.Sprintf("10.%d.0.0/16", number)), netip.MustParsePrefix(fmt.Sprintf("fd00:%d::/112", number)),
	}}
	Must(c.t, fakes.Own(fakes.addresses))
	Must(c.t, fakes.Serve(objects.PodPort))
	for _, node := range nodes {
		Must(c.t, node.Route(fakes.addresses, host))
		Must(c.t, fakes.Route(node.PodRange, node.Host))
	}
	return fakes
}

// Endpoints returns count ready endpoints, of 65,000, from the given one on.
func (f *FakePods) Endpoints(first, count int) []objects.Endpoint {
	endpoints := make([]objects.Endpoint, count)
	for i := range endpoints {
		endpoints[i] = objects.Endpoint{IP: f.addresses.Nth(uint16(1 + first + i))}.With(true, true, false)
	}
	return endpoints
}
