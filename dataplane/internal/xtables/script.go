package xtables

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

type (
	chainEdit = backend.Edit[Chain, Rules]
	hookEdit  = backend.Edit[Hook, int]
)

// step is a part of a script that must be written in one transaction.
type step struct {
	declare string // a chain to create, or to empty
	rules   Rules  // its new content
	command string // or else one command
	// live is set if packets can meet what the step changes.
	live bool
}

// stepsPerRun bounds a run of iptables-nft-restore, which searches a list of the script's
// chains for every line. One script of many chains would take the square of their number.
const stepsPerRun = 1000

// plan orders one table's edits so that, wherever the list is cut into
// transactions, no packet meets a chain that is half built.
func plan(chains []chainEdit, link []step) []step {
	// iptables-legacy keeps chains sorted, and is quickest when given them so.
	slices.SortFunc(chains, func(a, b chainEdit) int { return cmp.Compare(a.Key.Name, b.Key.Name) })
	var create, fill, rewrite, empty, remove []step
	for _, edit := range chains {
		name := edit.Key.Name
		switch edit.Drift() {
		case backend.Missing:
			create = append(create, step{declare: name})
			fill = append(fill, step{declare: name, rules: edit.Want.Value})
		case backend.Altered:
			rewrite = append(rewrite, step{declare: name, rules: edit.Want.Value})
		case backend.Orphan:
			empty = append(empty, step{declare: name})
			remove = append(remove, step{command: "-X " + name})
		}
	}
	live := slices.Concat(rewrite, link)
	for i := range live {
		live[i].live = true
	}
	return slices.Concat(create, fill, live, empty, remove)
}

// cut divides a plan into runs of about size steps. The live steps stay together, so
// that packets see the whole change at once.
func cut(steps []step, size int) (runs [][]step) {
	for len(steps) > 0 {
		end := min(size, len(steps))
		for end < len(steps) && steps[end-1].live && steps[end].live {
			end++
		}
		runs, steps = append(runs, steps[:end]), steps[end:]
	}
	return runs
}

// edit writes one table's chains and hooks.
func (p *Program) edit(ctx context.Context, table Table, chains []chainEdit, hooks []hookEdit, places map[Hook]place) error {
	link, err := p.link(ctx, hooks, places)
	if err != nil {
		return err
	}
	return p.write(ctx, table, plan(chains, link))
}

// script renders steps as one transaction of iptables-restore.
func script(table Table, steps []step) []byte {
	var b bytes.Buffer
	size := 0
	for _, s := range steps {
		size += len(s.rules) + (s.rules.Len()+1)*(len(s.declare)+12)
	}
	b.Grow(size)
	b.WriteString("*" + string(table) + "\n")
	declared := make(map[string]bool, len(steps))
	for _, s := range steps {
		if s.declare != "" && !declared[s.declare] {
			declared[s.declare] = true
			b.WriteString(":" + s.declare + " - [0:0]\n")
		}
	}
	for _, s := range steps {
		prefix := "-A " + s.declare + " "
		for rule := range strings.Lines(string(s.rules)) {
			b.WriteString(prefix)
			b.WriteString(rule)
		}
		if s.command != "" {
			b.WriteString(s.command + "\n")
		}
	}
	b.WriteString("COMMIT\n")
	return b.Bytes()
}

// write runs a plan. iptables-legacy replaces the whole table in every run, so it gets only one.
func (p *Program) write(ctx context.Context, table Table, steps []step) error {
	if p.variant == NFT && len(steps) > stepsPerRun {
		return p.transactEach(ctx, table, cut(steps, stepsPerRun)...)
	}
	return p.transact(ctx, table, steps)
}

// transact runs steps in one transaction if it can. In a user namespace
// iptables-nft cannot enlarge its netlink buffer, and then it takes several.
func (p *Program) transact(ctx context.Context, table Table, steps []step) error {
	if len(steps) == 0 {
		return nil
	}
	_, err := p.restore(ctx, script(table, steps))
	if err == nil || len(steps) == 1 || !strings.Contains(err.Error(), "Message too long") {
		return err
	}
	return p.transactEach(ctx, table, steps[:len(steps)/2], steps[len(steps)/2:])
}

func (p *Program) transactEach(ctx context.Context, table Table, runs ...[]step) error {
	for _, steps := range runs {
		if err := p.transact(ctx, table, steps); err != nil {
			return partialError{err}
		}
	}
	return nil
}

// partialError is the error of a write that may have taken effect in part.
type partialError struct{ error }
