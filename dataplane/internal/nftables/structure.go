package nftables

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Attributes and flags that package unix lacks.
const (
	attrChainFlags = 10
	// chainBinding marks a nameless chain that comes and goes with its rule.
	chainBinding = 1 << 2
)

// repairs is the drift that no change of Services could have caused.
type repairs struct {
	absent, dormant bool
	// incompatible names a set or base chain with the wrong definition. The kernel
	// cannot change that while rules use it, so the whole table is made again.
	incompatible string
	missingSets  []*set
	orphanSets   []string
}

// structure is how the table's sets and chains differ from ours, whatever they hold.
type structure struct {
	repairs
	orphanChains []string
}

// void reports whether the table must be made from nothing.
func (r repairs) void() bool { return r.absent || r.incompatible != "" }

func (r repairs) differences(family state.Family) []backend.Difference {
	table := "table " + [...]string{state.IPv4: "ip ", state.IPv6: "ip6 "}[family] + tableName
	switch {
	case r.absent:
		return []backend.Difference{{Object: table, Drift: backend.Missing}}
	case r.incompatible != "":
		return []backend.Difference{{Object: r.incompatible, Drift: backend.Altered}}
	}
	var all []backend.Difference
	if r.dormant {
		all = append(all, backend.Difference{Object: table, Drift: backend.Altered})
	}
	for _, s := range r.missingSets {
		all = append(all, backend.Difference{Object: s.String(), Drift: backend.Missing})
	}
	for _, name := range r.orphanSets {
		all = append(all, backend.Difference{Object: "set " + name, Drift: backend.Orphan})
	}
	return all
}

type tableState struct {
	dormant bool
	objects int
}

func (r reader) table() (table tableState, err error) {
	err = r.Get(unix.NFT_MSG_GETTABLE, request(0, ""), func(a nfnetlink.Attrs) {
		table = tableState{a.Get(unix.NFTA_TABLE_FLAGS).Uint32()&unix.NFT_TABLE_F_DORMANT != 0, int(a.Get(unix.NFTA_TABLE_USE).Uint32())}
	})
	return table, err
}

func (r reader) structure(wanted map[string]chain) (structure, error) {
	// clients is first in the kernel's list, because loading each affinity rule searches for it.
	everySet := slices.Concat([]*set{clients}, sets)
	if _, drains := wanted[drainInputChain]; drains {
		everySet = append(everySet, drainSets...)
	}
	table, err := r.table()
	if errors.Is(err, unix.ENOENT) {
		return structure{repairs: repairs{absent: true, missingSets: everySet}}, nil
	}
	found := structure{repairs: repairs{dormant: table.dormant, missingSets: slices.Clone(everySet)}}
	unaccounted := table.objects
	if err == nil {
		err = r.Dump(unix.NFT_MSG_GETSET, request(0, ""), func(a nfnetlink.Attrs) {
			unaccounted--
			found.addSet(a, r.family)
		})
	}
	for _, c := range wanted {
		if err == nil {
			err = ignoreAbsence(r.Get(unix.NFT_MSG_GETCHAIN, request(unix.NFTA_CHAIN_NAME, c.name), func(a nfnetlink.Attrs) {
				unaccounted--
				if !c.hook.matches(a) {
					found.incompatible = "chain " + c.name
				}
			}))
		}
	}
	if found.incompatible != "" {
		return structure{repairs: repairs{incompatible: found.incompatible, missingSets: everySet}}, err
	}
	// A dump of chains has those of every table, so it is made only if some object is unaccounted for.
	if err == nil && unaccounted != 0 {
		err = r.Dump(unix.NFT_MSG_GETCHAIN, request(0, ""), func(a nfnetlink.Attrs) {
			name := a.Get(unix.NFTA_CHAIN_NAME).Text()
			if _, ours := wanted[name]; !ours && a.Get(unix.NFTA_CHAIN_TABLE).Text() == tableName && a.Get(attrChainFlags).Uint32()&chainBinding == 0 {
				found.orphanChains = append(found.orphanChains, name)
			}
		})
	}
	return found, err
}

func (s *structure) addSet(a nfnetlink.Attrs, family state.Family) {
	name := a.Get(unix.NFTA_SET_NAME).Text()
	spec := setSpec{
		flags:    a.Get(unix.NFTA_SET_FLAGS).Uint32(),
		keySize:  a.Get(unix.NFTA_SET_KEY_LEN).Uint32(),
		dataType: a.Get(unix.NFTA_SET_DATA_TYPE).Uint32(),
		limit:    a.Get(unix.NFTA_SET_DESC).Get(unix.NFTA_SET_DESC_SIZE).Uint32(),
	}
	if spec.dataType != unix.NFT_DATA_VERDICT {
		spec.dataSize = a.Get(unix.NFTA_SET_DATA_LEN).Uint32()
	}
	if i := slices.IndexFunc(s.missingSets, func(ours *set) bool { return ours.name == name }); i >= 0 {
		if ours := s.missingSets[i]; spec != ours.spec(family) {
			s.incompatible = ours.String()
		}
		s.missingSets = slices.Delete(s.missingSets, i, i+1)
	} else if spec.flags&unix.NFT_SET_ANONYMOUS == 0 {
		s.orphanSets = append(s.orphanSets, name)
	}
}

// matches reports whether a chain that the kernel has described has this hook.
func (h hook) matches(chain nfnetlink.Attrs) bool {
	at := chain.Get(unix.NFTA_CHAIN_HOOK)
	if at == nil || h == (hook{}) {
		return at == nil && h == hook{}
	}
	found := hook{at.Get(unix.NFTA_HOOK_HOOKNUM).Uint32(), int32(at.Get(unix.NFTA_HOOK_PRIORITY).Uint32())}
	return found == h && chain.Get(unix.NFTA_CHAIN_TYPE).Text() == h.chainType()
}
