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
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// quietSpell is longer than kube-proxy's pause between syncs.
const quietSpell = 1200 * time.Millisecond

var errLimit = errors.New("the time limit was reached")

// trial is one proxy on one new node.
type trial struct {
	*testbed
	node    *lab.Node
	process *lab.Process
	result  nodeResult

	// The probed Service has one endpoint on the node, which is one of two pods in turn.
	client  *lab.Host
	target  lab.Target
	service *objects.Service
	backers [2]*lab.Pod
	// hundred is a slice of so many endpoints.
	hundred *discoveryv1.EndpointSlice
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
	steps := []step{
		{coldStart, func(ctx context.Context) error { return t.awaitFirstSync(ctx, started) }},
		{changeIdle, t.timeIdleChanges},
	}
	if t.churnRate > 0 {
		steps = append(steps, step{changeUnderChurn, t.timeChangesUnderChurn}, step{flipBytes, t.countBytes})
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
		progress("  %s: %s", step.first, step.first.format(t.result.Figures[step.first]))
	}
	t.result.Figures.set(peakMemory, float64(peak()))
	return t.result, nil
}

// retire ends the proxy. If that wrote its rules, the node is kept for timing packets.
func (t *trial) retire() error {
	if t.result.Figures.reached(coldStart) && t.churnRate > 0 {
		if err := t.process.Kill(); err != nil {
			return err
		}
		if t.client.Probe(t.target, time.Second).Server == "" {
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
	t.client, t.target = t.node.Host, t.service.Target(lab.IPv4)
	if t.workload.probeCompany > 0 {
		// The Local policy lets a connection find one endpoint among thousands, all of which still need rules.
		t.target = t.service.NodePort().ExternalLocal().Targets(objects.NodePort, t.node.IP[lab.IPv4])[0]
		if t.client, err = t.Lab.AddHost("client"); err != nil {
			return nil, err
		}
	}
	flipped := t.pods.back(newService("flipped"), endpointsPerSlice)
	t.hundred = slicesIn(flipped)[0]
	// Source ranges make every packet of the node pass a filter.
	guarded := t.pods.back(newService("guarded").LoadBalancer(lab.PodRange[lab.IPv4].String()), 1)
	applied = slices.Concat(flipped, guarded, t.pods.back(t.service, t.workload.probeCompany), []objects.Object{t.probedSlice(), objects.Node(t.node, "zone-0")})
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
	replica, bundle, err := t.startSecureReplica(ctx)
	if err != nil {
		return started, err
	}
	token, err := t.agentToken(ctx, t.node.Name)
	tokenFile, caFile := filepath.Join(t.node.Dir, "token"), filepath.Join(t.node.Dir, "ca.crt")
	if err := errors.Join(err, os.WriteFile(tokenFile, []byte(token), 0o600), os.WriteFile(caFile, bundle, 0o600)); err != nil {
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
	return t.client.Probe(t.target, time.Second).Server == t.backers[0].Name
}

// metric returns an IPv4 series that both proxies have, or 0.
func (t *trial) metric(ctx context.Context, name string) float64 {
	page, _ := t.node.GetOK(ctx, fmt.Sprintf("http://127.0.0.1:%d/metrics", proxy.MetricsPort))
	match := regexp.MustCompile(`(?m)^kubeproxy_sync_proxy_rules_` + name + `\{ip_family="IPv4"\} (.*)$`).FindStringSubmatch(page)
	if match == nil {
		return 0
	}
	value, _ := strconv.ParseFloat(match[1], 64)
	return value
}

// awaitFirstSync asks the proxy as well, since one Service may work before all do.
func (t *trial) awaitFirstSync(ctx context.Context, started time.Time) error {
	took, err := t.await(ctx, started, func() bool {
		time.Sleep(10 * time.Millisecond)
		if t.result.Contender.Peer {
			return t.metric(ctx, "last_timestamp_seconds") > 0 && t.reachesBacker()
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

// timeChanges returns the median time from the start of an API write to the
// first connection that reaches the new endpoint.
func (t *trial) timeChanges(ctx context.Context, gap func() time.Duration) (float64, error) {
	const leastSamples = 3
	var samples []float64
	for began := time.Now(); len(samples) < t.samples && (len(samples) < leastSamples || time.Since(began) < t.window); {
		pause.For(ctx, gap())
		slices.Reverse(t.backers[:])
		slice, written := t.probedSlice(), make(chan error, 1)
		since := time.Now()
		go func() {
			_, err := t.update(ctx, slice)
			written <- err
		}()
		took, err := t.await(ctx, since, t.reachesBacker)
		if err := errors.Join(<-written, err); err != nil {
			return 0, err
		}
		samples = append(samples, took.Seconds())
	}
	return median(samples), nil
}

func (t *trial) timeIdleChanges(ctx context.Context) error {
	// kube-proxy's second sync is a full one too, and would count against the first change.
	if err := t.passOneChange(ctx); err != nil {
		return err
	}
	pause.For(ctx, quietSpell)
	total, count := t.metric(ctx, "duration_seconds_sum"), t.metric(ctx, "duration_seconds_count")
	took, err := t.timeChanges(ctx, func() time.Duration { return quietSpell })
	pause.For(ctx, quietSpell)
	if syncs := t.metric(ctx, "duration_seconds_count") - count; syncs > 0 {
		t.result.Figures.set(syncTime, (t.metric(ctx, "duration_seconds_sum")-total)/syncs)
	}
	return t.record(changeIdle, took, err)
}

func (t *trial) passOneChange(ctx context.Context) error {
	slices.Reverse(t.backers[:])
	w, err := t.update(ctx, t.probedSlice())
	if err == nil {
		_, err = t.await(ctx, w.Began, t.reachesBacker)
	}
	return err
}

func (t *trial) timeChangesUnderChurn(ctx context.Context) error {
	var writes []write
	cpu, err := cpuDuring(t.process.PID(), func() error {
		stop := t.churn(ctx, t.churnRate)
		took, err := t.timeChanges(ctx, func() time.Duration { return time.Duration((0.5 + t.random.Float64()) * float64(time.Second)) })
		err = t.record(changeUnderChurn, took, err)
		var churnErr error
		if writes, churnErr = stop(); err == nil {
			// Once this one shows, every change before it has been paid for.
			err = t.passOneChange(ctx)
		}
		return errors.Join(err, churnErr)
	})
	if err == nil {
		t.result.Figures.set(cpuPerChange, cpu.Seconds()/float64(len(writes)))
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
