//go:build integration

package iptables

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend/backendtest"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// recordStates has iptables-nft-restore save the kernel's rules after each run.
func recordStates(t *testing.T) (states func() []string) {
	const separator = "=====\n"
	restore, err := exec.LookPath("iptables-nft-restore")
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	record := filepath.Join(dir, "states")
	wrapper := fmt.Sprintf("#!/bin/sh\n%s \"$@\" && { iptables-nft-save; printf '%s'; } >>%s\n", restore, separator, record)
	for _, name := range []string{"iptables-restore", "iptables-nft-restore"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(wrapper), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	return func() []string {
		saved, err := os.ReadFile(record)
		if err != nil {
			t.Fatal(err)
		}
		return strings.Split(strings.TrimSuffix(string(saved), separator), separator)
	}
}

func TestBetweenTransactionsAServiceIsTranslatedOrRefused(t *testing.T) {
	full := backendtest.Uniform(state.IPv4, 2, 1)
	empty := []*state.Service{backendtest.WithEndpoints(full[0]), backendtest.WithEndpoints(full[1])}
	states := recordStates(t)
	backendtest.Inside(t, func() {
		node := backendtest.Node(state.IPv4)
		b, _ := subject(xtables.NFT).Start(t, node, []*state.Service{full[0], empty[1]})
		started := len(states())
		b.Stage(node, []backend.Change{{Old: full[0], New: empty[0]}, {Old: empty[1], New: full[1]}})
		if err := b.Commit(t.Context()); err != nil {
			t.Fatal(err)
		}
		backendtest.ExpectInSync(t, b, "after the change")
		for i, rules := range states()[started-1:] {
			for _, service := range full {
				if !strings.Contains(rules, xtables.Comment(string(service.Name)+":http")) {
					t.Errorf("after %d transactions, no rule is for %s", i, service.Name)
				}
			}
		}
	})
}
