// Package desired holds the node's view, and for each IP family what has changed
// in it and how much of it is in the kernel. The stream puts updates in, each
// family's reconciler takes changes from its Queue, and reports and health checks
// read the Status. The package never touches the kernel, the disk or the network.
package desired

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/wake"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Origin says where the view came from, which decides whether it may be written.
type Origin uint8

const (
	// NoView means that there is no checkpoint, and no replica has answered.
	NoView Origin = iota
	// SupersededCheckpoint is older than the rules of another mode, and is never written.
	SupersededCheckpoint
	// OutdatedCheckpoint may be older than the rules, and is written only if they are gone.
	OutdatedCheckpoint
	// CurrentCheckpoint has the very view that was last given to the kernel.
	CurrentCheckpoint
	// Replica means that a replica has sent or confirmed the view during this run.
	Replica
)

// Snapshot is the view, and what is known about it, at one moment.
type Snapshot struct {
	View   *state.View
	Origin Origin
	// Versions are the newest resource versions that the node has forwarded by.
	Versions state.Versions
	// Node is the Node's record as rules use it: the view's, completed from what
	// was last known. It is nil if the Node has never been seen.
	Node *state.Entry
	// Replicas are the control plane's addresses, as last heard.
	Replicas []string
	// RulesOfUnknownAge says that an earlier run left rules, and no marker of their versions.
	RulesOfUnknownAge bool
}

// Generation identifies the view as one update left it.
type Generation struct {
	number   uint64 // rises with each update
	stream   uint64 // counts the streams opened until then
	revision uint64 // means something only on that stream
	digests  state.Digests
}

// Options connect a State to the rest of the agent.
type Options struct {
	Started time.Time
	// WriteAhead is called for each update before any Queue gives it out. It may block briefly.
	WriteAhead func(state.Versions, state.Digests)
	// ReportDue is called when the Status has changed enough to be reported. It must not block.
	ReportDue func()
	Metrics   prometheus.Registerer
}

// State is safe for concurrent use, but only one goroutine may update the view.
type State struct {
	options Options
	metrics metrics
	changed wake.Signal

	// writingAhead keeps an update from being taken until WriteAhead has returned.
	// It is apart from mu so that a slow disk does not delay health checks.
	writingAhead sync.Mutex

	mu         sync.Mutex
	current    Snapshot
	generation Generation
	lastCommit state.Versions // as the replica sent them
	stream     uint64         // counts the streams opened
	queues     []*Queue
	news       News
	progressed chan struct{} // is closed and replaced after each sync
}

// New returns a State that starts from what an earlier run left.
func New(initial Snapshot, options Options) *State {
	initial.View = cmp.Or(initial.View, &state.View{})
	initial.rememberNode()
	s := &State{options: options, metrics: newMetrics(options.Metrics), changed: wake.New(), current: initial, progressed: make(chan struct{})}
	if initial.Origin != NoView {
		s.advance(0)
	}
	return s
}

// OpenStream returns what a new stream's hello says about the view. From now
// on, the Status has only that stream's revisions.
func (s *State) OpenStream() *pb.Hello {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stream, s.news.Writes = s.stream+1, nil
	c := s.current
	hello := &pb.Hello{Digests: c.View.Digests().Proto(), Versions: c.Versions.Proto(), Outdated: c.Origin < CurrentCheckpoint}
	hello.Cluster = c.View.Stack(state.Unnamed).Identity()
	if c.Origin != Replica {
		hello.StartedUnixMs = s.options.Started.UnixMilli()
		if c.RulesOfUnknownAge {
			// These make the replica list afresh, and only that is surely no older than the rules.
			hello.Versions = state.Versions{Services: math.MaxUint64, Slices: math.MaxUint64, Nodes: math.MaxUint64}.Proto()
		}
	}
	return hello
}

// View returns the view itself, which only the goroutine that calls Accept may read.
func (s *State) View() *state.View { return s.current.View }

// Accept commits an update of View, and queues what it changed for every family. It
// fails with state.ErrOtherCluster for a view that this node has no part in.
func (s *State) Accept(update *state.Update, revision uint64, versions state.Versions) error {
	s.writingAhead.Lock()
	defer s.writingAhead.Unlock()
	if err := s.commit(update, revision, versions); err != nil {
		return err
	}
	s.options.WriteAhead(s.current.Versions, s.generation.digests)
	s.changed.Raise()
	for _, q := range s.queues {
		q.ready.Raise()
	}
	return nil
}

func (s *State) commit(update *state.Update, revision uint64, versions state.Versions) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	held, offered := s.current.View.Stack(state.Unnamed), update.Stack(state.Unnamed)
	if offered != held {
		if err := offered.CheckCluster(held.Identity()); err != nil {
			return err
		}
	}
	err := update.Commit(func(name state.Name, before, after *state.Entry) {
		s.metrics.count(name, before, after)
		// An event from before the start says nothing about how fast this agent is.
		triggers := slices.DeleteFunc(update.Triggers[name], func(at time.Time) bool { return !at.After(s.options.Started) })
		delete(update.Triggers, name) // the Service may have changed in another layer too
		for _, q := range s.queues {
			q.queued.add(name, triggers)
		}
	})
	if err != nil {
		return err
	}
	if offered != held {
		s.current.rememberNode()
	}
	s.current.Origin, s.current.Versions = Replica, s.versionsAfter(versions)
	s.lastCommit = versions
	s.advance(revision)
	for _, q := range s.queues {
		q.queuedSince = cmp.Or(q.queuedSince, time.Now())
		s.metrics.lastQueued.WithLabelValues(q.progress.Family.String()).SetToCurrentTime()
	}
	return nil
}

// versionsAfter returns the node's versions after a commit. A lagging replica can
// have the same view under older versions, if a change was made and then undone.
// So a version falls only when a replica has changed the view on the strength of
// it, as it does after etcd is restored from a backup.
func (s *State) versionsAfter(commit state.Versions) state.Versions {
	held, previous := s.current.Versions, s.lastCommit
	if firstOnStream := s.generation.stream != s.stream; firstOnStream {
		if s.current.View.Digests() != s.generation.digests {
			return commit
		}
		previous = commit
	}
	pick := func(held, previous, now uint64) uint64 {
		if now == previous {
			return max(held, now)
		}
		return now
	}
	return state.Versions{
		Services: pick(held.Services, previous.Services, commit.Services),
		Slices:   pick(held.Slices, previous.Slices, commit.Slices),
		Nodes:    pick(held.Nodes, previous.Nodes, commit.Nodes),
	}
}

func (s *State) advance(revision uint64) {
	s.generation = Generation{s.generation.number + 1, s.stream, revision, s.current.View.Digests()}
}

// Replicas returns the control plane's addresses, which the caller must not change.
func (s *State) Replicas() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current.Replicas
}

func (s *State) SetReplicas(replicas []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Equal(s.current.Replicas, replicas) {
		s.current.Replicas = replicas
		s.changed.Raise()
	}
}

// Changed tells its one receiver that a Snapshot may have something new.
func (s *State) Changed() <-chan struct{} { return s.changed }

// Snapshot returns a copy, and the revision that the view's replica gave it.
func (s *State) Snapshot() (_ Snapshot, revision uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	snapshot := s.current
	snapshot.View = snapshot.View.Clone()
	return snapshot, s.generation.revision
}

func (s *State) Origin() Origin {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current.Origin
}

// Stack returns one Service's entries, as Snapshot.Stack does.
func (s *State) Stack(name state.Name) state.Stack {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current.Stack(name)
}
