//go:build integration

package faults

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

// startFleet starts simulated agents, and waits until the stage's replicas serve them.
func (s *stage) startFleet(size int, options simulated.Options) simulated.Fleet {
	s.t.Helper()
	options.Replicas = s.addresses()
	fleet := simulated.StartFleet(s.t.Context(), size, options)
	s.t.Cleanup(fleet.Stop)
	s.awaitFleet(fleet, simulated.Served)
	return fleet
}

func (s *stage) awaitFleet(fleet simulated.Fleet, holds func(simulated.Status) bool) {
	s.t.Helper()
	s.eventually(func() error {
		for _, agent := range fleet {
			if status := agent.Status(); !holds(status) {
				return fmt.Errorf("%s is not as wanted: %+v", agent.Node(), status)
			}
		}
		return nil
	})
}

// currentDigest returns that of the cluster layer, as a new agent that verifies it finds it.
func (s *stage) currentDigest() state.Digest {
	s.t.Helper()
	witness := simulated.Start(s.t.Context(), simulated.Options{Node: "witness", Replicas: s.addresses(), Verify: true})
	defer witness.Stop()
	s.awaitFleet(simulated.Fleet{witness}, simulated.Served)
	return witness.View()[state.Cluster].Digest()
}

// memoryAllowance multiplies the limit on a replica's memory.
var memoryAllowance = 1

// peakMegabytes returns the most memory that a process has had.
func (s *stage) peakMegabytes(process *lab.Process) int {
	s.t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", process.PID()))
	s.must(err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kilobytes int
	_, err = fmt.Sscan(rest, &kilobytes)
	s.must(err)
	return kilobytes >> 10
}

func TestACrowdReturnsToOneReplicaAndThenSpreads(t *testing.T) {
	s := newSolitaryStage(t, harness.Manifests)
	s.mode = proxy.NFTables // the quickest to load, and the kernel is not the point
	s.addServices(1000, s.AddFakePods("fake-pods", s.node))
	replicas := s.startReplicas(2, direct)
	s.startAgent()
	fleet := s.startFleet(manyAgents, simulated.Options{})

	traffic := s.startTraffic()
	s.killReplicas()
	s.backWeb(s.b)
	s.revive(replicas[0])
	s.timed(fmt.Sprint(manyAgents, " agents converging on one replica"), func() {
		s.awaitFleet(fleet, simulated.Holding(s.currentDigest()))
	})
	s.expectWeb(s.b)
	peak, limit := s.peakMegabytes(replicas[0].Process), memoryAllowance*(100+manyAgents/8)
	if t.Logf("the replica's memory peaked at %d MB", peak); peak > limit {
		t.Errorf("want at most %d MB", limit)
	}
	s.awaitFleet(fleet, func(status simulated.Status) bool {
		const reportsPerSecond = 2000
		return status.ReportPeriod >= max(manyAgents*time.Second/reportsPerSecond, time.Second)
	})

	s.revive(replicas[1])
	s.timed("evening out", func() {
		s.eventually(func() error {
			if spread := fleet.Spread(); spread[""] > 0 || min(spread[replicas[0].Address], spread[replicas[1].Address]) < manyAgents*4/10 {
				return fmt.Errorf("the agents are spread as %v", spread)
			}
			return nil
		})
	})
	s.awaitMetric(replicas[1].metrics, 0, "switchyard_resumes_total", "sent=part")
	s.expectUnbroken(traffic, s.a, s.b)
}

func TestAStoppingReplicaLetsItsAgentsGoAtAPace(t *testing.T) {
	s := newSolitaryStage(t, harness.Manifests)
	s.startReplicas(2, direct)
	s.startAgent()
	leaving, others := s.following()
	staying := others[0]
	s.must(staying.Kill())
	fleet := s.startFleet(manyAgents, simulated.Options{})
	s.revive(staying)

	// Evening out may move some first, and takes no part in the pace.
	traffic, held, began := s.startTraffic(), fleet.Spread()[leaving.Address], time.Now()
	s.must(leaving.Stop())
	took := time.Since(began)
	if t.Logf("%d agents were let go over %s", held, took); took < time.Duration(held)*time.Millisecond/2 {
		t.Error("want about a millisecond between them")
	}
	s.awaitFleet(fleet, func(status simulated.Status) bool { return status.Replica == staying.Address })
	staying.metrics.AwaitAtLeast(manyAgents+1, "switchyard_resumes_total", "sent=nothing")
	s.backWeb(s.b)
	s.expectWeb(s.b)
	s.expectUnbroken(traffic, s.a, s.b)
}

// wideService has ports with the longest names, which make each endpoint's
// record 76 bytes.
func wideService(name string, ports int) *objects.Service {
	var all []corev1.ServicePort
	for i := range ports {
		port := objects.Port(lab.TCP, uint16(objects.ServicePort+i), objects.PodPort)
		port.Name = fmt.Sprintf("p%062d", i)
		all = append(all, port)
	}
	return objects.NewService(name, all...).Families(lab.IPv4)
}

// ballast is a Service whose every change is about 100 KB on the wire, just too
// little to be compressed.
type ballast struct {
	service *objects.Service
	fakes   *harness.FakePods
	round   int
}

const ballastEndpoints = 40

func (s *stage) newBallast() *ballast {
	b := &ballast{service: wideService("ballast", 16), fakes: s.AddFakePods("fake-pods")}
	s.Apply(b.service)
	return b
}

func (b *ballast) next() []objects.Object {
	b.round++
	return b.service.Slices("main", b.fakes.Endpoints(b.round%1000*ballastEndpoints, ballastEndpoints)...)
}

func TestAgentsThatStopReadingCostBoundedMemory(t *testing.T) {
	s := newStage(t, harness.Manifests)
	ballast := s.newBallast()
	replica := s.startReplicas(1, direct)[0]
	// Their connections stay alive, so nothing but the bound protects the replica.
	reading := make(chan struct{})
	stalled := s.startFleet(10, simulated.Options{Verify: true, OnUpdate: func(simulated.Update) {
		select {
		case <-reading:
		case <-t.Context().Done():
		}
	}})
	updates := make(chan int, 1)
	prompt := simulated.Start(t.Context(), simulated.Options{Node: "prompt", Replicas: s.addresses(), OnUpdate: func(u simulated.Update) { updates <- u.Bytes }})
	defer prompt.Stop()
	await := func() int {
		select {
		case size := <-updates:
			return size
		case <-time.After(lab.WaitTimeout):
			t.Fatal("an agent that reads was sent nothing")
			return 0
		}
	}
	await()
	// The collector aims at twice the live heap.
	churn := func(megabytes int) (liveMegabytes float64) {
		for sent := 0; sent < megabytes<<20; sent += await() {
			s.Apply(ballast.next()...)
		}
		return replica.metrics.Value("go_memstats_next_gc_bytes") / 2 / (1 << 20)
	}

	const logMegabytes = 16
	full, later := churn(logMegabytes+4), churn(2*logMegabytes)
	t.Logf("the live heap is %.0f MB with a full log, and %.0f MB after %d MB more", full, later, 2*logMegabytes)
	if log := replica.metrics.Value("switchyard_revision_log_bytes"); log > logMegabytes<<20 || later-full > logMegabytes {
		t.Errorf("the log holds %.0f bytes; want at most %d MB, and a heap that has stopped growing", log, logMegabytes)
	}

	close(reading)
	current := simulated.Holding(prompt.Status().Last.Digests[state.Cluster])
	s.awaitFleet(stalled, func(status simulated.Status) bool {
		return current(status) && status.Mismatches == 0 && status.Bytes < logMegabytes<<20
	})
}

func TestHugeServicesNeedNoRaisedLimits(t *testing.T) {
	s := newStage(t, harness.Manifests)
	s.mode = proxy.NFTables // the quickest to load, and the kernel is not the point
	fakes := s.AddFakePods("fake-pods", s.node)
	var all []objects.Object
	var checks []harness.Check
	endpoints := len(lab.Families) // web's
	for i, size := range hugeServices {
		service := wideService(fmt.Sprint("huge-", i), size[0])
		all, endpoints = append(all, service), endpoints+size[0]*size[1]
		for first := 0; first < size[1]; first += 100 {
			all = append(all, service.Slices(fmt.Sprint(first), fakes.Endpoints(first, 100)...)...)
		}
		targets := service.Targets(objects.ClusterIP, s.node.IP[lab.IPv4])
		checks = append(checks, harness.Check{From: s.client, To: targets[len(targets)-1], Want: harness.ReachesHost(fakes.Host)})
	}
	s.applyInBulk(all)
	replica := s.startReplicas(1, direct)[0]
	s.timed(fmt.Sprintf("starting with %d MB of records", endpoints*76>>20), func() { s.startAgent() })
	s.ExpectAll(checks...)

	// It resumes from a checkpoint of that size, having missed a change to a huge Service.
	s.must(s.agent.Stop())
	s.applyInBulk(all[:len(all)-1])
	endpoints -= 100 * hugeServices[len(hugeServices)-1][0]
	s.backWeb(s.b)
	s.eventually(func() error { return countWithGrpcurl(replica, s.node.Name, endpoints) })
	s.must(s.agent.Restart())
	s.expectWeb(s.b)
	s.ExpectAll(checks...)
	s.awaitMetric(replica.metrics, 1, "switchyard_resumes_total", "sent=part")
	s.awaitMetric(s.metrics, 0, "switchyard_agent_digest_mismatches_total")
}

// countWithGrpcurl fails unless a node's snapshot has so many endpoints.
func countWithGrpcurl(r *replica, node string, want int) error {
	output, err := r.Host.Run("grpcurl", "-plaintext", "-d", fmt.Sprintf(`{"node": %q}`, node), r.Address, "switchyard.v1.Inspect/GetSnapshot")
	got := 0
	for decoder := json.NewDecoder(strings.NewReader(output)); err == nil; {
		var part struct {
			Services []struct {
				Ports []struct{ ClusterEndpoints []string }
			}
		}
		err = decoder.Decode(&part)
		for _, service := range part.Services {
			for _, port := range service.Ports {
				got += len(port.ClusterEndpoints)
			}
		}
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if got != want {
		return fmt.Errorf("grpcurl shows %d endpoints, want %d", got, want)
	}
	return nil
}
