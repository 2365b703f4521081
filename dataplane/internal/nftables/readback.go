package nftables

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Attributes and flags that package unix lacks.
const (
	attrChainFlags = 10
	// chainBinding marks a nameless chain that comes and goes with its rule.
	chainBinding = 1 << 2
)

// listing is what was found in the table.
type listing struct {
	repairs
	// chains says of each chain whether it is as it should be.
	chains      map[string]bool
	members     map[element]string
	lists       map[element]placement
	affinityIDs map[state.Name]affinityIDs
}

// repairs is the drift that no change of Services could have caused.
type repairs struct {
	absent, dormant bool
	// incompatible names a set or base chain with the wrong definition. The kernel
	// cannot change that while rules use it, so the whole table is made again.
	incompatible string
	missingSets  []set
	orphanSets   []string
	foreign      []foreignElement
}

// foreignElement is an element that we could not have written, such as a catch-all.
type foreignElement struct {
	set set
	// identity is the attributes that delete it.
	identity nfnetlink.Attrs
}

// lister reads our table. It asks the kernel for nothing else, so the size and
// contents of other tables do not affect it.
type lister struct {
	listing
	conn  *nfnetlink.Conn
	model *model
	// unaccounted is the kernel's count of the table's objects, less those read so far.
	unaccounted int
	// kernelRules holds one chain's rules at a time.
	kernelRules nfnetlink.Builder
}

// resizeAttempts bounds the rereading of sets that the kernel is resizing.
const resizeAttempts = 10

var errResized = errors.New("the kernel kept resizing a set while it was being read")

func listTable(ctx context.Context, conn *nfnetlink.Conn, m *model) (listing, error) {
	table, err := readTable(conn)
	if errors.Is(err, unix.ENOENT) {
		return emptyListing(repairs{absent: true}), nil
	} else if err != nil {
		return listing{}, err
	}
	l := lister{conn: conn, model: m, unaccounted: table.objects}
	l.dormant = table.dormant
	for _, read := range []func() error{l.readSets, l.readChains, l.readOrphanChains, l.readElements} {
		err := errResized
		for attempt := 0; errors.Is(err, errResized) && attempt < resizeAttempts; attempt++ {
			if ctx.Err() != nil {
				return listing{}, ctx.Err()
			}
			err = read()
		}
		if err != nil {
			return listing{}, err
		}
		if l.incompatible != "" {
			return emptyListing(repairs{incompatible: l.incompatible}), nil
		}
	}
	return l.listing, nil
}

// emptyListing is the listing of a table that must be made from nothing.
func emptyListing(r repairs) listing {
	for s := range setCount {
		r.missingSets = append(r.missingSets, s)
	}
	return listing{repairs: r}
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

type tableState struct {
	dormant bool
	objects int
}

func readTable(conn *nfnetlink.Conn) (table tableState, err error) {
	err = conn.Get(unix.NFT_MSG_GETTABLE, request(0, ""), func(a nfnetlink.Attrs) {
		table = tableState{a.Get(unix.NFTA_TABLE_FLAGS).Uint32()&unix.NFT_TABLE_F_DORMANT != 0, int(a.Get(unix.NFTA_TABLE_USE).Uint32())}
	})
	return table, err
}

func (l *lister) readSets() error {
	l.missingSets = emptyListing(repairs{}).missingSets
	return l.conn.Dump(unix.NFT_MSG_GETSET, request(0, ""), func(a nfnetlink.Attrs) {
		l.unaccounted--
		name := a.Get(unix.NFTA_SET_NAME).Text()
		found := setSpec{
			flags:    a.Get(unix.NFTA_SET_FLAGS).Uint32(),
			keySize:  a.Get(unix.NFTA_SET_KEY_LEN).Uint32(),
			dataType: a.Get(unix.NFTA_SET_DATA_TYPE).Uint32(),
			limit:    a.Get(unix.NFTA_SET_DESC).Get(unix.NFTA_SET_DESC_SIZE).Uint32(),
		}
		if found.dataType != unix.NFT_DATA_VERDICT {
			found.dataSize = a.Get(unix.NFTA_SET_DATA_LEN).Uint32()
		}
		if i := slices.IndexFunc(l.missingSets, func(ours set) bool { return sets[ours].name == name }); i >= 0 {
			if ours := l.missingSets[i]; found != ours.spec(l.model.layout.family) {
				l.incompatible = ours.String()
			}
			l.missingSets = slices.Delete(l.missingSets, i, i+1)
		} else if found.flags&unix.NFT_SET_ANONYMOUS == 0 {
			l.orphanSets = append(l.orphanSets, name)
		}
	})
}

// readChains asks for one chain at a time. A dump of all rules takes quadratic
// time, because the kernel begins each part by walking past all earlier ones.
func (l *lister) readChains() error {
	l.chains, l.affinityIDs = make(map[string]bool, len(l.model.chains)), map[state.Name]affinityIDs{}
	for name, c := range l.model.chains {
		if err := l.readChain(c); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("chain %s: %w", name, err)
		}
	}
	l.unaccounted -= len(l.chains)
	return nil
}

func (l *lister) readChain(c chain) error {
	var accepts bool
	err := l.conn.Get(unix.NFT_MSG_GETCHAIN, request(unix.NFTA_CHAIN_NAME, c.name), func(a nfnetlink.Attrs) {
		at := a.Get(unix.NFTA_CHAIN_HOOK)
		found := hook{at.Get(unix.NFTA_HOOK_HOOKNUM).Uint32(), int32(at.Get(unix.NFTA_HOOK_PRIORITY).Uint32())}
		if found != c.hook || at != nil && (c.hook == hook{} || a.Get(unix.NFTA_CHAIN_TYPE).Text() != c.hook.chainType()) {
			l.incompatible = object{chain: c.name}.String()
		}
		accepts = at == nil || a.Get(unix.NFTA_CHAIN_POLICY).Uint32() == policyAccept
	})
	if err != nil {
		return err
	}
	l.kernelRules.Reset()
	err = l.conn.Dump(unix.NFT_MSG_GETRULE, request(unix.NFTA_RULE_CHAIN, c.name), func(a nfnetlink.Attrs) {
		l.kernelRules.Bytes(unix.NFTA_RULE_EXPRESSIONS, a.Get(unix.NFTA_RULE_EXPRESSIONS))
	})
	l.chains[c.name] = accepts && sameRules(l.model.render(c, l.readAffinityIDs(c.affinityPort)).Attrs(), l.kernelRules.Attrs())
	return err
}

// readOrphanChains dumps chains only if some object is unaccounted for, because
// the kernel answers with the chains of every table.
func (l *lister) readOrphanChains() error {
	if l.unaccounted == 0 {
		return nil
	}
	return l.conn.Dump(unix.NFT_MSG_GETCHAIN, request(0, ""), func(a nfnetlink.Attrs) {
		if a.Get(unix.NFTA_CHAIN_TABLE).Text() != tableName || a.Get(attrChainFlags).Uint32()&chainBinding != 0 {
			return
		}
		name := a.Get(unix.NFTA_CHAIN_NAME).Text()
		if _, wanted := l.model.chains[name]; !wanted {
			l.chains[name] = false
		}
	})
}

// readAffinityIDs returns the IDs that the kernel's rules use for a Service. Any
// values are correct, as long as all of the Service's rules agree on them.
func (l *lister) readAffinityIDs(of portName) affinityIDs {
	if of.service == "" {
		return nil
	}
	found := l.affinityIDs[of.service]
	if found == nil {
		found = affinityIDs{}
		l.affinityIDs[of.service] = found
	}
	for rule := range l.kernelRules.Attrs().Values() {
		endpoint, id := parseAffinityRule(rule)
		if key := (affinityKey{of.port, endpoint}); found[key] == 0 {
			found[key] = id
		}
	}
	return found
}

// readElements fails if an element comes twice. That means that the kernel resized the
// set during the dump, as it does soon after a large change, and skipped other elements.
func (l *lister) readElements() error {
	l.members, l.foreign = make(map[element]string, l.model.members.Len()), nil
	collectors := make(map[element]*slotCollector, len(l.model.lists))
	repeats := false
	for in := range setCount {
		if in == affinity || slices.Contains(l.missingSets, in) {
			continue
		}
		err := l.conn.Dump(unix.NFT_MSG_GETSETELEM, request(unix.NFTA_SET_ELEM_LIST_SET, sets[in].name), func(a nfnetlink.Attrs) {
			for item := range a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Values() {
				repeats = l.readElement(in, item, collectors) || repeats
			}
		})
		if err != nil {
			return fmt.Errorf("%s: %w", in, err)
		}
	}
	l.lists = make(map[element]placement, len(collectors))
	for e, collector := range collectors {
		held, repeated := collector.placement()
		l.lists[e] = held
		repeats = repeats || repeated
	}
	if repeats {
		return errResized
	}
	return nil
}

func (l *lister) readElement(in set, item nfnetlink.Attrs, collectors map[element]*slotCollector) (repeated bool) {
	family, data := l.model.layout.family, item.Get(unix.NFTA_SET_ELEM_DATA)
	socket, slot, ok := parseFields(item.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE), sets[in].key, family)
	if !ok {
		var identity nfnetlink.Builder
		for _, kind := range []uint16{unix.NFTA_SET_ELEM_KEY, unix.NFTA_SET_ELEM_FLAGS} {
			if value := item.Get(kind); value != nil {
				identity.Bytes(kind, value)
			}
		}
		l.foreign = append(l.foreign, foreignElement{in, identity.Attrs()})
		return false
	}
	e := element{socket, in}
	var text string
	switch sets[in].holds {
	case anEndpoint:
		collector := collectors[e]
		if collector == nil {
			want := l.model.wanted(e)
			collector = &slotCollector{want: want, slots: make([]uint32, len(want))}
			collectors[e] = collector
		}
		target, _, _ := parseFields(data.Get(unix.NFTA_DATA_VALUE), endpointFields, family)
		collector.add(target.AddrPort(), slot)
		return false
	case aChain:
		if verdict := data.Get(unix.NFTA_DATA_VERDICT); int32(verdict.Get(unix.NFTA_VERDICT_CODE).Uint32()) == unix.NFT_JUMP {
			text = verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
		}
	case aComment:
		text = parseComment(item.Get(unix.NFTA_SET_ELEM_USERDATA))
	}
	before := len(l.members)
	l.members[e] = text
	return len(l.members) == before
}
