//go:build integration

package faults

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

var (
	duration = flag.Duration("duration", 40*time.Second, "how long the chaos run injects faults; it always tries each kind once")
	seed     = flag.Uint64("seed", 1, "the seed of the chaos run's faults and churn")
)

const (
	churnInterval  = 250 * time.Millisecond
	firstClockPort = 10000
)

// chaos is a cluster under churn and traffic. No pod ever stops.
type chaos struct {
	*stage
	random  *rand.Rand // for faults
	nodes   []*lab.Node
	agents  []*lab.Process
	clients []*lab.Host
	pods    []*lab.Pod

	// Web's endpoints churn, and still's never change.
	still *objects.Service
	// The port behind clock rises with each change, so a packet tells how new a node's view is.
	clock *objects.Service
	ticks atomic.Int32
	// These come and go.
	passing []*objects.Service
}

func TestChaos(t *testing.T) {
	s := newStage(t, harness.APIServer)
	c := &chaos{
		stage: s, random: rand.New(rand.NewPCG(*seed, 0)), nodes: []*lab.Node{s.node, s.AddNode("second")},
		still: objects.NewService("still", objects.Port(lab.UDP, 53, objects.PodPort)),
		clock: objects.NewService("clock").Families(lab.IPv4),
	}
	c.clients = []*lab.Host{s.client, s.AddPod(c.nodes[1], "second-client").Host}
	c.pods = []*lab.Pod{s.a, s.b, s.c, s.AddPod(c.nodes[1], "d")}
	for i := range 4 {
		c.passing = append(c.passing, objects.NewService(fmt.Sprint("passing-", i)).Families(lab.IPv4))
		s.Apply(c.passing[i].Backed()...) // so that the harness removes them at the end
	}
	s.Apply(slices.Concat(c.still.BackedBy(c.pods...), c.clock.BackedBy(s.a))...)
	s.startReplicas(2, gated)
	for i, node := range c.nodes {
		c.agents = append(c.agents, s.startAgentOn(node))
		s.expect(c.clients[i], s.web, s.a)
	}

	var traffic []*lab.Traffic
	var background sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer background.Wait()
	defer stop()
	background.Go(func() { c.churn(ctx, rand.New(rand.NewPCG(*seed, 1))) })
	for _, client := range c.clients {
		background.Go(func() { c.readClock(ctx, client) })
		for _, target := range []lab.Target{s.web.Target(lab.IPv4), s.web.Target(lab.IPv6), c.still.Target(lab.IPv4)} {
			traffic = append(traffic, client.StartTraffic(target, 2*trafficInterval))
		}
	}
	faults := c.injectFaults()
	stop()
	background.Wait()

	s.timed("converging", c.expectKernelsToMatchTheAPIServer)
	sent := 0
	for _, flow := range traffic {
		tally := flow.Stop()
		if sent += tally.Sent; tally.Failed > 0 {
			t.Errorf("connections failed: %s", tally)
		}
	}
	t.Logf("seed %d: %d faults, %d rounds of churn, %d connections", *seed, faults, c.ticks.Load(), sent)
}

// fault is one kind. begin returns what ends it.
type fault struct {
	name  string
	begin func(r *replica, node int) (end func())
}

func (c *chaos) faults() []fault {
	halt := func(process *lab.Process, how func() error) func() {
		c.must(how())
		return func() { c.must(process.Restart()) }
	}
	freeze := func(process *lab.Process) func() {
		c.freeze(process)
		return func() { c.must(process.Thaw()) }
	}
	lag := func(r *replica) func() {
		r.gate.set(gateFault{lag: true})
		return func() { r.gate.set(gateFault{}) }
	}
	return []fault{
		{"kill a replica", func(r *replica, _ int) func() { return halt(r.Process, r.Kill) }},
		{"freeze a replica", func(r *replica, _ int) func() { return freeze(r.Process) }},
		{"hold back a replica's watches", func(r *replica, _ int) func() { return lag(r) }},
		{"kill an agent", func(_ *replica, n int) func() { return halt(c.agents[n], c.agents[n].Kill) }},
		{"freeze an agent", func(_ *replica, n int) func() { return freeze(c.agents[n]) }},
		{"cut a node from a replica", func(r *replica, n int) func() { return c.cut(c.nodes[n].Host, r.Host) }},
		{"kill the API server", func(*replica, int) func() {
			c.must(c.API.Process.Kill())
			return func() { c.must(c.API.Restart(c.t.Context())) }
		}},
		{"restart an agent onto a lagging replica", func(r *replica, n int) func() {
			ahead := c.replicas[1-slices.Index(c.replicas, r)]
			catchUp := lag(r)
			c.must(r.Freeze())
			c.must(c.agents[n].Restart())
			c.pause()
			c.must(c.agents[n].Kill())
			c.must(r.Thaw())
			revive := halt(ahead.Process, ahead.Kill)
			c.must(c.agents[n].Restart())
			return func() { catchUp(); revive() }
		}},
	}
}

// pause lets a fault last: mostly a moment, and sometimes until it has been noticed.
func (c *chaos) pause() {
	length := time.Second + time.Duration(c.random.Int64N(int64(2*time.Second)))
	if c.random.IntN(12) == 0 {
		length += 15 * time.Second
	}
	time.Sleep(length)
}

// injectFaults goes through all kinds in random order, again and again. Nothing
// waits for recovery, so each fault meets the aftermath of the one before.
func (c *chaos) injectFaults() (count int) {
	faults := c.faults()
	for began := time.Now(); (count < len(faults) || time.Since(began) < *duration) && !c.t.Failed(); count++ {
		if count%len(faults) == 0 {
			c.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
		}
		f, r, node := faults[count%len(faults)], c.replicas[c.random.IntN(len(c.replicas))], c.random.IntN(len(c.nodes))
		c.t.Logf("%6.1f s, round %d: %s (%s, %s)", time.Since(began).Seconds(), c.ticks.Load(), f.name, r.Host, c.nodes[node])
		end := f.begin(r, node)
		c.pause()
		end()
	}
	return count
}

// churn changes objects until ctx ends. Writes fail while the API server is
// down, and what it holds at the end is the truth.
func (c *chaos) churn(ctx context.Context, random *rand.Rand) {
	somePods := func() (endpoints []objects.Endpoint) {
		for _, i := range random.Perm(len(c.pods))[:1+random.IntN(len(c.pods))] {
			endpoints = append(endpoints, objects.Ready(c.pods[i]))
		}
		return endpoints
	}
	// A write is never abandoned, or it could land after a later one.
	writing := c.t.Context()
	for ticker := time.Tick(churnInterval); ctx.Err() == nil; <-ticker {
		port := firstClockPort + c.ticks.Load()
		if err := c.a.ServeAt(lab.TCP, c.a.Addr(uint16(port))); err != nil {
			c.t.Error(err)
			return
		}
		c.ticks.Add(1)
		tick := c.clock.Slice("main", lab.IPv4, objects.Ready(c.a))
		tick.Ports[0].Port = &port
		_ = c.Store.Apply(writing, append(c.web.Slices("main", somePods()...), tick)...)
		if service := c.passing[random.IntN(len(c.passing))]; random.IntN(3) == 0 {
			_ = c.Store.Delete(writing, service.Backed()...)
		} else {
			_ = c.Store.Apply(writing, service.Backed(somePods()...)...)
		}
	}
}

// readClock fails the test if the client's node ever goes backwards.
func (c *chaos) readClock(ctx context.Context, client *lab.Host) {
	var newest uint16
	advances := 0
	for ticker := time.Tick(trafficInterval); ctx.Err() == nil; <-ticker {
		switch got := client.Probe(c.clock.Target(lab.IPv4), 10*time.Second); {
		case got.Outcome != lab.Reached:
			c.t.Errorf("from %s to the clock: %s", client, got)
			return
		case got.Port < newest:
			c.t.Errorf("the node of %s went back from round %d to round %d", client, newest-firstClockPort, int(got.Port)-firstClockPort)
			return
		case got.Port > newest:
			newest, advances = got.Port, advances+1
		}
	}
	if c.t.Logf("%s saw the clock advance %d times", client, advances); advances < 3 {
		c.t.Errorf("that is too few to show that its node never goes backwards")
	}
}

func (c *chaos) expectKernelsToMatchTheAPIServer() {
	c.t.Helper()
	ctx := c.t.Context()
	services, err := c.API.Client.CoreV1().Services(metav1.NamespaceDefault).List(ctx, metav1.ListOptions{})
	c.must(err)
	exists := map[string]bool{}
	for _, service := range services.Items {
		exists[service.Name] = true
	}
	listed, err := c.API.Client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).List(ctx, metav1.ListOptions{})
	c.must(err)
	for _, service := range append([]*objects.Service{c.web, c.still, c.clock}, c.passing...) {
		for _, family := range lab.Families[:len(service.Spec.IPFamilies)] {
			name := service.Slice("main", family).Name
			i := slices.IndexFunc(listed.Items, func(slice discoveryv1.EndpointSlice) bool { return slice.Name == name })
			for _, client := range c.clients {
				if !exists[service.Name] || i < 0 {
					c.expectUnanswered(client, service.Target(family))
				} else {
					c.Expect(client, service.Target(family), c.wantOf(listed.Items[i], family))
				}
			}
		}
	}

	// Packets cannot show a leftover that nothing leads to, but the agent's own reading can.
	fleet := harness.Inspect(c.t, c.replicas[0].Address)
	for _, node := range c.nodes {
		fleet.AwaitState(node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
		c.eventually(func() error {
			response, err := fleet.Explain(ctx, &pb.ExplainRequest{Node: node.Name, Subject: &pb.ExplainRequest_Service{Service: "default/web"}})
			if err != nil {
				return err
			}
			if kernel := response.GetServices()[0].GetKernel(); kernel.GetError() != "" || len(kernel.GetDifferences()) > 0 {
				return fmt.Errorf("the kernel of %s: %v", node, kernel)
			}
			return nil
		})
	}
}

func (c *chaos) wantOf(slice discoveryv1.EndpointSlice, family lab.Family) harness.Want {
	pods := slices.DeleteFunc(slices.Clone(c.pods), func(pod *lab.Pod) bool {
		return !slices.ContainsFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return e.Addresses[0] == pod.IP[family].String() })
	})
	return harness.Reaches(pods...).OnPort(uint16(*slice.Ports[0].Port))
}
