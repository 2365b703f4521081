// Package iptables forwards Services with iptables, in either variant. It
// renders chains, which package xtables keeps in the kernel, and touches only
// those whose names start with "SWY-".
//
// A first packet descends a shallow tree, keyed on bits of its destination, to
// the few rules that can match it, and goes from there to its Service's chain,
// which picks an endpoint. An endpoint's change rewrites that chain; a new
// Service also rewrites one leaf of the tree.
package iptables

import (
	"context"
	"maps"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

const prefix = "SWY-"

// Entry is a chain that the mode has whenever it has any rule.
var Entry = xtables.Chain{Table: xtables.NAT, Name: services}

// Options are the settings that only this mode has.
type Options struct {
	Variant xtables.Variant
	// LocalhostNodePorts lets NodePorts answer on 127.0.0.1.
	LocalhostNodePorts bool
	// TCPBeLiberal says that host.TCPBeLiberal is about to be set.
	TCPBeLiberal bool
}

// Backend implements backend.Backend.
type Backend struct {
	program  *xtables.Program
	rules    *xtables.Ruleset
	renderer renderer
	dispatch dispatcher
	owners   map[xtables.Chain]state.Name // the Service that each chain belongs to
	// unwritten has the Services staged since the last successful Commit.
	unwritten map[state.Name]*state.Service
	committed bool
	metrics   metrics
	log       *zap.Logger
	// localnetRefused says that route_localnet is off, and that the log has said so.
	localnetRefused bool
}

// New checks that the host can run this mode.
func New(ctx context.Context, settings backend.Settings, options Options) (*Backend, error) {
	program, err := xtables.Open(ctx, settings.Family, options.Variant)
	if err != nil {
		return nil, err
	}
	if err := program.Check(); err != nil {
		return nil, err
	}
	b := &Backend{
		program:  program,
		rules:    xtables.NewRuleset(program, prefix, hooks, settings.Metrics),
		renderer: newRenderer(settings, options),
		owners:   map[xtables.Chain]state.Name{},
		log:      settings.Log,
		metrics:  newMetrics(settings.Metrics, program),
	}
	b.dispatch = newDispatcher(b.rules)
	return b, nil
}

func (b *Backend) Variant() xtables.Variant { return b.program.Variant() }

func (b *Backend) Stage(node backend.Node, changes []backend.Change) {
	for _, change := range changes {
		old := b.renderer.service(change.Old)
		for chain := range old.chains {
			b.rules.Delete(chain)
			delete(b.owners, chain)
		}
		for _, rule := range old.entries {
			b.dispatch.remove(rule)
		}
	}
	b.renderer.node = node
	for chain, rules := range b.renderer.fixedChains() {
		b.rules.Set(chain, rules)
	}
	if b.unwritten == nil {
		b.unwritten = make(map[state.Name]*state.Service, len(changes))
	}
	for _, change := range changes {
		next := b.renderer.service(change.New)
		for chain, rules := range next.chains {
			b.rules.Set(chain, rules)
			b.owners[chain] = change.Name()
		}
		for _, rule := range next.entries {
			b.dispatch.add(rule, change.Name())
		}
		b.unwritten[change.Name()] = change.New
	}
	b.dispatch.render()
}

func (b *Backend) Commit(ctx context.Context) error {
	pending := b.rules.Pending()
	if err := b.rules.Commit(ctx); err != nil {
		if b.committed {
			b.metrics.partialFailures.Inc()
		}
		if refusal := backend.Bisect(b.suspects(pending), func(names []state.Name) error { return b.try(ctx, names) }); refusal != nil {
			b.rules.SkipReadBack()
			return refusal
		}
		return err
	}
	b.unwritten, b.committed = nil, true
	b.metrics.observe(b.rules, pending)
	// Setting route_localnet is safe only now that localnetGuard is in the kernel.
	if b.renderer.onLoopback() {
		b.openLocalnet()
	}
	return nil
}

// suspects returns the staged Services that have a part in a write.
func (b *Backend) suspects(pending []xtables.Drifted) []state.Name {
	names := map[state.Name]bool{}
	for _, difference := range b.attribute(pending) {
		if b.unwritten[difference.Service] != nil {
			names[difference.Service] = true
		}
	}
	return slices.Sorted(maps.Keys(names))
}

// try tests whether the kernel accepts some Services' rules, in chains that no packet enters.
func (b *Backend) try(ctx context.Context, names []state.Name) error {
	trial := b.renderer
	trial.prefix = prefix + "T"
	entries := trial.prefix + "RY"
	chains := map[xtables.Chain]xtables.Rules{{Table: xtables.NAT, Name: entries}: "", {Table: xtables.Filter, Name: entries}: ""}
	for _, name := range names {
		rendered := trial.service(b.unwritten[name])
		maps.Copy(chains, rendered.chains)
		for _, entry := range rendered.entries {
			chains[xtables.Chain{Table: entry.tree.Table, Name: entries + entry.leaf()[len(entry.tree.Name):]}] += entry.rule
		}
	}
	return b.rules.Try(ctx, chains)
}

func (b *Backend) ReadBack(ctx context.Context, intent backend.Intent) ([]backend.Difference, error) {
	drifted, err := b.rules.ReadBack(ctx, intent)
	return b.attribute(drifted), err
}

// attribute finds the Services that each drifted chain affects.
func (b *Backend) attribute(drifted []xtables.Drifted) (differences []backend.Difference) {
	for _, d := range drifted {
		found := len(differences)
		for rule, owner := range b.dispatch.nodes[d.Chain] {
			if owner != "" && !strings.Contains("\n"+string(d.Held), "\n"+string(rule)) {
				differences = append(differences, backend.Difference{Service: owner, Object: "its rule in " + d.String(), Drift: backend.Missing})
			}
		}
		if len(differences) == found {
			differences = append(differences, backend.Difference{Service: b.owners[d.Chain], Object: d.String(), Drift: d.Drift})
		}
	}
	return differences
}

func (b *Backend) Intact(ctx context.Context) (bool, error) { return b.rules.Intact(ctx) }

func (b *Backend) Close() error { return nil }

// Remove deletes this mode's chains in one variant. It succeeds on a host that
// lacks that variant.
func Remove(ctx context.Context, family state.Family, variant xtables.Variant) error {
	program, err := xtables.OpenIfUsed(ctx, family, variant, xtables.HasPrefix(prefix))
	if program == nil {
		return err
	}
	if family == state.IPv4 {
		if err := closeLocalnet(ctx, program); err != nil {
			return err
		}
	}
	_, err = program.Remove(ctx, xtables.HasPrefix(prefix))
	return err
}
