package nftables

import (
	"fmt"
	"slices"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// picker is a chain that picks one of a frontend's endpoints, with the maps that it uses.
type picker struct {
	chain string
	// shards have the first smallDraw endpoints of every frontend. Their number is a power of two.
	shards []*set
	// over has "frontend . N" for each N of tiers that the frontend has more endpoints
	// than. The map of that tier then has the first 16 N of them.
	over  *set
	tiers [len(tiers)]*set
	// affinity.go explains these.
	affinityKinds, affinityChains, affinitySlots *set
}

// The maps that grow with the cluster are sharded by the last bits of the frontend's
// address or port. The kernel begins each 32 KB of a dump by walking past all that it
// has already sent, so listing one map of 100,000 elements takes over a second.
const (
	addressShards  = 16
	nodePortShards = 4
)

// newPicker begins the names of the picker's sets with prefix.
func newPicker(chain, prefix string, frontend []field, shards int) *picker {
	numbered := slices.Concat(frontend, []field{number})
	over := &set{name: prefix + "more-than", key: numbered}
	p := &picker{
		chain: chain, over: over,
		affinityKinds:  &set{name: prefix + "affinity-kinds", key: frontend, holds: aPriority},
		affinityChains: &set{name: prefix + "affinity-chains", key: []field{priority}, holds: aChain, lingers: true},
		affinitySlots:  &set{name: prefix + "affinity-slots", key: numbered, holds: aPriority},
	}
	// The kernel checks a new element against every rule that uses its map, so the tiers do not share one.
	for i, tier := range tiers {
		p.tiers[i] = &set{name: fmt.Sprint(prefix, "endpoints-upto-", 16*tier), key: numbered, holds: anEndpoint, index: over}
	}
	for i := range shards {
		name := prefix + "endpoints"
		if shards > 1 {
			name = fmt.Sprint(name, "-", i)
		}
		p.shards = append(p.shards, &set{name: name, key: numbered, holds: anEndpoint})
	}
	return p
}

// sets has over before the tiers, so that a write that is cut short leaves no slots that a restart could not find.
func (p *picker) sets() []*set {
	return slices.Concat(p.shards, []*set{p.over}, p.tiers[:], []*set{p.affinitySlots, p.affinityChains, p.affinityKinds})
}

// smallDraw is the most endpoints that a shard has for one frontend.
const smallDraw = 16

// smallDraws lists, rule by rule, how many slots a picker draws from (see slots.go).
// A draw that covers all of a frontend's slots is fair. Few packets miss often
// enough to reach one that does not, so an endpoint's share is off by under 0.2%.
//
// The last draw is repeated because, on older kernels, a lookup that coincides
// with a commit can miss both an old element and its replacement.
var smallDraws = []uint32{16, 16, 16, 16, 16, 16, 16, 16, 8, 8, 8, 8, 4, 4, 4, 2, 1, 1}

// tiers sort the frontends that have many endpoints. One chain serves those
// that have more than a tier, and at most 16 times as many.
var tiers = [...]uint32{smallDraw, 1 << 8, 1 << 12, 1 << 16}

// tierDraws is smallDraws for a tier.
func tierDraws(tier uint32) (draws []uint32) {
	for i, times := range [...]int{9, 6, 5, 5, 1} {
		draws = append(draws, slices.Repeat([]uint32{16 * tier >> i}, times)...)
	}
	return draws
}

// chains returns the picker's chains. A packet that finds no endpoint leaves them as it came.
// It reaches the rules for affinity and for many endpoints by a jump, so if it meets a
// commit that adds or removes their elements, it comes back and a shard serves it.
func (p *picker) chains(masqueradeMark uint32) []chain {
	drawEach := func(r *rules, from *set, draws []uint32) {
		for _, slots := range draws {
			r.rule().draw(from, slots)
		}
	}
	serve := func(r *rules, shard *set) {
		drawEach(r, shard, smallDraws)
		r.rule().unmark(masqueradeMark)
	}
	all := []chain{{name: p.chain, render: func(r *rules) {
		r.rule().setPriority(p.affinityKinds, 0, 0).follow(p.affinityChains)
		r.rule().inWith(p.over, smallDraw).jump(p.chain + "-many")
		if len(p.shards) == 1 {
			serve(r, p.shards[0])
			return
		}
		for shard := 1; shard < len(p.shards); shard++ {
			r.rule().endsIn(p.shardedBy(), byte(len(p.shards)-1), byte(shard)).goTo(fmt.Sprint(p.chain, "-", shard))
		}
		r.rule().goTo(p.chain + "-0")
	}}, {name: p.chain + "-many", drawsFrom: p.over, render: func(r *rules) {
		for i := len(tiers) - 1; i > 0; i-- {
			r.rule().inWith(p.over, tiers[i]).jump(p.tierChain(tiers[i]))
		}
		r.rule().goTo(p.tierChain(tiers[0]))
	}}}
	for i, tier := range tiers {
		all = append(all, chain{name: p.tierChain(tier), drawsFrom: p.tiers[i], render: func(r *rules) { drawEach(r, p.tiers[i], tierDraws(tier)) }})
	}
	for i, shard := range p.shards {
		if len(p.shards) > 1 {
			all = append(all, chain{name: fmt.Sprint(p.chain, "-", i), drawsFrom: shard, render: func(r *rules) { serve(r, shard) }})
		}
	}
	return all
}

func (p *picker) tierChain(tier uint32) string { return fmt.Sprint(p.chain, "-upto-", 16*tier) }

func (p *picker) shardedBy() field {
	if p.over.key[0] == destAddr {
		return destAddr
	}
	return destPort
}

func (p *picker) shardOf(frontend state.Socket) *set {
	if p.shardedBy() == destAddr {
		return p.shards[int(frontend.Addr.As16()[15])%len(p.shards)]
	}
	return p.shards[int(frontend.Port)%len(p.shards)]
}

// addEndpoints adds a route's slots.
func (objs *objects) addEndpoints(r route) {
	p, endpoints := r.picker, r.endpoints()
	objs.lists = append(objs.lists, endpointList{element{p.shardOf(r.socket), r.frontend}, endpoints.First(smallDraw)})
	for i, tier := range tiers {
		if endpoints.Len() > int(tier) {
			objs.add(p.over, r.frontend+numberKey(tier), "")
			objs.lists = append(objs.lists, endpointList{element{p.tiers[i], r.frontend}, endpoints.First(16 * int(tier))})
		}
	}
}
