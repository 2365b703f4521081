package reconcile_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/checkpoint"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/reconcile"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	seeds      = 100
	steps      = 60
	syncPeriod = 5 * time.Second
	mode       = "fake"
)

var names = []state.Name{"default/a", "default/b", "default/c", "default/d", "default/e"}

// simulation is a cluster, and one node with its kernel, its disk and its current
// agent. The agent is the real desired state, reconciler and checkpoint rules.
type simulation struct {
	t    *testing.T
	rand *rand.Rand

	// history has the cluster's Services at each revision.
	history []rules
	marker  *checkpoint.Marker
	saved   *checkpoint.Checkpoint

	desired *desired.State
	ctx     context.Context
	stop    func()
	running sync.WaitGroup

	mu     sync.Mutex // guards history and the rest
	kernel kernel
	// reached has, for each Service, the revision that its rules have reached since the last flush.
	reached     rules
	everRefused map[state.Name]bool
	// unnoticed says that the rules were damaged, and the agent has not read them since.
	unnoticed, everDamaged bool
	auditBegan             time.Time
}

// event is one thing that can happen to a simulation.
type event func(*simulation)

// simulate runs, for each seed, a random schedule of the events and then finish.
// Every write is checked, and so is the status after every event.
func simulate(t *testing.T, finish event, events ...event) {
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := &simulation{
					t: t, rand: rand.New(rand.NewPCG(seed, 0)), history: []rules{{}},
					kernel: kernel{refused: map[state.Name]bool{}}, reached: rules{}, everRefused: map[state.Name]bool{},
				}
				s.start()
				defer func() { s.stop() }()
				for range steps {
					events[s.rand.IntN(len(events))](s)
					// The gaps are shorter than a write, than a retry, than a tick, and longer.
					s.wait(time.Duration(s.rand.Int64N(int64(10*time.Millisecond) << s.rand.IntN(9))))
				}
				finish(s)
			})
		})
	}
}

func (s *simulation) wait(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
	s.checkStatus()
}

func (s *simulation) edit(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *simulation) revision() uint64 { return uint64(len(s.history) - 1) }

func (s *simulation) anyName() state.Name { return names[s.rand.IntN(len(names))] }

func (s *simulation) status() desired.Progress { return s.desired.Status().Families[0] }

// start starts an agent that has not reached a replica.
func (s *simulation) start() {
	initial := checkpoint.Assess(s.saved, s.marker, mode, s.kernel.rules != nil)
	if initial.View != nil {
		initial.View = initial.View.Clone()
	}
	s.desired = desired.New(initial, desired.Options{
		ReportDue: func() {},
		WriteAhead: func(versions state.Versions, digests state.Digests) {
			s.marker = &checkpoint.Marker{Versions: versions, Digests: digests, Mode: mode}
		},
	})
	r := reconcile.New(s.desired, reconcile.Options{
		Family: state.IPv4, Backend: &fakeBackend{simulation: s, staged: rules{}},
		NodeSource: bystanders{}, Flows: bystanders{}, HealthPorts: bystanders{}, KubeProxyRunning: func() bool { return false },
		SyncPeriod: syncPeriod, RepairDrift: true, Log: zap.NewNop(),
	})
	ctx, cancel := context.WithCancel(s.t.Context())
	s.ctx, s.stop = ctx, func() {
		cancel()
		s.running.Wait()
	}
	s.running.Go(func() {
		if err := r.Run(ctx); err != nil {
			s.t.Errorf("Run: %v", err)
		}
	})
}

// entryOf returns a Service whose one endpoint has the version as its port.
func entryOf(name state.Name, version uint64) *state.Entry {
	if version == 0 {
		return nil
	}
	spec := state.Spec{
		Ports:    []state.PortSpec{{Protocol: state.TCP, Port: 80}},
		Families: []state.Addresses{{ClusterIP: netip.AddrFrom4([4]byte{10, 96, 0, name[len(name)-1]})}},
	}
	endpoint := state.Endpoint{Role: state.RoleCluster, Target: netip.AddrPortFrom(netip.MustParseAddr("10.244.0.1"), uint16(version))}
	return state.NewEntry(name, spec.Encode(), []state.Record{endpoint.Encode()})
}

func versionOf(service *state.Service) uint64 {
	if service == nil {
		return 0
	}
	return uint64(service.Ports[0].Cluster.At(0).Port())
}

// deliver brings the agent's view up to date, as a replica does.
func (s *simulation) deliver() {
	var want state.Layer
	patch := &pb.Patch{Layer: state.Cluster.Proto()}
	for _, name := range names {
		want.Put(name, entryOf(name, s.history[s.revision()][name]))
		if change := state.Diff(name, s.desired.Stack(name)[state.Cluster], want.Get(name)); change != nil {
			patch.Changes = append(patch.Changes, change)
		}
	}
	patch.Digest = want.Digest().Bytes()
	update := s.desired.View().Begin()
	if err := update.Add(patch); err != nil {
		s.t.Fatal(err)
	}
	if err := s.desired.Accept(update, s.revision(), state.Versions{Services: s.revision()}); err != nil {
		s.t.Fatal(err)
	}
}

// update creates, changes or deletes a Service.
func (s *simulation) update() {
	next, name := maps.Clone(s.history[s.revision()]), s.anyName()
	next[name] = s.revision() + 1
	if s.rand.IntN(4) == 0 {
		delete(next, name)
	}
	s.edit(func() { s.history = append(s.history, next) })
	s.deliver()
}

func (s *simulation) save() {
	if snapshot, _ := s.desired.Snapshot(); snapshot.Origin == desired.Replica {
		s.saved = &checkpoint.Checkpoint{View: snapshot.View, Versions: snapshot.Versions}
	}
}

// crash restarts the agent without saving the checkpoint.
func (s *simulation) crash() {
	s.stop()
	s.start()
}

func (s *simulation) reboot() {
	s.stop()
	s.flush()
	s.marker = nil
	s.start()
}

func (s *simulation) flush() {
	s.edit(func() { s.kernel.rules, s.reached, s.unnoticed, s.everDamaged = nil, rules{}, true, true })
}

// drift deletes one Service's rules, which only an audit can find.
func (s *simulation) drift() {
	name := s.anyName()
	s.edit(func() {
		delete(s.kernel.rules, name)
		s.unnoticed, s.everDamaged = true, true
	})
}

func (s *simulation) toggleFailing() { s.edit(func() { s.kernel.failing = !s.kernel.failing }) }

func (s *simulation) toggleRefused() {
	name := s.anyName()
	s.edit(func() { s.kernel.refused[name] = !s.kernel.refused[name] })
}

// barrier asks to be told when the view so far is in the kernel, and checks the answer.
func (s *simulation) barrier() {
	ctx, desiredState := s.ctx, s.desired
	if desiredState.Origin() != desired.Replica {
		return
	}
	asked := s.revision()
	s.running.Go(func() {
		if desiredState.AwaitApplied(ctx) == nil {
			s.edit(func() { s.checkReached("a barrier passed", asked, desiredState.Status().Families[0]) })
		}
	})
	synctest.Wait()
}

// checkWrite fails for a write that takes a Service back to before what its rules
// have reached. Version 0 deletes them, which a refused Service may need.
func (s *simulation) checkWrite(name state.Name, version uint64) {
	if version == 0 && s.everRefused[name] {
		return
	}
	for revision := s.reached[name]; revision <= s.revision(); revision++ {
		if s.history[revision][name] == version {
			s.reached[name] = revision
			return
		}
	}
	s.t.Errorf("%s has reached revision %d, and is now written at version %d", name, s.reached[name], version)
}

// checkReached fails unless each Service that is not isolated has its rules of a revision, or of a later one.
func (s *simulation) checkReached(claim string, revision uint64, progress desired.Progress) {
	for _, name := range names {
		ok := s.unnoticed || progress.Isolated[name] != nil
		for _, services := range s.history[revision:] {
			ok = ok || services[name] == s.kernel.rules[name]
		}
		if !ok {
			s.t.Errorf("%s at revision %d, but the kernel has %s at version %d", claim, revision, name, s.kernel.rules[name])
		}
	}
}

// checkStatus fails if the status claims more than the kernel holds.
func (s *simulation) checkStatus() {
	s.mu.Lock()
	defer s.mu.Unlock()
	status := s.desired.Status()
	progress := status.Families[0]
	if status.Origin == desired.Replica && progress.PendingSince.IsZero() {
		s.checkReached("nothing is pending", s.revision(), progress)
	}
	// Drift and isolation can take rules away again, which the status shows apart from the revision.
	if status.AppliedRevision > 0 && !s.everDamaged && len(s.everRefused) == 0 {
		s.checkReached("the status says applied", status.AppliedRevision, progress)
	}
}

// expectRules fails unless the kernel holds exactly these, and nothing is pending.
func (s *simulation) expectRules(when string, want rules) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !maps.Equal(s.kernel.rules, want) {
		s.t.Errorf("%s, the kernel has %v, want %v", when, s.kernel.rules, want)
	}
	if progress := s.status(); !progress.PendingSince.IsZero() || progress.Err != nil {
		s.t.Errorf("%s, the status is %+v", when, progress)
	}
}

// converge ends the faults and reconnects. The kernel must then hold the cluster's Services.
func (s *simulation) converge() {
	s.edit(func() { s.kernel.failing, s.kernel.refused = false, map[state.Name]bool{} })
	s.deliver()
	s.wait(2 * syncPeriod)
	// A Service's retries may have slowed to one in five minutes.
	for range 5 * 60 {
		if len(s.status().Isolated) > 0 {
			s.wait(time.Second)
		}
	}
	s.wait(time.Second)
	s.expectRules("after the faults", s.history[s.revision()])
	if status := s.desired.Status(); status.AppliedRevision != s.revision() || len(status.Families[0].Isolated) > 0 {
		s.t.Errorf("at revision %d, the status is %+v", s.revision(), status)
	}
}

// deletedSince reports whether a Service was absent at any revision from the given one on.
func (s *simulation) deletedSince(name state.Name, revision uint64) bool {
	return slices.ContainsFunc(s.history[revision:], func(services rules) bool { return services[name] == 0 })
}
