package xtables

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/nfnetlink"
)

// flushDetector notices a flush by the loss of a table's first hook. Listing the hook
// costs a process, and with the legacy variant a copy of the whole table. So it lists
// only after the nf_tables generation has changed, or a legacy table has shrunk.
type flushDetector struct {
	program *Program
	hooks   []Hook

	nft        *nfnetlink.Conn
	generation uint32        // the nf_tables generation when the hooks were last seen
	foreign    map[Table]int // how many entries of each legacy table were not ours
}

func (w *flushDetector) intact(ours map[Table]Size) (bool, error) {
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

func (w *flushDetector) hooked(table Table) (bool, error) {
	i := slices.IndexFunc(w.hooks, func(h Hook) bool { return h.From.Table == table })
	if i < 0 {
		return true, nil
	}
	hook := w.hooks[i]
	// iptables -C would fail, rather than say no, if the target chain is gone.
	rules, err := w.program.commands.List(string(table), hook.From.Name)
	if err != nil {
		return false, fmt.Errorf("listing %s: %w", hook.From, err)
	}
	return slices.ContainsFunc(rules, func(rule string) bool { return strings.HasSuffix(rule, hook.Rule) }), nil
}

// nftGeneration returns the number that every nf_tables commit raises.
func (w *flushDetector) nftGeneration() (generation uint32, err error) {
	if w.nft == nil {
		if w.nft, err = nfnetlink.Open(unix.NFNL_SUBSYS_NFTABLES, unix.NFPROTO_UNSPEC); err != nil {
			return 0, err
		}
	}
	if err := w.nft.Get(unix.NFT_MSG_GETGEN, nil, func(a nfnetlink.Attrs) { generation = a.Get(unix.NFTA_GEN_ID).Uint32() }); err != nil {
		return 0, fmt.Errorf("reading the nf_tables generation: %w", err)
	}
	return generation, nil
}

func (w *flushDetector) close() error {
	if w.nft == nil {
		return nil
	}
	return w.nft.Close()
}
