package xtables

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
)

// flushWatch notices a flush by the loss of a table's first hook. Asking
// iptables costs a process, and with the legacy variant a copy of the whole
// table, so it asks only when a cheap reading says that something happened.
type flushWatch struct {
	program *Program
	hooks   []Hook

	nft        *nfnetlink.Conn
	generation uint32        // of nf_tables, when the hooks were last seen
	foreign    map[Table]int // entries of a legacy table that were not ours then
}

func (w *flushWatch) intact(ours map[Table]Size) (bool, error) {
	if w.program.variant == NFT {
		generation, err := w.nftGeneration()
		if err != nil || generation == w.generation {
			return err == nil, err
		}
		for _, table := range Tables {
			if hooked, err := w.hooked(table); !hooked {
				return false, err
			}
		}
		w.generation = generation
		return true, nil
	}
	if w.foreign == nil {
		w.foreign = map[Table]int{}
	}
	for _, table := range Tables {
		entries, _, err := legacySize(w.program.family, table)
		if err != nil {
			return false, err
		}
		// A chain takes two entries besides its rules.
		foreign := entries - ours[table].Rules - 2*ours[table].Chains
		if before, known := w.foreign[table]; !known || foreign < before {
			if hooked, err := w.hooked(table); !hooked {
				return false, err
			}
		}
		w.foreign[table] = foreign
	}
	return true, nil
}

func (w *flushWatch) hooked(table Table) (bool, error) {
	i := slices.IndexFunc(w.hooks, func(h Hook) bool { return h.From.Table == table })
	if i < 0 {
		return true, nil
	}
	hook := w.hooks[i]
	// Checking for the rule would be an error, not a "no", if its target is gone.
	rules, err := w.program.single.List(string(table), hook.From.Name)
	if err != nil {
		return false, fmt.Errorf("listing %s: %w", hook.From, err)
	}
	return slices.ContainsFunc(rules, func(rule string) bool { return strings.HasSuffix(rule, hook.Rule) }), nil
}

// nftGeneration returns the number that every nf_tables commit raises.
func (w *flushWatch) nftGeneration() (generation uint32, err error) {
	if w.nft == nil {
		if w.nft, err = nfnetlink.Open(unix.NFPROTO_UNSPEC); err != nil {
			return 0, err
		}
	}
	if err := w.nft.Get(unix.NFT_MSG_GETGEN, nil, func(a nfnetlink.Attrs) { generation = a.Get(unix.NFTA_GEN_ID).Uint32() }); err != nil {
		return 0, fmt.Errorf("reading the nf_tables generation: %w", err)
	}
	return generation, nil
}

func (w *flushWatch) close() error {
	if w.nft == nil {
		return nil
	}
	return w.nft.Close()
}
