package backendtest

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// block is a range of 2^20 addresses in each family, named by its second byte in 10/8.
type block byte

const (
	nodeBlock      block = 0
	clientBlock    block = 16
	externalBlock  block = 32
	clusterIPBlock block = 96
	podBlock       block = 128
)

func (b block) addr(family state.Family, n int) netip.Addr {
	raw := [16]byte{0: 0xfd}
	binary.BigEndian.PutUint32(raw[12:], 10<<24|uint32(b)<<16+uint32(n))
	if family == state.IPv4 {
		return netip.AddrFrom4([4]byte(raw[12:]))
	}
	return netip.AddrFrom16(raw)
}

// prefix returns the range around the nth address that leaves hostBits free.
func (b block) prefix(family state.Family, n, hostBits int) netip.Prefix {
	addr := b.addr(family, n)
	return netip.PrefixFrom(addr, addr.BitLen()-hostBits).Masked()
}

// Node returns an ordinary node. Its pods are the first 256 of the cluster's.
func Node(family state.Family) backend.Node {
	addr := nodeBlock.addr(family, 1)
	return backend.Node{
		Addr:          addr,
		PodCIDR:       podBlock.prefix(family, 0, 8),
		Pods:          backend.PodDetector{CIDR: podBlock.prefix(family, 0, 20)},
		NodePortAddrs: []netip.Addr{addr},
		ServiceCIDRs:  []netip.Prefix{clusterIPBlock.prefix(family, 0, 20)},
	}
}

// Victim returns the Service that a [Damage] aims at: a ClusterIP with TCP port
// 80 and three endpoints on other nodes. No generated Service shares an address with it.
func Victim(family state.Family) *state.Service {
	return plain("test/victim", clusterIPBlock.addr(family, 0xf0001), 0xf0001, 3)
}

// Uniform returns ClusterIP Services that each have one port and their own endpoints.
func Uniform(family state.Family, services, endpoints int) []*state.Service {
	all := make([]*state.Service, services)
	for i := range all {
		name := state.NewName("test", fmt.Sprint("uniform-", i))
		all[i] = plain(name, clusterIPBlock.addr(family, 1+i), 1+i*endpoints, endpoints)
	}
	return all
}

// WithEndpoints returns a copy of a Service whose first port has these endpoints, none local.
func WithEndpoints(service *state.Service, endpoints ...netip.AddrPort) *state.Service {
	changed := *service
	changed.Ports = slices.Clone(service.Ports)
	changed.Ports[0].Cluster = sorted.Of(slices.Clone(endpoints)...)
	changed.Ports[0].Local = state.Endpoints{}
	return &changed
}

// SpareEndpoint returns the nth of 65,536 endpoints that no fixture uses.
func SpareEndpoint(family state.Family, n int) netip.AddrPort {
	return netip.AddrPortFrom(podBlock.addr(family, 0xe0000+n%(1<<16)), 8080)
}

func plain(name state.Name, clusterIP netip.Addr, firstPod, endpoints int) *state.Service {
	port := state.Port{Name: "http", Protocol: state.TCP, Frontends: []state.Frontend{
		{Kind: state.ClusterIP, Socket: state.Socket{Addr: clusterIP, Protocol: state.TCP, Port: 80}},
	}}
	pods := make([]netip.AddrPort, endpoints)
	for i := range pods {
		pods[i] = netip.AddrPortFrom(podBlock.addr(state.FamilyOf(clusterIP), firstPod+i), 8080)
	}
	port.Cluster = sorted.Of(pods...)
	return &state.Service{Name: name, Addresses: state.Addresses{ClusterIP: clusterIP}, Ports: []state.Port{port}}
}
