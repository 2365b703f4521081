package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// reader reads our table over one socket. It asks the kernel for nothing else, so
// the size and contents of other tables do not affect it. It never uses the model.
type reader struct {
	*nfnetlink.Conn
	family state.Family
}

func openReader(family state.Family) (reader, error) {
	conn, err := nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, nfnetlink.Family(family))
	return reader{conn, family}, err
}

// request names our table, and one object in it. Attribute 1 is the table in every message.
func request(kind uint16, name string) nfnetlink.Attrs {
	var b nfnetlink.Builder
	b.String(unix.NFTA_TABLE_NAME, tableName)
	if name != "" {
		b.String(kind, name)
	}
	return b.Attrs()
}

// ignoreAbsence is for reads in which a missing object is the same as an empty one.
func ignoreAbsence(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// kernelRules returns a chain's rules. A dump of all chains' rules takes quadratic
// time, because the kernel begins each part by walking past all earlier ones.
func (r reader) kernelRules(chain string) (nfnetlink.Attrs, error) {
	var found nfnetlink.Builder
	err := r.Dump(unix.NFT_MSG_GETRULE, request(unix.NFTA_RULE_CHAIN, chain), func(a nfnetlink.Attrs) {
		found.Bytes(unix.NFTA_RULE_EXPRESSIONS, a.Get(unix.NFTA_RULE_EXPRESSIONS))
	})
	return found.Attrs(), err
}

// chain returns c's digest if the kernel has it as it should be, and zero if it has something else.
func (r reader) chain(c chain) (held backend.Maybe[chainDigest], err error) {
	var accepts bool
	var theirs nfnetlink.Attrs
	err = r.Get(unix.NFT_MSG_GETCHAIN, request(unix.NFTA_CHAIN_NAME, c.name), func(a nfnetlink.Attrs) {
		held.Exists, accepts = true, a.Get(unix.NFTA_CHAIN_HOOK) == nil || a.Get(unix.NFTA_CHAIN_POLICY).Uint32() == policyAccept
	})
	if err == nil {
		theirs, err = r.kernelRules(c.name)
	}
	if ours := (&rules{family: r.family}).of(c); err == nil && accepts && sameRules(ours, theirs) {
		held.Value = digestOf(ours)
	}
	if err = ignoreAbsence(err); err != nil {
		return held, fmt.Errorf("chain %s: %w", c.name, err)
	}
	return held, nil
}

// listing is what was found in one set. Each list is sorted by slot.
type listing struct {
	members map[key]value
	lists   map[key][]filledSlot
	// repeats says that an element came twice. So the kernel resized the set during the
	// dump, as it does soon after a large change, and skipped other elements.
	repeats bool
}

func (r reader) list(s *set) (listing, error) {
	found := listing{members: map[key]value{}, lists: map[key][]filledSlot{}}
	err := r.Dump(unix.NFT_MSG_GETSETELEM, request(unix.NFTA_SET_ELEM_LIST_SET, s.name), func(a nfnetlink.Attrs) {
		for item := range a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Values() {
			found.add(s, item)
		}
	})
	for frontend, slots := range found.lists {
		found.lists[frontend] = distinctSlots(slots)
		found.repeats = found.repeats || len(found.lists[frontend]) < len(slots)
	}
	if err != nil {
		return found, fmt.Errorf("%s: %w", s, err)
	}
	return found, nil
}

func distinctSlots(slots []filledSlot) []filledSlot {
	slices.SortFunc(slots, bySlot)
	return slices.CompactFunc(slots, func(a, b filledSlot) bool { return a.slot == b.slot })
}

func (l *listing) add(s *set, item nfnetlink.Attrs) {
	k := key(item.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE))
	if s.hasSlots() && len(k) > 4 {
		frontend, slot := k.cutNumber()
		l.lists[frontend] = append(l.lists[frontend], filledSlot{slot, parseValue(s, item).endpoint()})
		return
	}
	before := len(l.members)
	l.members[k] = parseValue(s, item)
	l.repeats = l.repeats || len(l.members) == before
}

func parseValue(s *set, item nfnetlink.Attrs) value {
	data := item.Get(unix.NFTA_SET_ELEM_DATA)
	switch s.holds {
	case aComment:
		return value(parseComment(item.Get(unix.NFTA_SET_ELEM_USERDATA)))
	case aChain:
		if verdict := data.Get(unix.NFTA_DATA_VERDICT); int32(verdict.Get(unix.NFTA_VERDICT_CODE).Uint32()) == unix.NFT_JUMP {
			return value(verdict.Get(unix.NFTA_VERDICT_CHAIN).Text())
		}
		return ""
	}
	return value(data.Get(unix.NFTA_DATA_VALUE))
}

// lookUp asks for count elements by their keys, and visits those that exist, in order.
func (r reader) lookUp(ctx context.Context, count int, nth func(int) element, visit func(int, value)) error {
	err := r.GetEach(ctx, unix.NFT_MSG_GETSETELEM, count, func(i int, b *nfnetlink.Builder) {
		e := nth(i)
		b.String(unix.NFTA_TABLE_NAME, tableName)
		b.String(unix.NFTA_SET_ELEM_LIST_SET, e.set.name)
		list, item := b.Begin(unix.NFTA_SET_ELEM_LIST_ELEMENTS), b.Begin(unix.NFTA_LIST_ELEM)
		putKey(b, e.key)
		b.End(item, list)
	}, func(i int, a nfnetlink.Attrs) {
		item, _ := a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Cut()
		visit(i, parseValue(nth(i).set, item))
	})
	if err != nil {
		return fmt.Errorf("looking up elements: %w", err)
	}
	return nil
}

func (r reader) member(ctx context.Context, e element) (held backend.Maybe[value], err error) {
	err = r.lookUp(ctx, 1, func(int) element { return e }, func(_ int, v value) { held = backend.Maybe[value]{Value: v, Exists: true} })
	return held, err
}

// slots returns those of some slots that are filled.
func (r reader) slots(ctx context.Context, list element, count int, nth func(int) uint32) (found []filledSlot, err error) {
	err = r.lookUp(ctx, count, func(i int) element { return element{list.set, list.key + numberKey(nth(i))} }, func(i int, v value) {
		found = append(found, filledSlot{nth(i), v.endpoint()})
	})
	return found, err
}

// scan reads a list slot by slot: the expected number, a few more, and then on for as long as they
// are filled. Unlike a dump it takes linear time, but it misses a stray slot far beyond the rest.
func (r reader) scan(ctx context.Context, list element, expected int) (found []filledSlot, _ error) {
	for from, to := 0, expected+smallDraw; ; from, to = to, 2*to {
		more, err := r.slots(ctx, list, to-from, func(i int) uint32 { return uint32(from + i) })
		found = append(found, more...)
		if err != nil || len(more) == 0 || more[len(more)-1].slot < uint32(to-1) {
			return found, err
		}
	}
}
