package xtables

import (
	"context"
	"slices"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

// audit is a backend.Audit.
type audit struct {
	rules *Ruleset
	found listing
}

// BeginAudit implements backend.BackgroundAuditor.
func (r *Ruleset) BeginAudit() backend.Audit {
	r.written = map[Chain]bool{}
	return &audit{rules: r}
}

func (a *audit) Read(ctx context.Context) (err error) {
	a.found, err = a.rules.program.list(ctx, a.rules.owns)
	return err
}

func (a *audit) Clean() bool {
	r, written := a.rules, a.rules.written
	r.written = nil
	return !slices.ContainsFunc(r.chains.Compare(a.found.chains, backend.Compare), func(e chainEdit) bool { return !written[e.Key] && !a.skipped(e) }) &&
		!slices.ContainsFunc(r.hooks.Compare(a.found.hooks, backend.Compare), func(e hookEdit) bool { return !written[e.Key.From] })
}

// skipped reports whether a chain that seems missing is there. The kernel's listing
// passes over some chains if others are deleted meanwhile.
func (a *audit) skipped(edit chainEdit) bool {
	program := a.rules.program
	if program.variant != NFT || edit.Drift() != backend.Missing {
		return false
	}
	exists, _ := HasChain(program.family, NFT, edit.Key)
	return exists
}

// noteWrite keeps an audit that is under way from taking our own write for drift.
func (r *Ruleset) noteWrite(chains []chainEdit, hooks []hookEdit) {
	if r.written == nil {
		return
	}
	for _, edit := range chains {
		r.written[edit.Key] = true
	}
	for _, edit := range hooks {
		r.written[edit.Key.From] = true
	}
}
