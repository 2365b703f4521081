package xtables

import (
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
)

func inTable(table Table, chains []chainEdit) []chainEdit {
	return slices.DeleteFunc(slices.Clone(chains), func(e chainEdit) bool { return e.Key.Table != table })
}

func fromTable(table Table, hooks []hookEdit) []hookEdit {
	return slices.DeleteFunc(slices.Clone(hooks), func(e hookEdit) bool { return e.Key.From.Table != table })
}

// additions returns edits that give chains all the rules that they gain, and
// take none away.
func additions(edits []chainEdit) (additive []chainEdit) {
	for _, edit := range edits {
		if edit.Drift() == backend.Missing || without(edit.Want.Value, edit.Held.Value) != "" {
			edit.Want.Value += without(edit.Held.Value, edit.Want.Value+unreadable)
			additive = append(additive, edit)
		}
	}
	return additive
}

// without returns the rules that are not among the others.
func without(rules, others Rules) Rules {
	among := map[string]bool{}
	for rule := range strings.Lines(string(others)) {
		among[rule] = true
	}
	var rest strings.Builder
	for rule := range strings.Lines(string(rules)) {
		if !among[rule] {
			rest.WriteString(rule)
		}
	}
	return Rules(rest.String())
}
