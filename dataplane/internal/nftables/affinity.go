package nftables

import (
	"fmt"
	"math/bits"
	"net/netip"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// affinityIDs numbers the endpoints of one Service that has session affinity. The
// rules add "client address . ID of its endpoint" to the affinity set, with a timeout.
//
// An ID lasts as long as its endpoint, even over restarts. An endpoint that comes
// back gets a new ID, so that it does not take back clients that have moved on.
type affinityIDs map[affinityKey]uint32

type affinityKey struct {
	port     string
	endpoint netip.AddrPort
}

type portName struct {
	service state.Name
	port    string
}

// affinityPart is about the most endpoints that one chain serves. A chain is
// always written whole, so this bounds what a change of one endpoint costs.
const affinityPart = 32

// addAffinity adds the chains that serve a pool, and returns the name of the first.
func (objs *objects) addAffinity(p pool) string {
	name := p.chainName("affinity")
	if objs.hasChain(name) {
		return name
	}
	list := p.endpoints()
	for _, endpoint := range list {
		objs.affinityKeys = append(objs.affinityKeys, affinityKey{p.port.Name, endpoint})
	}
	port := portName{p.service.Name, p.port.Name}
	if len(list) <= affinityPart {
		return objs.addChain(chain{name: name, affinityPort: port, render: func(r *rules) {
			p.recall(r, list)
			p.assign(r, list)
		}})
	}

	parts := split(list)
	partName := func(job string, i int) string { return p.chainName(fmt.Sprintf("%s-%d-of-%d", job, i+1, len(parts))) }
	for i, part := range parts {
		objs.chains = append(objs.chains,
			chain{name: partName("recall", i), affinityPort: port, render: func(r *rules) { p.recall(r, part) }},
			chain{name: partName("assign", i), affinityPort: port, render: func(r *rules) { p.assign(r, part) }})
	}
	return objs.addChain(chain{name: name, render: func(r *rules) {
		for i := range parts {
			r.rule().jump(partName("recall", i))
		}
		left := len(list)
		for i, part := range parts {
			if len(part) > 0 {
				r.rule().chance(len(part), left).goTo(partName("assign", i))
				left -= len(part)
			}
		}
	}})
}

// split groups endpoints by hash, so that each stays in its part while others come and go.
func split(list []netip.AddrPort) [][]netip.AddrPort {
	parts := make([][]netip.AddrPort, 1<<bits.Len(uint(len(list)-1)/affinityPart))
	for _, endpoint := range list {
		addr := endpoint.Addr().As16()
		i := xxh3.HashSeed(addr[:], uint64(endpoint.Port())) % uint64(len(parts))
		parts[i] = append(parts[i], endpoint)
	}
	return parts
}

// recall sends a known client to the endpoint that it used before, and renews its timeout.
func (p pool) recall(r *rules, list []netip.AddrPort) {
	for _, endpoint := range list {
		id := r.affinityIDs[affinityKey{p.port.Name, endpoint}]
		r.rule().hasAffinity(id).carries(p.port.Protocol).setAffinity(id, p.service.Affinity).sendTo(endpoint)
	}
}

// assign picks an endpoint at random for a new client, and records the choice.
func (p pool) assign(r *rules, list []netip.AddrPort) {
	for i, endpoint := range list {
		id := r.affinityIDs[affinityKey{p.port.Name, endpoint}]
		r.rule().chance(1, len(list)-i).carries(p.port.Protocol).setAffinity(id, p.service.Affinity).sendTo(endpoint)
	}
}

func (p pool) chainName(job string) string {
	if p.local {
		job += "-local"
	}
	return strings.TrimSuffix(job+"/"+label(string(p.service.Name))+"/"+label(p.port.Name), "/")
}
