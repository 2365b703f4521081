package xtables

import (
	"context"
	"errors"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

// Ruleset is all chains with one prefix, and the hooks that lead to them. Like
// a backend.Backend, it writes only where the kernel differs.
type Ruleset struct {
	program *Program
	owns    func(Chain) bool
	chains  backend.Ledger[Chain, Rules]
	hooks   backend.Ledger[Hook, int]
	sizes   map[Table]Size // of what should exist
	flushes flushWatch
	// unskimmed has the chains that AuditPart has yet to read in this round.
	unskimmed []Chain
	// doubt is set by a failed write, whose cause may be that the kernel is not
	// as it was believed to be. torn is set if the kernel certainly is not.
	doubt, torn bool
	failures    prometheus.Counter
}

// Size counts what is in a table.
type Size struct{ Chains, Rules int }

// Flawed is a chain, or a hook, that is not as it should be.
type Flawed struct {
	Chain      Chain
	Hook       bool // Chain is not ours, and the flaw is in its jump to us
	Drift      backend.Drift
	Held, Want Rules
}

func (f Flawed) String() string {
	if f.Hook {
		return "the jump from " + f.Chain.String()
	}
	return f.Chain.String()
}

// NewRuleset returns a set that owns the chains whose names start with prefix.
func NewRuleset(program *Program, prefix string, hooks []Hook, metrics prometheus.Registerer) *Ruleset {
	r := &Ruleset{
		program: program,
		owns:    HasPrefix(prefix),
		sizes:   map[Table]Size{},
		flushes: flushWatch{program: program, hooks: hooks},
		failures: promauto.With(metrics).NewCounter(prometheus.CounterOpts{
			Name: "kubeproxy_sync_proxy_rules_iptables_restore_failures_total",
			Help: "Runs of iptables-restore that failed.",
		}),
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
	r.resize(chain, backend.Maybe[Rules]{Value: rules, Exists: true})
	r.chains.Set(chain, rules)
}

// Delete says that a chain should not exist.
func (r *Ruleset) Delete(chain Chain) {
	r.resize(chain, backend.Maybe[Rules]{})
	r.chains.Delete(chain)
}

func (r *Ruleset) resize(chain Chain, next backend.Maybe[Rules]) {
	size := r.sizes[chain.Table]
	if old := r.chains.Want(chain); old.Exists {
		size = Size{size.Chains - 1, size.Rules - old.Value.Len()}
	}
	if next.Exists {
		size = Size{size.Chains + 1, size.Rules + next.Value.Len()}
	}
	r.sizes[chain.Table] = size
}

// Size returns how much of ours a table should hold.
func (r *Ruleset) Size(table Table) Size { return r.sizes[table] }

// Pending returns the chains that the next Commit will write.
func (r *Ruleset) Pending() []Flawed { return flawedChains(r.chains.Pending()) }

// Commit writes the chains and hooks that differ, in one transaction for the nat
// table. If that fails it reads the kernel back before it next writes.
func (r *Ruleset) Commit(ctx context.Context) error {
	if r.doubt || r.torn {
		if _, err := r.ReadBack(ctx, backend.Repair); err != nil {
			return err
		}
	}
	// A Service that loses its endpoints must be refused before it stops being
	// translated, and one that gains them the other way round. Otherwise a
	// packet in between leaves the node untranslated.
	if err := r.write(ctx, Filter, additions(inTable(Filter, r.chains.Pending()))); err != nil {
		return err
	}
	for _, table := range Tables {
		if err := r.write(ctx, table, inTable(table, r.chains.Pending())); err != nil {
			return err
		}
	}
	return nil
}

// write also puts the table's hooks right.
func (r *Ruleset) write(ctx context.Context, table Table, chains []chainEdit) error {
	hooks := fromTable(table, r.hooks.Pending())
	if err := r.program.write(ctx, table, plan(chains, hooks)); err != nil {
		r.doubt, r.torn = true, errors.As(err, &partialError{})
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
		add, remove = append(add, chainEdit{Key: chain, Want: content}), append(remove, chainEdit{Key: chain, Held: content})
	}
	for _, table := range Tables {
		if err := r.program.write(ctx, table, plan(inTable(table, add), nil)); err != nil {
			r.torn = r.torn || errors.As(err, &partialError{})
			return err
		}
		if err := r.program.write(ctx, table, plan(inTable(table, remove), nil)); err != nil {
			r.torn = true
			return err
		}
	}
	return nil
}

// Explained says that the last Commit failed for a reason that has been found,
// which spares the next one from reading the kernel back.
func (r *Ruleset) Explained() { r.doubt = false }

// ReadBack compares the kernel with what should exist.
func (r *Ruleset) ReadBack(ctx context.Context, intent backend.Intent) ([]Flawed, error) {
	found, err := r.program.list(ctx, func(c Chain) bool { return c.Table != Mangle && r.owns(c) })
	if err != nil {
		return nil, err
	}
	flawed := flawedChains(r.chains.Compare(found.chains, intent))
	for _, edit := range r.hooks.Compare(found.hooks, intent) {
		flawed = append(flawed, Flawed{Chain: edit.Key.From, Hook: true, Drift: edit.Drift()})
	}
	if intent == backend.Repair {
		r.doubt, r.torn = false, false
	}
	return flawed, nil
}

func flawedChains(edits []chainEdit) []Flawed {
	flawed := make([]Flawed, len(edits))
	for i, edit := range edits {
		flawed[i] = Flawed{Chain: edit.Key, Drift: edit.Drift(), Held: edit.Held.Value, Want: edit.Want.Value}
	}
	return flawed
}

// Intact reports false if a table has been flushed.
func (r *Ruleset) Intact() (bool, error) { return r.flushes.intact(r.sizes) }

// Close releases sockets.
func (r *Ruleset) Close() error { return r.flushes.close() }
