package nftables

import (
	"fmt"
	"math/bits"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// picker is a chain that picks one of a frontend's endpoints, with the maps that it uses.
type picker struct {
	chain string
	// detours sends a frontend with affinity, or with many endpoints, to another chain.
	detours    set
	firstShard set
	shards     uint8 // a power of two
}

// smallDraw is the most endpoints that a picker's own chain chooses among.
const smallDraw = 16

// smallDraws lists, rule by rule, how many slots a picker draws from (see slots.go).
// A draw that covers all of a frontend's slots is fair. Few packets miss often
// enough to reach one that does not, so an endpoint's share is off by under 0.2%.
//
// The last draw is repeated because, on older kernels, a lookup that coincides
// with a commit can miss both an old element and its replacement.
var smallDraws = [...]uint32{16, 16, 16, 16, 16, 16, 16, 16, 8, 8, 8, 8, 4, 4, 4, 2, 1, 1}

// largeDraws is how often a large chain draws. Each draw hits more than half the time.
const largeDraws = 10

// chains returns the picker's chains. A packet that finds no endpoint leaves them as it came.
// A detour is a jump, not a goto, so a packet that meets one just as a commit adds
// or removes it comes back and is served.
func (p picker) chains(masqueradeMark uint32) []chain {
	serve := func(r *rules, shard uint8) {
		for _, slots := range smallDraws {
			r.rule().draw(p.firstShard+set(shard), slots)
		}
		r.rule().unmark(masqueradeMark)
	}
	all := []chain{{name: p.chain, render: func(r *rules) {
		r.rule().follow(p.detours)
		for shard := uint8(1); shard < p.shards; shard++ {
			r.rule().endsIn(p.shardedBy(), p.shards-1, shard).goTo(p.shardChain(shard))
		}
		if p.shards > 1 {
			r.rule().goTo(p.shardChain(0))
		} else {
			serve(r, 0)
		}
	}}}
	for shard := uint8(0); shard < p.shards && p.shards > 1; shard++ {
		all = append(all, chain{name: p.shardChain(shard), render: func(r *rules) { serve(r, shard) }})
	}
	return all
}

func (p picker) shardChain(shard uint8) string { return fmt.Sprint(p.chain, "-", shard) }

func (p picker) shardedBy() field {
	if sets[p.firstShard].key[0] == destAddr {
		return destAddr
	}
	return destPort
}

func (p picker) shardOf(frontend state.Socket) uint8 {
	if p.shardedBy() == destAddr {
		return frontend.Addr.As16()[15] % p.shards
	}
	return uint8(frontend.Port) % p.shards
}

// slotsOf returns the element that stands for a frontend's endpoints.
func (p picker) slotsOf(frontend state.Socket) element {
	return element{frontend, p.firstShard + set(p.shardOf(frontend))}
}

// largeChain is the detour for more than smallDraw endpoints. The frontends of a
// shard share it if their counts round up to the same power of two.
func (p picker) largeChain(frontend state.Socket, count int) chain {
	slots, from := uint32(1)<<bits.Len(uint(count-1)), p.slotsOf(frontend).set
	return chain{name: fmt.Sprint(p.shardChain(p.shardOf(frontend)), "-upto-", slots), render: func(r *rules) {
		for range largeDraws {
			r.rule().draw(from, slots)
		}
		r.rule().draw(from, slots/2)
	}}
}
