package backendtest

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// Run tests the contract in both families, each case in its own namespace.
func Run(t *testing.T, s Subject) {
	for _, family := range state.Families {
		run := func(name string, test func(*testing.T, state.Family)) {
			t.Run(fmt.Sprint(family, "/", name), func(t *testing.T) { Inside(t, func() { test(t, family) }) })
		}
		run("follows random edits", s.followsEdits)
		run("catches up after a restart", s.catchesUp)
		run("reports staged changes until they are committed", s.reportsStaged)
		run("notices and repairs a flush", s.repairsFlush)
		run("commits after an unnoticed flush", s.commitsAfterFlush)
		run("removes its own objects and no others", s.removes)
		t.Run(fmt.Sprint(family, "/takes none of its own writes for drift"), func(t *testing.T) { s.readsBesideWrites(t, family) })
		for _, damage := range s.Damages {
			run("repairs "+damage.Name, func(t *testing.T, family state.Family) { s.repairsDamage(t, family, damage) })
		}
	}
}

func (s Subject) followsEdits(t *testing.T, family state.Family) {
	g := NewGenerator(1+uint64(family), family)
	b, _ := s.Start(t, g.Node(), g.Services())
	ExpectInSync(t, b, "after the first commit")
	rounds := cmp.Or(s.Rounds, 40)
	for round := 1; round <= rounds; round++ {
		for range 1 + round%3 {
			b.Stage(g.Edit())
		}
		when := fmt.Sprint("round ", round)
		check(t, when, b.Commit(t.Context()))
		ExpectInSync(t, b, when)
		if round%8 != 0 && round != rounds {
			continue
		}
		before := s.Dump(t, family)
		check(t, "Close", b.Close())
		restarted, repaired := s.Start(t, g.Node(), g.Services())
		if len(repaired) > 0 {
			t.Fatalf("%s: a restarted Backend found differences: %v", when, repaired)
		}
		s.expectDump(t, family, before, when+": a restart")
		b = restarted
	}
}

func (s Subject) catchesUp(t *testing.T, family state.Family) {
	g := NewGenerator(3, family)
	for restart := range 4 {
		b, repaired := s.Start(t, g.Node(), g.Services())
		if len(repaired) == 0 {
			t.Fatalf("start %d: no difference was found, though Services had changed", restart)
		}
		ExpectInSync(t, b, fmt.Sprint("start ", restart))
		check(t, "Close", b.Close())
		for range 10 {
			g.Edit()
		}
	}
}

func (s Subject) reportsStaged(t *testing.T, family state.Family) {
	b, node, victim := s.startWithVictim(t, family)
	before := s.Dump(t, family)
	changed := WithEndpoints(victim, SpareEndpoint(family, 0))
	b.Stage(node, []backend.Change{{Old: victim, New: changed}})
	expectReported(t, "ReadBack", compare(t, b), victim.Name)
	expectReported(t, "Inspect", inspect(t, b, changed), victim.Name)
	s.expectDump(t, family, before, "Stage, Compare or Inspect")
	check(t, "Commit", b.Commit(t.Context()))
	ExpectInSync(t, b, "after the commit")
}

func (s Subject) repairsDamage(t *testing.T, family state.Family, damage Damage) {
	b, _, victim := s.startWithVictim(t, family)
	if found := inspect(t, b, victim); len(found) > 0 {
		t.Fatalf("before any damage, Inspect found %v", found)
	}
	damage.Do(t, family, victim)
	damaged := s.Dump(t, family)

	want := victim.Name
	if damage.Shared {
		want = ""
	}
	found := compare(t, b)
	if !slices.ContainsFunc(found, func(d backend.Difference) bool { return d.Service == want && d.Drift == damage.Drift }) {
		t.Fatalf("nothing is reported as %s for Service %q: %#v", damage.Drift, want, found)
	}
	for _, d := range found {
		if d.Object == "" || !damage.Shared && d.Service != "" && d.Service != victim.Name {
			t.Errorf("wrongly reported: %#v", d)
		}
	}
	if !damage.Shared && !damage.OnlyListed {
		expectReported(t, "Inspect", inspect(t, b, victim), victim.Name)
	}
	check(t, "Commit", b.Commit(t.Context()))
	s.expectDump(t, family, damaged, "Compare, Inspect, or an empty Commit after them,")
	if err := b.Audit(t.Context(), backend.NewLock()); !errors.Is(err, backend.ErrDrift) {
		t.Fatalf("Audit = %v, want it to find drift", err)
	}
	s.repair(t, family, b)
}

func inspect(t *testing.T, b backend.Backend, service *state.Service) []backend.Difference {
	t.Helper()
	found, err := b.Inspect(t.Context(), backend.NewLock(), service)
	check(t, "Inspect", err)
	return found
}

func expectReported(t *testing.T, by string, found []backend.Difference, service state.Name) {
	t.Helper()
	if !slices.ContainsFunc(found, func(d backend.Difference) bool { return d.Service == service }) {
		t.Fatalf("%s reports nothing for Service %q: %v", by, service, found)
	}
}

func (s Subject) readsBesideWrites(t *testing.T, family state.Family) {
	ns, err := netns.New()
	check(t, "making a namespace", err)
	defer ns.Close()
	g, lock := NewGenerator(6, family), backend.NewLock()
	var b backend.Backend
	check(t, "starting", ns.Do(func() error {
		b, _ = s.Start(t, g.Node(), g.Services())
		return nil
	}))
	var written atomic.Bool
	var readers errgroup.Group
	keepReading := func(read func() ([]backend.Difference, error)) {
		readers.Go(func() error {
			return ns.Do(func() error {
				for last := false; !last; {
					last = written.Load()
					if found, err := read(); err != nil || len(found) > 0 {
						return cmp.Or(err, fmt.Errorf("found %v", found))
					}
				}
				return nil
			})
		})
	}
	keepReading(func() ([]backend.Difference, error) { return nil, b.Audit(t.Context(), lock) })
	services := g.Services()
	keepReading(func() ([]backend.Difference, error) {
		services = append(services[1:], services[0])
		return b.Inspect(t.Context(), lock, services[0])
	})
	err = ns.Do(func() error {
		return backend.Each(t.Context(), lock, slices.Values(make([]int, cmp.Or(s.Rounds, 40))), func(int) error {
			b.Stage(g.Edit())
			return b.Commit(t.Context())
		})
	})
	written.Store(true)
	check(t, "reading beside writes", errors.Join(err, readers.Wait()))
}

func (s Subject) repairsFlush(t *testing.T, family state.Family) {
	b, _, _ := s.startWithVictim(t, family)
	expectIntact(t, b, true)
	s.Flush(t, family)
	expectIntact(t, b, false)
	s.repair(t, family, b)
	expectIntact(t, b, true)
}

// A Commit may fail on a kernel that is not as it believed, but not for ever,
// and it may not blame a Service.
func (s Subject) commitsAfterFlush(t *testing.T, family state.Family) {
	b, node, victim := s.startWithVictim(t, family)
	s.Flush(t, family)
	b.Stage(node, []backend.Change{{Old: victim, New: WithEndpoints(victim, SpareEndpoint(family, 0))}})
	if err := b.Commit(t.Context()); err != nil {
		if refusal, refused := errors.AsType[backend.Refusal](err); refused {
			t.Fatalf("a flush was blamed on Services: %v", map[state.Name]error(refusal))
		}
		check(t, "the second Commit", b.Commit(t.Context()))
	}
	intact, err := b.Intact(t.Context())
	check(t, "Intact", err)
	if !intact {
		s.repair(t, family, b)
	}
	ExpectInSync(t, b, "after the commit")
}

func (s Subject) removes(t *testing.T, family state.Family) {
	s.AddForeign(t, family)
	before := s.Dump(t, family)
	check(t, "Remove with nothing to remove", s.Remove(t.Context(), family))

	g := NewGenerator(4, family)
	b, _ := s.Start(t, g.Node(), g.Services())
	for range 5 {
		b.Stage(g.Edit())
		check(t, "Commit", b.Commit(t.Context()))
	}
	ExpectInSync(t, b, "beside foreign objects")
	if s.Dump(t, family) == before {
		t.Fatal("Dump does not show the Backend's objects")
	}
	check(t, "Remove in the other family", s.Remove(t.Context(), 1-family))
	ExpectInSync(t, b, "after Remove in the other family")
	check(t, "Close", b.Close())
	for range 2 {
		check(t, "Remove", s.Remove(t.Context(), family))
		s.expectDump(t, family, before, "running and being removed")
	}
}

func (s Subject) startWithVictim(t *testing.T, family state.Family) (backend.Backend, backend.Node, *state.Service) {
	g, victim := NewGenerator(5, family), Victim(family)
	b, _ := s.Start(t, g.Node(), append(g.Services(), victim))
	return b, g.Node(), victim
}

func (s Subject) repair(t *testing.T, family state.Family, b backend.Backend) {
	t.Helper()
	before := s.Dump(t, family)
	found, err := b.ReadBack(t.Context(), backend.Repair)
	check(t, "ReadBack", err)
	if len(found) == 0 {
		t.Fatal("Repair found nothing to repair")
	}
	s.expectDump(t, family, before, "ReadBack with Repair")
	check(t, "Commit", b.Commit(t.Context()))
	ExpectInSync(t, b, "after repairing")
}

func (s Subject) expectDump(t *testing.T, family state.Family, want, culprit string) {
	t.Helper()
	if diff := gocmp.Diff(want, s.Dump(t, family)); diff != "" {
		t.Fatalf("%s changed the kernel (-before +after):\n%s", culprit, diff)
	}
}

func expectIntact(t *testing.T, b backend.Backend, want bool) {
	t.Helper()
	intact, err := b.Intact(t.Context())
	check(t, "Intact", err)
	if intact != want {
		t.Fatalf("Intact = %v, want %v", intact, want)
	}
}
