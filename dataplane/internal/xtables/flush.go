package xtables

import (
	"context"
	"maps"
	"slices"
)

// flushDetector notices a flush by the loss of a hook, and keeps track of the hooks' places.
// With the legacy variant, looking costs a copy of the whole table. So it looks only after
// the nf_tables generation, or the number of others' entries in a legacy table, has changed.
type flushDetector struct {
	program *Program
	hooks   []Hook
	places  map[Hook]place
	// seen has each table's version when its hooks were last found.
	seen map[Table]int
}

// intact reports whether the hooks in these tables are there.
func (w *flushDetector) intact(ctx context.Context, tables []Table, ours map[Table]Size) (bool, error) {
	for _, table := range tables {
		hooks := slices.DeleteFunc(slices.Clone(w.hooks), func(h Hook) bool { return h.From.Table != table })
		if len(hooks) == 0 {
			continue
		}
		version, err := w.version(table, ours[table])
		if err != nil {
			return false, err
		}
		if before, known := w.seen[table]; known && version == before {
			continue
		}
		if hooked, err := w.hooked(ctx, hooks); !hooked {
			return false, err
		}
		w.seen[table] = version
	}
	return true, nil
}

func (w *flushDetector) version(table Table, ours Size) (version int, err error) {
	if w.program.variant == Legacy {
		entries, _, err := legacySize(w.program.family, table)
		return entries - ours.Rules - 2*ours.Chains, err // a chain takes two entries besides its rules
	}
	err = withNFT(w.program.family, func(c nftConn) error {
		generation, err := c.generation()
		version = int(generation)
		return err
	})
	return version, err
}

// hooked reports whether the first of a table's hooks is there. The loss of another is left to an audit.
func (w *flushDetector) hooked(ctx context.Context, hooks []Hook) (bool, error) {
	from := map[Chain]Hook{}
	for _, hook := range hooks {
		from[hook.From] = hook
	}
	rules, err := w.program.rulesOf(ctx, slices.Collect(maps.Keys(from)))
	if err != nil {
		return false, err
	}
	for chain, hook := range from {
		if i := slices.Index(rules[chain], hook.Rule); i >= 0 {
			w.places[hook] = place{rules[chain][:i], rules[chain][i+1:]}
		}
	}
	return slices.Contains(rules[hooks[0].From], hooks[0].Rule), nil
}
