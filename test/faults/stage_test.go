//go:build integration

package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// stage is a node with three pods and a client, and the Service web, which
// starts out backed by a. A test adds replicas and an agent.
type stage struct {
	*harness.Cluster
	t        *testing.T
	mode     proxy.Mode
	replicas []*replica
	hosts    int // that replicas have been given

	node    *lab.Node
	agent   *lab.Process
	metrics harness.Metrics // the agent's
	client  *lab.Host
	a, b, c *lab.Pod
	web     *objects.Service
}

type replica struct {
	*proxy.ControlPlane
	metrics harness.Metrics
	// gate, if any, stands between it and the API server.
	gate *gate
}

// newStage also lets the test run beside others.
func newStage(t *testing.T, source harness.Source) *stage {
	t.Helper()
	t.Parallel()
	return newSolitaryStage(t, source)
}

// newSolitaryStage is for a crowd, which takes most of the process's file descriptors.
func newSolitaryStage(t *testing.T, source harness.Source) *stage {
	t.Helper()
	s := &stage{t: t, mode: options.Mode, web: objects.NewService("web")}
	if cluster := (harness.Options{Source: source, Replicas: harness.NoReplicas}); source == harness.APIServer {
		s.Cluster = harness.Shared(t, cluster)
	} else {
		s.Cluster = harness.New(t, cluster)
	}
	s.node = s.AddNode("node")
	s.metrics, s.client = harness.AgentMetrics(t, s.node), s.AddPod(s.node, "client").Host
	s.a, s.b, s.c = s.AddPod(s.node, "a"), s.AddPod(s.node, "b"), s.AddPod(s.node, "c")
	s.Apply(s.web.BackedBy(s.a)...)
	return s
}

func (s *stage) must(err error) {
	s.t.Helper()
	harness.Must(s.t, err)
}

func (s *stage) eventually(try func() error) {
	s.t.Helper()
	harness.Eventually(s.t, try)
}

// replicaKind says how replicas are set up.
type replicaKind int

const (
	direct     replicaKind = iota
	gated                  // each reaches the API server through a gate
	discovered             // they find one another by their own Service
)

// startReplicas starts replicas on new hosts, in place of any that the stage had.
func (s *stage) startReplicas(count int, kind replicaKind) []*replica {
	s.t.Helper()
	var hosts []*lab.Host
	var peers []string
	for range count {
		s.hosts++
		host := s.AddHost(fmt.Sprint("replica-", s.hosts))
		hosts, peers = append(hosts, host), append(peers, host.Addr(proxy.GRPCPort).String())
	}
	s.replicas = nil
	for _, host := range hosts {
		r, flags := &replica{}, []string{"--name=" + host.Name}
		if kind == gated {
			r.gate = newGate(s.t, host, s.API)
			flags = append(flags, "--master="+r.gate.url)
		} else {
			flags = append(flags, s.Store.SourceFlag())
		}
		if kind != discovered {
			flags = append(flags, "--peers="+strings.Join(peers, ","))
		}
		var err error
		r.ControlPlane, err = proxy.StartControlPlane(host, flags...)
		s.must(err)
		r.metrics, s.replicas = harness.ReplicaMetrics(s.t, r.ControlPlane), append(s.replicas, r)
	}
	for _, r := range s.replicas {
		s.awaitReady(r)
	}
	return s.replicas
}

func (s *stage) awaitReady(r *replica) {
	s.t.Helper()
	s.eventually(func() error {
		_, err := r.Host.GetOK(s.t.Context(), r.URL+"/readyz")
		return err
	})
}

func (s *stage) revive(r *replica) {
	s.t.Helper()
	s.must(r.Restart())
	s.awaitReady(r)
}

func (s *stage) killReplicas() {
	s.t.Helper()
	for _, r := range s.replicas {
		s.must(r.Kill())
	}
}

func (s *stage) addresses() (addresses []string) {
	for _, r := range s.replicas {
		addresses = append(addresses, r.Address)
	}
	return addresses
}

// startAgentOn starts an agent that is told of the stage's replicas. It does not wait.
func (s *stage) startAgentOn(node *lab.Node, flags ...string) *lab.Process {
	s.t.Helper()
	return s.StartProxyAs(harness.Switchyard, s.mode, node, append(flags, "--control-plane="+strings.Join(s.addresses(), ","))...)
}

// startAgent starts the stage's own agent, and waits until web works.
func (s *stage) startAgent(flags ...string) {
	s.t.Helper()
	s.agent = s.startAgentOn(s.node, flags...)
	s.expectWeb(s.a)
}

// auditOften are flags with which a single damaged rule is soon found.
var auditOften = []string{"--iptables-sync-period=1s", "--ipvs-sync-period=1s"}

// following returns the replica that last served the agent, and then the others.
func (s *stage) following() (current *replica, others []*replica) {
	s.t.Helper()
	s.awaitLog(s.agent, "Following a replica")
	log := s.agent.Log()
	line, _, _ := strings.Cut(log[strings.LastIndex(log, "Following a replica"):], "\n")
	i := slices.IndexFunc(s.replicas, func(r *replica) bool { return strings.Contains(line, r.Address) })
	if i < 0 {
		s.t.Fatalf("the agent follows none of the replicas: %s", line)
	}
	return s.replicas[i], slices.Delete(slices.Clone(s.replicas), i, i+1)
}

func (s *stage) awaitLog(process *lab.Process, text string) {
	s.t.Helper()
	s.eventually(func() error {
		if !strings.Contains(process.Log(), text) {
			return fmt.Errorf("%s has not logged %q", process, text)
		}
		return nil
	})
}

func (s *stage) awaitMetric(metrics harness.Metrics, want float64, name string, labels ...string) {
	s.t.Helper()
	s.eventually(func() error {
		got, err := metrics.Read(name, labels...)
		if err == nil && got != want {
			err = fmt.Errorf("%s%v is %v, want %v", name, labels, got, want)
		}
		return err
	})
}

// backWeb replaces web's endpoints. It does not wait.
func (s *stage) backWeb(pod *lab.Pod) {
	s.t.Helper()
	s.Apply(s.web.Slices("main", objects.Ready(pod))...)
}

func (s *stage) expectWeb(pod *lab.Pod) {
	s.t.Helper()
	s.expect(s.client, s.web, pod)
}

// expect waits until a Service leads to exactly these pods, in both families.
func (s *stage) expect(from *lab.Host, service *objects.Service, pods ...*lab.Pod) {
	s.t.Helper()
	for _, family := range lab.Families {
		// A probe that comes before the rules is lost, and these do not wait long for it.
		s.eventually(func() error { return from.Probe(service.Target(family), glance).Err })
		s.Expect(from, service.Target(family), harness.Reaches(pods...))
	}
}

// glance is how long a probe waits when it will be repeated anyway.
const glance = 250 * time.Millisecond

// expectUnanswered waits until nothing answers. Modes differ in whether they refuse.
func (s *stage) expectUnanswered(from *lab.Host, target lab.Target) {
	s.t.Helper()
	s.eventually(func() error {
		if got := from.Probe(target, harness.Silence); got.Outcome == lab.Reached {
			return fmt.Errorf("from %s to %s: %s, want no answer", from, target, got)
		}
		return nil
	})
}

const trafficInterval = 50 * time.Millisecond

// startTraffic keeps opening connections to web.
func (s *stage) startTraffic() *lab.Traffic {
	return s.client.StartTraffic(s.web.Target(lab.IPv4), trafficInterval)
}

// expectUnbroken lets traffic go on for several of the agent's ticks, and then
// wants every connection of it to have reached one of the pods.
func (s *stage) expectUnbroken(traffic *lab.Traffic, pods ...*lab.Pod) {
	s.t.Helper()
	enough := traffic.Tally().Sent + 30
	s.eventually(func() error {
		if tally := traffic.Tally(); tally.Sent < enough && tally.Failed == 0 {
			return fmt.Errorf("the traffic has stalled: %s", tally)
		}
		return nil
	})
	tally, reached := traffic.Stop(), 0
	for _, pod := range pods {
		reached += tally.Reached[pod.Name]
	}
	if reached != tally.Sent {
		s.t.Fatalf("%s, want all to reach %v", tally, pods)
	}
}

var (
	agentReadiness = fmt.Sprintf("http://127.0.0.1:%d/readyz", proxy.MetricsPort)
	agentProbes    = []string{
		fmt.Sprintf("http://127.0.0.1:%d/healthz", proxy.HealthPort), fmt.Sprintf("http://127.0.0.1:%d/livez", proxy.HealthPort), agentReadiness,
	}
)

// expectHealthy waits for an agent that has just started, and then wants each
// of its probes to pass at the first try.
func (s *stage) expectHealthy() {
	s.t.Helper()
	for _, url := range agentProbes {
		s.eventually(func() error {
			_, err := s.node.Request(s.t.Context(), "GET", url)
			return err
		})
	}
	s.eventually(func() error {
		_, err := s.node.GetOK(s.t.Context(), agentReadiness)
		return err
	})
	for _, url := range agentProbes {
		_, err := s.node.GetOK(s.t.Context(), url)
		s.must(err)
	}
}

// freeze halts a process until its Thaw, and lets its children finish. A halted
// child could hold the xtables lock, or keep its parent waiting for it to exec.
func (s *stage) freeze(process *lab.Process) {
	s.t.Helper()
	s.must(unix.Kill(process.PID(), unix.SIGSTOP))
	s.eventually(func() error {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", process.PID()))
		if err == nil && !strings.Contains(string(status), "(stopped)") {
			err = fmt.Errorf("%s has not halted", process)
		}
		return err
	})
}

// cut makes the packets between two hosts vanish, and returns what ends that.
func (s *stage) cut(a, b *lab.Host) (restore func()) {
	s.t.Helper()
	undo, err := lab.Cut(a, b)
	s.must(err)
	return func() { s.must(undo()) }
}

func (s *stage) stateFile(name string) string { return filepath.Join(proxy.StateDir(s.node), name) }

// stopAndKeepCheckpoint stops the agent, which saves its view, and returns that file's content.
func (s *stage) stopAndKeepCheckpoint() []byte {
	s.t.Helper()
	s.must(s.agent.Stop())
	content, err := os.ReadFile(s.stateFile("checkpoint"))
	s.must(err)
	return content
}

// restartWithCheckpoint kills the agent, and starts it with this checkpoint.
func (s *stage) restartWithCheckpoint(content []byte) {
	s.t.Helper()
	s.must(s.agent.Kill())
	s.must(os.WriteFile(s.stateFile("checkpoint"), content, 0o600))
	s.must(s.agent.Restart())
}

// applyInBulk writes objects to a manifest of their own, which is not read
// again when the others change.
func (s *stage) applyInBulk(all []objects.Object) {
	s.t.Helper()
	bulk, err := objects.NewManifests(filepath.Join(s.Store.(*objects.Manifests).Dir, "bulk"))
	s.must(err)
	s.must(bulk.Apply(s.t.Context(), all...))
}

// addServices adds IPv4 Services of five endpoints each, and returns the last.
func (s *stage) addServices(count int, fakes *harness.FakePods) (last *objects.Service) {
	s.t.Helper()
	var all []objects.Object
	for i := range count {
		last = objects.NewService(fmt.Sprint("bulk-", i)).Families(lab.IPv4)
		all = append(all, last.Backed(fakes.Endpoints(5*i, 5)...)...)
	}
	s.applyInBulk(all)
	return last
}

// timed logs how long something took. No test depends on that.
func (s *stage) timed(what string, f func()) {
	s.t.Helper()
	began := time.Now()
	f()
	s.t.Logf("%s: %s", what, time.Since(began).Round(time.Millisecond))
}
