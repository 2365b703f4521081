// Package stream keeps an agent connected to some replica of the control
// plane. It puts only complete, verified updates into the desired state, and
// never waits for the kernel.
package stream

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/desired"
	"github.com/switchyard-proxy/switchyard/internal/metric"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	// The pause after every replica has failed grows from minPause to maxPause.
	minPause = 100 * time.Millisecond
	maxPause = 3 * time.Second
	// The time a replica gets to answer grows too, so that a crowd of agents does
	// not keep an overloaded one from ever finishing with any of them.
	minTimeout = 2 * time.Second
	maxTimeout = 30 * time.Second
	// steadyAge is how long a stream must last for the back-off to start afresh.
	steadyAge = time.Second
)

// Reporter speaks for the agent.
type Reporter interface {
	// Report returns the agent's state.
	Report() *pb.Report
	// Answer answers a question, after all that has been accepted so far. It may wait.
	Answer(context.Context, *pb.Question) (*pb.Answer, error)
}

// Drains are the node's pods that wait in their preStop hooks.
type Drains interface {
	// Changed signals that Waiting has something new.
	Changed() <-chan struct{}
	Waiting() *pb.Draining
	// Drained takes a replica's answer, and SetAnswerable says whether answers can come. Neither blocks.
	Drained(*pb.Drained)
	SetAnswerable(bool)
}

// Options say who the agent is, and how to find and reach replicas.
type Options struct {
	Node, Mode string
	// Shadow says that the agent writes nothing.
	Shadow bool
	// ReportDue signals that the Reporter has something new.
	ReportDue <-chan struct{}
	// Drains is nil if there is no drain hook.
	Drains Drains
	// Addresses, if there are any, are the only ones dialled.
	Addresses []string
	// Discover, if set, is asked for addresses when none that is known answers.
	Discover func(context.Context) ([]string, error)
	// DialOptions returns the credentials for a new connection.
	DialOptions func(context.Context) ([]grpc.DialOption, error)
	Log         *zap.Logger
	Metrics     prometheus.Registerer
}

// Client is an agent's connection.
type Client struct {
	Options
	desired  *desired.State
	reporter Reporter
	// background has the goroutines of all streams. Only Run waits for them, so that
	// one that is reading the kernel does not delay the next stream.
	background sync.WaitGroup

	// otherCluster says that another cluster has been offered since a replica last served the agent.
	otherCluster atomic.Bool

	connected atomic.Bool
	current   atomic.Pointer[time.Time] // when the view was last known to be current
	// wantSnapshot withholds the bucket sums from the next replica, so that it sends the whole view.
	wantSnapshot bool

	receivedBytes, mismatches, connections prometheus.Counter
}

// New returns a client that does nothing until Run.
func New(desiredState *desired.State, reporter Reporter, options Options) *Client {
	c := &Client{Options: options, desired: desiredState, reporter: reporter}
	factory, started := metric.With(options.Metrics), time.Now()
	c.receivedBytes = factory.Counter("switchyard_agent_received_bytes_total", "Bytes of protocol messages received.")
	c.mismatches = factory.Counter("switchyard_agent_digest_mismatches_total", "Updates dropped because they did not give the expected view.")
	c.connections = factory.Counter("switchyard_agent_connections_total", "Streams on which a replica has served the agent.")
	factory.Flag("switchyard_agent_connected", "1 while a replica serves the agent.", c.connected.Load)
	factory.Flag("switchyard_agent_other_cluster", "1 while the agent keeps its rules against the view of another cluster.", c.otherCluster.Load)
	factory.Flag("switchyard_agent_stale", "1 while the agent cannot tell whether its view is current.", c.Stale)
	factory.GaugeFunc("switchyard_agent_view_age_seconds", "Time since the view was last known to be current, or since the agent started.", func() float64 { return time.Since(*cmp.Or(c.current.Load(), &started)).Seconds() })
	return c
}

// Stale reports whether no replica has vouched for the view of late.
func (c *Client) Stale() bool {
	at := c.current.Load()
	return at == nil || time.Since(*at) > silenceTimeout
}

// Run stays connected until ctx ends.
func (c *Client) Run(ctx context.Context) {
	defer c.background.Wait()
	var last ending
	for failures := 0; ctx.Err() == nil; {
		steady := false
		for _, address := range c.candidates(ctx, last, failures > 0 && !last.served) {
			began := time.Now()
			last = c.watch(ctx, address, grow(minTimeout, maxTimeout, failures/2))
			if ctx.Err() != nil {
				return
			}
			c.logEnding(last, failures)
			if last.served {
				steady = time.Since(began) > steadyAge
				break
			}
		}
		failures++
		if steady {
			failures = 0
		}
		gap := grow(minPause, maxPause, max(failures-1, 0))
		pause.For(ctx, gap/2+rand.N(gap/2))
	}
}

func grow(from, to time.Duration, doublings int) time.Duration {
	return min(from<<min(doublings, 16), to)
}

// ending is how a stream ended.
type ending struct {
	address string
	served  bool // it brought the view up to date
	err     error
}

// routine reports whether nothing was wrong with the replica.
func (e ending) routine() bool { return status.Code(e.err) == codes.Aborted }

func (c *Client) logEnding(e ending, failures int) {
	log := c.Log.With(zap.String("replica", e.address), zap.Error(e.err))
	switch {
	case (errors.Is(e.err, state.ErrOtherCluster) || status.Code(e.err) == codes.NotFound) && !c.otherCluster.Swap(true):
		log.Error(`Refusing the view of another cluster; the rules stay as they are. See "Another cluster" in the runbook`)
	case e.routine():
		log.Debug("Picking a replica again")
	case e.served:
		log.Warn("Lost the replica; the rules stay as they are")
	case failures%20 == 0:
		log.Warn("Cannot use a replica; the rules stay as they are")
	default:
		log.Debug("Cannot use a replica")
	}
}

// candidates returns the addresses to try, in random order so that agents
// spread, except that the one that has just failed comes last.
func (c *Client) candidates(ctx context.Context, last ending, allFailed bool) []string {
	addresses := shuffled(c.known())
	if len(c.Addresses) == 0 && c.Discover != nil && (allFailed || len(addresses) == 0) {
		if found, err := c.Discover(ctx); err != nil {
			c.Log.Warn("Cannot look the replicas up", zap.Error(err))
		} else {
			// The answer may be older than what the last stream said, so it only adds.
			found = shuffled(found)
			addresses = slices.Concat(found, slices.DeleteFunc(addresses, func(a string) bool { return slices.Contains(found, a) }))
		}
	}
	if i := slices.Index(addresses, last.address); i >= 0 && !last.routine() {
		addresses = append(slices.Delete(addresses, i, i+1), last.address)
	}
	if better, ok := errors.AsType[betterReplica](last.err); ok {
		addresses = slices.Insert(addresses, 0, string(better))
	}
	return addresses
}

func shuffled(addresses []string) []string {
	addresses = slices.Clone(addresses)
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	return addresses
}

func (c *Client) known() []string {
	if len(c.Addresses) > 0 {
		return c.Addresses
	}
	return c.desired.Replicas()
}

func (c *Client) dial(ctx context.Context, address string) (*grpc.ClientConn, error) {
	options, err := c.DialOptions(ctx)
	if err != nil {
		return nil, err
	}
	return grpc.NewClient("passthrough:///"+address, append(options,
		grpc.WithNoProxy(),
		grpc.WithDisableRetry(),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: maxTimeout}),
		// Fixed windows spare a ping for each message.
		grpc.WithStaticStreamWindowSize(1<<20),
		grpc.WithStaticConnWindowSize(1<<20),
	)...)
}
