package harness

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// With one server too many beside n, 16n probes miss it once in 65,000 rounds at
// worst. Fewer are enough where the servers take turns, as in IPVS.
var leastProbesPerServer = flag.Int("probes", 16, "how many probes a check sends for each server that it wants")

const (
	// probeTimeout is short, because a probe that comes before the rules is lost,
	// and a check that fails is tried again.
	probeTimeout = 3 * time.Second
	// Silence is how long nothing must come back for a probe to count as dropped.
	Silence = time.Second

	// After this many probes for each server, a wanted one is as good as never missed.
	mostProbesPerServer = 64
	probesPerFailure    = 4

	// parallelChecks bounds the checks that keep a processor busy.
	parallelChecks = 32
	shownFailures  = 25
)

// Want is what should become of new connections.
type Want struct {
	outcome   lab.Outcome
	servers   []*lab.Pod // one that is not a pod has no Node
	anyWillDo bool
	port      uint16
	source    func(c Check, server *lab.Pod) netip.Addr
}

// The ways to want no answer.
var (
	Refused = Want{outcome: lab.Refused}
	Dropped = Want{outcome: lab.Dropped}
)

// Reaches wants every connection to reach one of the pods, and each pod to be
// reached. With no pods it is [Refused].
func Reaches(pods ...*lab.Pod) Want {
	if len(pods) == 0 {
		return Refused
	}
	return Want{outcome: lab.Reached, servers: pods}
}

// ReachesHost wants every connection to reach a host that is not a pod.
func ReachesHost(host *lab.Host) Want { return Reaches(&lab.Pod{Host: host}) }

// ReachesAny wants every connection to reach one of the pods, and no more.
func ReachesAny(pods ...*lab.Pod) Want {
	w := Reaches(pods...)
	w.anyWillDo = true
	return w
}

// OnPort also wants the servers to be reached on this port.
func (w Want) OnPort(port uint16) Want {
	w.port = port
	return w
}

// Kept also wants the servers to see the client's own address.
func (w Want) Kept() Want {
	w.source = func(c Check, _ *lab.Pod) netip.Addr {
		if c.To.Source.IsValid() {
			return c.To.Source
		}
		return c.From.IP[c.To.Family()]
	}
	return w
}

// SeenAs also wants the servers to see this address.
func (w Want) SeenAs(source netip.Addr) Want {
	w.source = func(Check, *lab.Pod) netip.Addr { return source }
	return w
}

// MasqueradedBy also wants the servers to see the address of the link by which
// the connection left the node.
func (w Want) MasqueradedBy(node *lab.Node) Want {
	w.source = func(c Check, server *lab.Pod) netip.Addr {
		if server.Node == node {
			return node.Gateway[c.To.Family()]
		}
		return node.IP[c.To.Family()]
	}
	return w
}

// Check is one expectation of packets.
type Check struct {
	// Name, if any, says in a failure what was being checked.
	Name string
	From *lab.Host
	To   lab.Target
	Want Want
}

// Try makes one round of probes, and says how it fell short.
func (c Check) Try() error {
	var err error
	if c.Want.outcome == lab.Reached {
		err = c.tryReaching()
	} else {
		err = c.tryFailing()
	}
	if err != nil {
		return fmt.Errorf("%s to %s: %w", strings.TrimPrefix(c.Name+": from "+c.From.Name, ": "), c.To, err)
	}
	return nil
}

func (c Check) tryReaching() error {
	servers, unseen := c.Want.servers, map[string]bool{}
	for _, server := range servers {
		if !c.Want.anyWillDo {
			unseen[server.Name] = true
		}
	}
	least := *leastProbesPerServer
	for sent := 0; sent < least*len(servers) || len(unseen) > 0; sent++ {
		if sent == mostProbesPerServer*len(servers) {
			return fmt.Errorf("%d probes never reached %v, want %v", sent, slices.Sorted(maps.Keys(unseen)), servers)
		}
		got := c.From.Probe(c.To, probeTimeout)
		i := slices.IndexFunc(servers, func(server *lab.Pod) bool { return server.Name == got.Server })
		switch {
		case i < 0:
			return fmt.Errorf("%s, want %v", got, servers)
		case c.Want.port != 0 && got.Port != c.Want.port:
			return fmt.Errorf("%s, want port %d", got, c.Want.port)
		case c.Want.source != nil && got.Source.Addr() != c.Want.source(c, servers[i]):
			return fmt.Errorf("%s, want the source %s", got, c.Want.source(c, servers[i]))
		}
		delete(unseen, got.Server)
	}
	return nil
}

func (c Check) tryFailing() error {
	wait := probeTimeout
	if c.Want.outcome == lab.Dropped {
		wait = Silence
	}
	results := make([]lab.Result, probesPerFailure)
	var probes sync.WaitGroup
	for i := range results {
		probes.Go(func() { results[i] = c.From.Probe(c.To, wait) })
	}
	probes.Wait()
	for _, got := range results {
		if got.Outcome != c.Want.outcome {
			return fmt.Errorf("%s, want %s", got, c.Want.outcome)
		}
	}
	return nil
}

// Expect is [Cluster.ExpectAll] for one check.
func (c *Cluster) Expect(from *lab.Host, to lab.Target, want Want) {
	c.t.Helper()
	c.ExpectAll(Check{From: from, To: to, Want: want})
}

// ExpectAll waits until each check has had a round of probes with nothing
// amiss, and ends the test if some have not within -wait-timeout. What also holds
// before a proxy has acted, such as a drop, proves something only after
// [Cluster.AwaitSync].
func (c *Cluster) ExpectAll(checks ...Check) {
	c.t.Helper()
	Must(c.t, Verify(c.t.Context(), checks...))
}

// Verify is [Cluster.ExpectAll], but returns the failure.
func Verify(ctx context.Context, checks ...Check) error {
	pending, _ := tryAll(checks)
	// The clock starts now, so that a slow machine still gets a second round.
	ctx, cancel := context.WithTimeout(ctx, *waitTimeout)
	defer cancel()
	return lab.Poll(ctx, func() error {
		var errs []error
		if pending, errs = tryAll(pending); len(errs) == 0 {
			return nil
		}
		return fmt.Errorf("%d of %d checks failed:\n%w", len(errs), len(checks), errors.Join(errs[:min(len(errs), shownFailures)]...))
	})
}

// tryAll returns the checks that failed, and how.
func tryAll(checks []Check) (failed []Check, errs []error) {
	results := make([]error, len(checks))
	busy := make(chan struct{}, parallelChecks)
	var tries sync.WaitGroup
	for i, check := range checks {
		tries.Go(func() {
			if check.Want.outcome != lab.Dropped { // those only wait
				busy <- struct{}{}
				defer func() { <-busy }()
			}
			results[i] = check.Try()
		})
	}
	tries.Wait()
	for i, err := range results {
		if err != nil {
			failed, errs = append(failed, checks[i]), append(errs, err)
		}
	}
	return failed, errs
}
