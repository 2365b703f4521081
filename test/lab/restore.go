package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// wrapper stands in for the restore programs while a fault is set. The shell
// gives it the path that it was called by, and so the folder and the program.
const wrapper = `#!/bin/sh
dir=${0%/*}
if [ "$1" != --version ]; then
	. "$dir/fault"
fi
exec "$dir/real/${0##*/}" "$@"
`

// FailRestore makes every restore fail without writing, until Heal.
func (t *IPTables) FailRestore() error {
	return t.setFault(`cat >/dev/null; echo "${0##*/}: failure injected by the lab" >&2; exit 1`)
}

// SlowRestore delays every restore, until Heal.
func (t *IPTables) SlowRestore(delay time.Duration) error {
	return t.setFault(fmt.Sprintf("sleep %.3f", delay.Seconds()))
}

// Heal ends the fault.
func (t *IPTables) Heal() error {
	var errs []error
	for _, name := range t.restorers {
		errs = append(errs, t.link(name, "real/"+name))
	}
	return errors.Join(errs...)
}

func (t *IPTables) setFault(script string) error {
	errs := []error{os.WriteFile(t.path("next"), []byte(script), 0o644), os.Rename(t.path("next"), t.path("fault"))}
	for _, name := range t.restorers {
		errs = append(errs, t.link(name, "wrapper"))
	}
	return errors.Join(errs...)
}

// keepInput saves a restore's input in the file $input, and reads on from there.
const keepInput = `input=$(mktemp "$dir/input-$(date +%s%N)-XXXX"); cat >"$input"; exec <"$input"` + "\n"

// RecordRestore keeps the input of every restore for [IPTables.Recorded], until Heal.
func (t *IPTables) RecordRestore() error { return t.setFault(keepInput) }

// Recorded returns the inputs that have been kept, oldest first.
func (t *IPTables) Recorded() (inputs []string, _ error) {
	paths, err := filepath.Glob(t.path("input-*"))
	if err != nil {
		return nil, err
	}
	for _, path := range paths {
		input, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		if !strings.Contains(string(input), "\n-S ") { // which only lists
			inputs = append(inputs, string(input))
		}
	}
	return inputs, nil
}

// RefuseRestore makes the restores whose input holds some text fail without
// writing, as for a rule that the kernel will not take, until Heal.
func (t *IPTables) RefuseRestore(text string) error {
	if err := os.WriteFile(t.path("refused"), []byte(text), 0o644); err != nil {
		return err
	}
	return t.setFault(keepInput + `if grep -qFf "$dir/refused" "$input"; then echo "${0##*/}: rule refused by the lab" >&2; exit 1; fi`)
}

// StallListings makes the restores that only list hang until they are killed.
func (t *IPTables) StallListings() error {
	return t.setFault(keepInput + `if grep -q '^-S ' "$input"; then echo $$ >>"$dir/stalled"; exec sleep 3600; fi`)
}

// FirstListingHangs reports whether a listing has been stalled, and the first one still is.
func (t *IPTables) FirstListingHangs() bool {
	stalled, _ := os.ReadFile(t.path("stalled"))
	pid, _, found := strings.Cut(string(stalled), "\n")
	_, err := os.Stat("/proc/" + pid)
	return found && err == nil
}
