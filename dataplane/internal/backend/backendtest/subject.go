// Package backendtest holds every Backend to its contract, against a real
// kernel, and measures it. It touches only namespaces that it made, and knows
// nothing of any one mode. It sends no packets: the conformance suite does.
package backendtest

import (
	"context"
	"os/exec"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// Subject describes one mode. Its functions, and the Backend's methods, are
// called on a thread inside a throwaway namespace. Sockets that they open and
// programs that they run are inside too, but goroutines that they start are not,
// so the package's TestMain should be netns.Main.
type Subject struct {
	New    func(backend.Settings) (backend.Backend, error)
	Remove func(context.Context, state.Family) error

	// Dump lists all kernel objects of the kinds that the mode uses, whoever owns
	// them. The same objects must give the same text.
	Dump func(testing.TB, state.Family) string
	// AddForeign makes objects that belong to someone else.
	AddForeign func(testing.TB, state.Family)
	// Flush wipes the mode's objects, as a firewall reload would.
	Flush   func(testing.TB, state.Family)
	Damages []Damage

	// Rounds is the number of commits in the random test; 40 if zero.
	Rounds int
}

// Damage is one way in which somebody else can spoil the kernel's objects.
type Damage struct {
	Name string
	// Do is given the Service that [Victim] returns, which has been committed.
	Do func(t testing.TB, family state.Family, victim *state.Service)
	// Drift must be among those reported.
	Drift backend.Drift
	// Shared says that the drift is reported for no Service. Otherwise it must be
	// reported for the victim, and nothing may be reported for any other Service.
	Shared bool
	// OnlyListed says that it takes a listing to find the drift, so Inspect need not.
	OnlyListed bool
}

// Settings returns kube-proxy's default settings, with a registry of their own.
func Settings(family state.Family) backend.Settings {
	return backend.Settings{Family: family, MasqueradeMark: 1 << 14, Log: zap.NewNop(), Metrics: prometheus.NewRegistry()}
}

// Inside calls f on a thread in a new network namespace.
func Inside(t testing.TB, f func()) {
	t.Helper()
	ns, err := netns.New()
	check(t, "making a namespace", err)
	defer ns.Close()
	check(t, "entering the namespace", ns.Do(func() error { f(); return nil }))
}

// Command runs a program in the calling thread's namespace, and returns its output.
func Command(t testing.TB, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v: %s", cmd, err, &stderr)
	}
	return string(out)
}

// Created returns the changes that bring Services into being.
func Created(services ...*state.Service) []backend.Change {
	changes := make([]backend.Change, len(services))
	for i, service := range services {
		changes[i].New = service
	}
	return changes
}

// Start does what the agent does when it starts, and returns the Backend and
// the differences that it repaired. The Backend is closed when the test ends.
func (s Subject) Start(t testing.TB, node backend.Node, services []*state.Service) (backend.Backend, []backend.Difference) {
	t.Helper()
	b, err := s.New(Settings(state.FamilyOf(node.Addr)))
	check(t, "New", err)
	t.Cleanup(func() { b.Close() })
	b.Stage(node, Created(services...))
	repaired, err := b.ReadBack(t.Context(), backend.Repair)
	check(t, "the first ReadBack", err)
	check(t, "the first Commit", b.Commit(t.Context()))
	return b, repaired
}

// ExpectInSync fails the test unless the kernel holds exactly what is staged.
func ExpectInSync(t testing.TB, b backend.Backend, when string) {
	t.Helper()
	if found := compare(t, b); len(found) > 0 {
		t.Fatalf("%s: %d differences: %v", when, len(found), found[:min(len(found), 10)])
	}
}

func compare(t testing.TB, b backend.Backend) []backend.Difference {
	t.Helper()
	found, err := b.ReadBack(t.Context(), backend.Compare)
	check(t, "ReadBack", err)
	return found
}

func check(t testing.TB, doing string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", doing, err)
	}
}
