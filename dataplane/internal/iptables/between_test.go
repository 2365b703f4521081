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

// audit reports whether an audit finds the kernel clean. Changes are made before and after it reads.
func audit(t *testing.T, b backend.Backend, change func()) bool {
	audit := b.(backend.BackgroundAuditor).BeginAudit()
	change()
	if err := audit.Read(t.Context()); err != nil {
		t.Fatal(err)
	}
	change()
	return audit.Clean()
}

func TestABackgroundAuditFindsEachDamageAndNoChangeOfOurOwn(t *testing.T) {
	for _, variant := range variants {
		s, node, victim := subject(variant), backendtest.Node(state.IPv4), backendtest.Victim(state.IPv4)
		services := backendtest.Uniform(state.IPv4, 100, 2)
		backendtest.Inside(t, func() {
			b, _ := s.Start(t, node, append(services, victim))
			commit := func() {
				if err := b.Commit(t.Context()); err != nil {
					t.Fatal(err)
				}
			}
			if !audit(t, b, func() {
				changed := backendtest.WithEndpoints(services[1], backendtest.SpareEndpoint(state.IPv4, len(services)))
				b.Stage(node, []backend.Change{{Old: services[0]}, {Old: services[1], New: changed}})
				services = services[2:]
				commit()
			}) {
				t.Fatalf("%s: our own changes were taken for drift", variant)
			}
			for _, damage := range s.Damages {
				damage.Do(t, state.IPv4, victim)
				if audit(t, b, func() {}) {
					t.Errorf("%s: %s went unnoticed", variant, damage.Name)
				}
				if _, err := b.ReadBack(t.Context(), backend.Repair); err != nil {
					t.Fatal(err)
				}
				commit()
				if !audit(t, b, func() {}) {
					t.Errorf("%s: %s is still suspected once repaired", variant, damage.Name)
				}
			}
		})
	}
}
