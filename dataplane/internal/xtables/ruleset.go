package xtables

import (
	"context"
	"errors"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/metric"
)

// Ruleset is all chains with one prefix, and the hooks that lead to them. Like
// a backend.Backend, it writes only where the kernel differs.
type Ruleset struct {
	program *Program
	owns    func(Chain) bool
	chains  backend.Ledger[Chain, Rules]
	hooks   backend.Ledger[Hook, int]
	sizes   map[Table]Size // of what should exist
	flushes flushDetector
	writes  writeLog
	// needsReadBack is set by a failed write, because drift may have been the cause.
	needsReadBack bool
	// partialWrite is set if a failed write may have changed the kernel.
	partialWrite bool
	committed    bool // a Commit has succeeded
	failures     prometheus.Counter
}

// Size counts what is in a table.
type Size struct{ Chains, Rules int }

// Drifted is a chain, or a hook, that is not as it should be.
type Drifted struct {
	Chain      Chain
	Hook       bool // Chain is not ours, and the drift is in its jump to us
	Drift      backend.Drift
	Held, Want Rules
}

func (d Drifted) String() string {
	if d.Hook {
		return "the jump from " + d.Chain.String()
	}
	return d.Chain.String()
}

// NewRuleset returns a set that owns the chains whose names start with prefix.
func NewRuleset(program *Program, prefix string, hooks []Hook, metrics prometheus.Registerer) *Ruleset {
	r := &Ruleset{
		program:  program,
		owns:     HasPrefix(prefix),
		sizes:    map[Table]Size{},
		flushes:  flushDetector{program: program, hooks: hooks, places: map[Hook]place{}, seen: map[Table]int{}},
		failures: metric.With(metrics).Counter("kubeproxy_sync_proxy_rules_iptables_restore_failures_total", "Runs of iptables-restore that failed."),
	}
	for _, hook := range hooks {
		r.hooks.Set(hook, 1)
	}
	return r
}

// HasPrefix returns a test for the chains whose names start with prefix.
func HasPrefix(prefix string) func(Chain) bool {
	return func(c Chain) bool { return strings.HasPrefix(c.Name, prefix) }
}

// Set says that a chain should exist with these rules.
func (r *Ruleset) Set(chain Chain, rules Rules) {
	r.uncount(chain)
	size := r.sizes[chain.Table]
	r.sizes[chain.Table] = Size{size.Chains + 1, size.Rules + rules.Len()}
	r.chains.Set(chain, rules)
}

// Delete says that a chain should not exist.
func (r *Ruleset) Delete(chain Chain) {
	r.uncount(chain)
	r.chains.Delete(chain)
}

// uncount takes a chain, as it has been wanted so far, out of its table's size.
func (r *Ruleset) uncount(chain Chain) {
	if old, size := r.chains.Want(chain), r.sizes[chain.Table]; old.Exists {
		r.sizes[chain.Table] = Size{size.Chains - 1, size.Rules - old.Value.Len()}
	}
}

// Size returns how much of ours a table should hold.
func (r *Ruleset) Size(table Table) Size { return r.sizes[table] }

// Pending returns the chains that the next Commit will write.
func (r *Ruleset) Pending() []Drifted { return driftedChains(r.chains.Pending()) }

// Commit writes the chains and hooks that differ. Packets see the nat table change
// at once. If that fails it reads the kernel back before it next writes.
func (r *Ruleset) Commit(ctx context.Context) error {
	if r.needsReadBack || r.partialWrite {
		if _, err := r.ReadBack(ctx, backend.Repair); err != nil {
			return err
		}
	}
	// A Service that loses its endpoints must get its reject rule before it loses its
	// DNAT rule, and the reverse when it gains them, or a packet could leave the node
	// untranslated. So filter gains rules, then nat changes, and then filter loses rules.
	if err := r.write(ctx, Filter, additions(inTable(Filter, r.chains.Pending()))); err != nil {
		return err
	}
	for _, table := range allTables {
		if err := r.write(ctx, table, inTable(table, r.chains.Pending())); err != nil {
			return err
		}
	}
	r.committed = true
	return nil
}

// write sends the given chains and the table's pending hooks.
func (r *Ruleset) write(ctx context.Context, table Table, chains []chainEdit) error {
	hooks := fromTable(table, r.hooks.Pending())
	r.writes.note(chains, hooks)
	if err := r.program.edit(ctx, table, chains, hooks, r.flushes.places); err != nil {
		r.needsReadBack, r.partialWrite = true, errors.As(err, &partialError{})
		r.failures.Inc()
		return err
	}
	for _, edit := range chains {
		r.chains.Believe(edit.Key, edit.Want)
	}
	for _, edit := range hooks {
		r.hooks.Settle(edit.Key)
	}
	return nil
}

// Try reports whether the kernel would take these chains, by adding them under
// names that nothing jumps to and removing them again. The names must have the
// set's prefix.
func (r *Ruleset) Try(ctx context.Context, chains map[Chain]Rules) error {
	var add, remove []chainEdit
	for chain, rules := range chains {
		content := backend.Maybe[Rules]{Value: rules, Exists: true}
		add = append(add, chainEdit{Key: chain, Want: content})
		remove = append(remove, chainEdit{Key: chain, Held: content})
	}
	r.writes.note(add, nil)
	for _, table := range Tables {
		if err := r.program.write(ctx, table, plan(inTable(table, add), nil)); err != nil {
			r.partialWrite = r.partialWrite || errors.As(err, &partialError{})
			return err
		}
		if err := r.program.write(ctx, table, plan(inTable(table, remove), nil)); err != nil {
			r.partialWrite = true
			return err
		}
	}
	return nil
}

// SkipReadBack says that the caller has found why the last Commit failed, so the
// next one need not look for drift. A partial write is still read back.
func (r *Ruleset) SkipReadBack() { r.needsReadBack = false }

// ReadBack compares the kernel with what should exist.
func (r *Ruleset) ReadBack(ctx context.Context, intent backend.Intent) ([]Drifted, error) {
	found, err := r.program.list(ctx, r.owns)
	if err != nil {
		return nil, err
	}
	drifted := append(driftedChains(r.chains.Compare(found.chains, intent)), driftedHooks(r.hooks.Compare(found.hooks, intent))...)
	if intent == backend.Repair {
		r.needsReadBack, r.partialWrite = false, false
	}
	return drifted, nil
}

func driftedChains(edits []chainEdit) []Drifted {
	drifted := make([]Drifted, len(edits))
	for i, edit := range edits {
		drifted[i] = Drifted{Chain: edit.Key, Drift: edit.Drift(), Held: edit.Held.Value, Want: edit.Want.Value}
	}
	return drifted
}

func driftedHooks(edits []hookEdit) (drifted []Drifted) {
	for _, edit := range edits {
		drifted = append(drifted, Drifted{Chain: edit.Key.From, Hook: true, Drift: edit.Drift()})
	}
	return drifted
}

// Intact reports false if a table has been flushed. It asks for mangle only once this
// run has hooked it, because an earlier release had no rules there.
func (r *Ruleset) Intact(ctx context.Context) (bool, error) {
	if r.committed {
		return r.flushes.intact(ctx, allTables[:], r.sizes)
	}
	return r.flushes.intact(ctx, Tables[:], r.sizes)
}
