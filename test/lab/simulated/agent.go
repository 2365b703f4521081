// Package simulated stands in for agents by the thousand. A simulated agent
// speaks the whole protocol over a connection of its own, but has no kernel and,
// unless asked to, keeps no view. It shares no code with the real agent's stream.
package simulated

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// The pause after every replica has been tried grows from minPause to maxPause.
const (
	minPause = 100 * time.Millisecond
	maxPause = 3 * time.Second
)

// Options describe a simulated agent.
type Options struct {
	Node string
	// Replicas are the gRPC addresses, which are tried in random order.
	Replicas []string
	// DialOptions replace the default, which is no TLS.
	DialOptions []grpc.DialOption
	// Mode and Version are what the agent says of itself; "nftables" and
	// "simulated" by default.
	Mode, Version string
	// Shadow has the agent say that it is one.
	Shadow bool
	// Verify keeps the view and checks every digest, as a real agent does.
	// Otherwise the agent takes the replica's word for its digests, and needs a
	// whole layer again whenever it has missed a change to it.
	Verify bool
	// Condition is the one that the agent starts in.
	Condition Condition
	// OnUpdate, if set, is called on the receiving goroutine at each commit.
	OnUpdate func(Update)
	// OnDrained, if set, is called there with each answer to [Agent.Drain].
	OnDrained func(*pb.Drained)
}

// Condition is how an agent pretends to be doing. The zero Condition is healthy,
// with every update in the kernel the moment that it arrives.
type Condition struct {
	// Stuck applies nothing more, so the node falls behind at the next change.
	Stuck bool
	// Error is why syncs fail. It implies Stuck.
	Error string
	// Unhealthy fails the node's /livez.
	Unhealthy bool
	// Silent sends nothing after the hello, so the node turns stale.
	Silent bool
	// Proxy is what is said to serve the node.
	Proxy pb.Proxy
	// Faults are reported, and an isolated Service is also named in answers.
	Faults []*pb.ServiceFault
	// Differences are what a reading of the kernel finds.
	Differences []string
	// SyncDuration is how long each sync is said to take.
	SyncDuration time.Duration
}

func (c Condition) applies() bool { return !c.Stuck && c.Error == "" }

// Update is one update as it arrived.
type Update struct {
	Node string
	// At is when its last message was received.
	At       time.Time
	Revision uint64
	Digests  state.Digests
	Versions state.Versions
	// Bytes is the size of its messages.
	Bytes int
	// Resumed says that it is the first of its stream.
	Resumed bool
	// Services names those in its uncompressed changes, which small rounds have.
	// It is empty unless the agent verifies.
	Services []state.Name
}

// Status is what an agent has been through.
type Status struct {
	// Replica is the address of the replica that serves it, or empty.
	Replica string
	// Stale is what that replica last said of itself.
	Stale bool
	// ReportPeriod is what that replica last asked for.
	ReportPeriod time.Duration
	// Last is the newest update.
	Last Update
	// Bytes counts all protocol messages received.
	Bytes int
	// Mismatches counts the updates that failed verification.
	Mismatches int
	// Err is why the last stream ended.
	Err error
}

type write struct {
	revision uint64
	at       time.Time
}

// Agent is a running simulated agent. It is safe for concurrent use.
type Agent struct {
	options              Options
	stop                 context.CancelFunc
	stopped              chan struct{}
	reportDue, drainsDue chan struct{}

	mu        sync.Mutex
	status    Status
	condition Condition
	view      state.View // empty unless it verifies
	applied   Update
	appliedAt time.Time
	// waitingSince is when the oldest update that is not applied came.
	waitingSince time.Time
	draining     []string
	writes       []write // since the last report
}

// Start starts an agent, which stays connected to some replica until ctx ends
// or it is stopped. It does not wait.
func Start(ctx context.Context, options Options) *Agent {
	options.Mode, options.Version = cmp.Or(options.Mode, "nftables"), cmp.Or(options.Version, "simulated")
	ctx, stop := context.WithCancel(ctx)
	a := &Agent{options: options, stop: stop, stopped: make(chan struct{}), condition: options.Condition}
	a.reportDue, a.drainsDue = make(chan struct{}, 1), make(chan struct{}, 1)
	go a.run(ctx)
	return a
}

// Node returns the name of the agent's node.
func (a *Agent) Node() string { return a.options.Node }

// Stop closes the agent's connection, and waits until it has.
func (a *Agent) Stop() {
	a.stop()
	<-a.stopped
}

// Status returns the agent's state at this moment.
func (a *Agent) Status() Status {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.status
}

// View returns a copy of the view, which is empty unless the agent verifies.
func (a *Agent) View() *state.View {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.view.Clone()
}

// Set changes the agent's condition, and reports it.
func (a *Agent) Set(condition Condition) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.condition = condition
	a.sync()
}

// Drain asks the replica about a pod, as a preStop hook would.
func (a *Agent) Drain(address string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.draining = append(a.draining, address)
	select {
	case a.drainsDue <- struct{}{}:
	default:
	}
}

// sync applies the newest update if the condition allows. It needs the lock.
func (a *Agent) sync() {
	if a.condition.applies() && !a.waitingSince.IsZero() {
		a.applied, a.appliedAt, a.waitingSince = a.status.Last, time.Now(), time.Time{}
		a.writes = append(a.writes[:min(len(a.writes), state.MaxNews-1)], write{a.applied.Revision, a.appliedAt})
	}
	select {
	case a.reportDue <- struct{}{}:
	default:
	}
}

func (a *Agent) run(ctx context.Context) {
	defer close(a.stopped)
	var last string
	for pause := minPause; ctx.Err() == nil; pause = min(2*pause, maxPause) {
		for _, address := range a.candidates(last) {
			if a.watch(ctx, address) {
				last, pause = address, minPause
				break
			}
		}
		select {
		case <-time.After(pause/2 + rand.N(pause/2)):
		case <-ctx.Done():
		}
	}
}

// candidates returns the replicas in random order, but the one just left at the end.
func (a *Agent) candidates(last string) []string {
	addresses := slices.Clone(a.options.Replicas)
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	if i := slices.Index(addresses, last); i >= 0 {
		addresses = append(slices.Delete(addresses, i, i+1), last)
	}
	return addresses
}
