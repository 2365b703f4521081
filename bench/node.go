package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const (
	// quietSpell is longer than either proxy's pause between syncs.
	quietSpell  = 1200 * time.Millisecond
	nodeZone    = "zone-0"
	syncSeconds = "kubeproxy_sync_proxy_rules_duration_seconds"
)

var errLimit = errors.New("the time limit was reached")

// trial is one proxy on one new node.
type trial struct {
	*testbed
	node    *lab.Node
	process *lab.Process
	// replica and operator are nil for kube-proxy.
	replica  *proxy.ControlPlane
	operator pb.InspectClient
	result   nodeResult

	// The probed Service has one endpoint on the node, which is one of two pods in turn.
	target  lab.Target
	service *objects.Service
	backers [2]*lab.Pod
	// hundred is a slice of so many endpoints.
	hundred *discoveryv1.EndpointSlice
	// quiet never changes.
	quiet *objects.Service
}

func (c *testbed) measureNode(ctx context.Context, who contender) (_ nodeResult, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	t := &trial{testbed: c, result: nodeResult{Workload: c.workload.name, Contender: who, Figures: figures{}}}
	applied, err := t.prepare(ctx)
	defer func() { err = errors.Join(err, t.retire(), c.api.Delete(ctx, applied...), c.unflip(ctx)) }()
	if err != nil {
		return t.result, err
	}
	started, err := t.start(ctx, who)
	if err != nil {
		return t.result, err
	}
	peak := watchMemory(ctx, t.process.PID())
	steps := []step{{coldStart, func(ctx context.Context) error { return t.awaitFirstSync(ctx, started) }}}
	idle, underChurn := step{changeIdle, t.timeIdleChanges}, step{changeUnderChurn, t.timeChangesUnderChurn}
	// Memory is compared, so its peak is taken before the changes that only one contender gets.
	takePeak := step{peakMemory, func(context.Context) error {
		t.result.Figures.set(peakMemory, float64(peak()))
		return nil
	}}
	switch {
	case t.churnRate == 0:
		steps = append(steps, step{plainChange, t.timeEachKind}, takePeak)
	case who == contender{Mode: proxy.NFTables}:
		// The readers come early, since the first audit begins half a minute after the start.
		steps = append(steps, underChurn, step{changeBesideReaders, t.timeChangesBesideReaders}, idle, takePeak, step{plainChange, t.costEachKind})
	default:
		steps = append(steps, idle, underChurn, takePeak)
	}
	if t.packets {
		steps = append(steps, step{flipBytes, t.countBytes})
	}
	for _, step := range steps {
		// A proxy that is still busy with one step could not be measured at the next.
		if err := step.run(ctx); errors.Is(err, errLimit) {
			progress("  %s: not reached within the limit of %s", step.first, t.limit)
			t.result.Figures[peakMemory] = measurement{Value: float64(peak()), AtLeast: true}
			return t.result, nil
		} else if err != nil {
			return t.result, fmt.Errorf("%s: %w\n%s", step.first, err, t.process.LogTail(10))
		}
		if step.first != plainChange { // each kind has been shown
			progress("  %s: %s", step.first, step.first.format(t.result.Figures[step.first]))
		}
	}
	if t.replica != nil {
		_, replicaPeak := memory(t.replica.PID())
		t.result.Figures.set(replicaMemory, float64(replicaPeak))
	}
	return t.result, nil
}

// retire ends the proxy. If that wrote its rules, the node is kept for timing packets.
func (t *trial) retire() error {
	if t.result.Figures.reached(coldStart) && t.packets {
		if err := t.process.Kill(); err != nil {
			return err
		}
		if t.node.Probe(t.target, time.Second).Server == "" {
			return errors.New("the proxy's rules have not outlived it")
		}
		t.kept = append(t.kept, t)
	}
	return t.removeHosts()
}

func (t *trial) prepare(ctx context.Context) (applied []objects.Object, err error) {
	if t.node, err = t.Lab.AddNode(fmt.Sprint("node-", len(t.kept))); err != nil {
		return nil, err
	}
	for i := range t.backers {
		if t.backers[i], err = t.node.AddPod(fmt.Sprint("pod-", i), objects.PodPort); err != nil {
			return nil, err
		}
	}
	t.service = newService("probed")
	t.target, t.quiet = t.service.Target(lab.IPv4), newService("quiet")
	flipped := t.builder.back(newService("flipped"), endpointsPerSlice)
	t.hundred = slicesIn(flipped)[0]
	applied = slices.Concat(flipped, t.builder.back(t.quiet, endpointsPerService), []objects.Object{t.service, t.probedSlice(), objects.Node(t.node, nodeZone)})
	return applied, t.api.Apply(ctx, applied...)
}

func (t *trial) probedSlice() *discoveryv1.EndpointSlice {
	return t.service.Slice("probed", lab.IPv4, objects.Ready(t.backers[0]))
}

// start returns when it started the proxy. A replica is already serving by then, as the API server is.
func (t *trial) start(ctx context.Context, who contender) (started time.Time, err error) {
	flags := []string{"--cluster-cidr=" + lab.PodRange.String()}
	if who.Eager {
		flags = append(flags, "--iptables-min-sync-period=0", "--ipvs-min-sync-period=0")
	}
	if who.Peer {
		started = time.Now()
		t.process, err = proxy.StartKubeProxy(t.node, who.Mode, t.api.Kubeconfig, flags...)
		return started, err
	}
	started = time.Now()
	replica, bundle, err := t.startSecureReplica(ctx)
	if err != nil {
		return started, err
	}
	t.result.Figures.set(replicaStart, time.Since(started).Seconds())
	t.replica = replica
	if err := t.dialAsOperator(ctx, bundle); err != nil {
		return started, err
	}
	if t.auditPeriod > 0 {
		flags = append(flags, "--iptables-sync-period="+t.auditPeriod.String())
	}
	token, err := t.agentToken(ctx, t.node.Name)
	tokenFile, caFile := filepath.Join(t.node.Dir, "token"), filepath.Join(t.node.Dir, "ca.crt")
	if err := errors.Join(err, os.WriteFile(tokenFile, []byte(token), 0o600), os.WriteFile(caFile, bundle, 0o600)); err != nil {
		return started, err
	}
	if err := t.collectGarbage(ctx); err != nil {
		return started, err
	}
	started = time.Now()
	t.process, err = proxy.StartAgent(t.node, who.Mode, []*proxy.ControlPlane{replica},
		append(flags, "--insecure=false", "--token-file="+tokenFile, "--ca-file="+caFile)...)
	return started, err
}

// await polls often at first and then ever less, which keeps its error under 2%
// without taking a core from the proxy.
func (t *trial) await(ctx context.Context, since time.Time, holds func() bool) (time.Duration, error) {
	for !holds() {
		waited := time.Since(since)
		switch {
		case ctx.Err() != nil:
			return 0, ctx.Err()
		case !t.process.Running():
			return 0, errors.New("the proxy has exited")
		case waited > t.limit:
			return 0, errLimit
		}
		// Go's own timers are no finer than a millisecond.
		_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(max(waited/50, 200*time.Microsecond)))), nil)
	}
	return time.Since(since), nil
}

func (t *trial) reachesBacker() bool {
	return t.node.Probe(t.target, time.Second).Server == t.backers[0].Name
}

// metric returns an IPv4 series that both proxies have, or 0.
func (t *trial) metric(ctx context.Context, name string) float64 {
	page, _ := t.node.GetOK(ctx, fmt.Sprintf("http://127.0.0.1:%d/metrics", proxy.MetricsPort))
	match := regexp.MustCompile(`(?m)^` + name + `\{ip_family="IPv4"\} (.*)$`).FindStringSubmatch(page)
	if match == nil {
		return 0
	}
	value, _ := strconv.ParseFloat(match[1], 64)
	return value
}

// hasSynced reports whether kube-proxy has written both families.
func (t *trial) hasSynced(ctx context.Context) bool {
	page, _ := t.node.GetOK(ctx, fmt.Sprintf("http://127.0.0.1:%d/metrics", proxy.MetricsPort))
	return len(regexp.MustCompile(`(?m)^kubeproxy_sync_proxy_rules_last_timestamp_seconds\{.*\} [1-9]`).FindAllString(page, -1)) == len(lab.Families)
}

// awaitFirstSync asks the proxy as well, since one Service may work before all do.
func (t *trial) awaitFirstSync(ctx context.Context, started time.Time) error {
	took, err := t.await(ctx, started, func() bool {
		time.Sleep(10 * time.Millisecond)
		if t.result.Contender.Peer {
			return t.hasSynced(ctx) && t.reachesBacker()
		}
		// In the iptables modes, each scrape of the agent runs programs.
		_, err := t.node.GetOK(ctx, fmt.Sprintf("http://127.0.0.1:%d/readyz", proxy.MetricsPort))
		return err == nil && t.reachesBacker()
	})
	return t.record(coldStart, took.Seconds(), err)
}

// record sets a figure that was timed, or that ran into the limit, and passes err on.
func (t *trial) record(name figure, seconds float64, err error) error {
	if errors.Is(err, errLimit) {
		t.result.Figures[name] = measurement{Value: t.limit.Seconds(), AtLeast: true}
	} else if err == nil {
		t.result.Figures.set(name, seconds)
	}
	return err
}

// countBytes counts all that comes in over the node's link for one flip: headers,
// and the acknowledgements of whatever the node sends in return.
func (t *trial) countBytes(ctx context.Context) error {
	var samples []float64
	for range min(t.samples, 5) {
		pause.For(ctx, quietSpell/4)
		before, beforeErr := t.node.BytesReceived()
		_, err := t.update(ctx, flip(t.hundred))
		pause.For(ctx, quietSpell)
		after, afterErr := t.node.BytesReceived()
		if err := errors.Join(beforeErr, err, afterErr); err != nil {
			return err
		}
		samples = append(samples, float64(after-before))
	}
	t.result.Figures.set(flipBytes, median(samples))
	return nil
}

func median(samples []float64) float64 {
	slices.Sort(samples)
	return (samples[len(samples)/2] + samples[(len(samples)-1)/2]) / 2
}
