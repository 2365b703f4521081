// Package harness is the testing layer over the lab, shared by the suites under
// test/. It sets clusters up and takes them down, turns errors into failures,
// prints logs after one, and judges where packets go. It treats the proxies as
// black boxes. A suite's TestMain must call [netns.Main].
package harness

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/cluster"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const logLines = 40

// Cluster is a lab with a source of objects and a control plane, bound to one
// test. Its methods fail that test on an error, so call them from its goroutine.
// What they add is removed when the test ends.
type Cluster struct {
	*base
	t       testing.TB
	applied map[string]objects.Object
	running map[*lab.Node]started
}

// started is the proxy that was last started on a node.
type started struct {
	*lab.Process
	mode proxy.Mode
}

// base is the part of a cluster that tests can share.
type base struct {
	Options
	*cluster.Cluster
	// API is nil when the source is manifests.
	API *apiserver.Server
	// ControlPlanes is empty when the proxy is kube-proxy.
	ControlPlanes []*proxy.ControlPlane

	beacon beacon
}

// New starts a cluster with no nodes, for this test alone.
func New(t testing.TB, options Options) *Cluster {
	t.Helper()
	b, err := newBase(options)
	Must(t, err)
	t.Cleanup(func() { Must(t, b.Lab.Close()) })
	return b.bind(t)
}

func newBase(options Options) (_ *base, err error) {
	b := &base{Options: options.withDefaults()}
	if err := b.validate(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), lab.StartTimeout)
	defer cancel()
	if b.Cluster, err = cluster.Start(ctx, sources[b.Source]); err != nil {
		return nil, err
	}
	b.API, _ = b.Store.(*apiserver.Server)
	if err := errors.Join(b.beacon.start(b.Lab), b.startReplicas(ctx)); err != nil {
		return nil, errors.Join(err, b.Lab.Close())
	}
	return b, nil
}

func (b *base) startReplicas(ctx context.Context) error {
	if b.Proxy != Switchyard {
		return nil
	}
	for i := range b.Replicas {
		replica, err := b.StartReplica(ctx, fmt.Sprint("control-plane-", i+1))
		if err != nil {
			return err
		}
		b.ControlPlanes = append(b.ControlPlanes, replica)
	}
	return nil
}

func (b *base) bind(t testing.TB) *Cluster {
	t.Cleanup(func() {
		for _, replica := range b.ControlPlanes {
			logOnFailure(t, replica.Host)
		}
	})
	return &Cluster{base: b, t: t, applied: map[string]objects.Object{}, running: map[*lab.Node]started{}}
}

func logOnFailure(t testing.TB, host *lab.Host) {
	if t.Failed() {
		for _, process := range host.Processes() {
			t.Logf("the log of %s ends:\n%s", process, process.LogTail(logLines))
		}
	}
}

// adopt ties a host to the test.
func (c *Cluster) adopt(host *lab.Host) {
	c.t.Cleanup(func() {
		logOnFailure(c.t, host)
		Must(c.t, host.Remove())
	})
}

// AddNode adds a node and its Node object, with no zone and no proxy.
func (c *Cluster) AddNode(name string) *lab.Node {
	c.t.Helper()
	return c.register(c.Lab.AddNode(name))
}

// AddBridgedNode is [Cluster.AddNode] for a node whose pods share a bridge.
func (c *Cluster) AddBridgedNode(name string) *lab.Node {
	c.t.Helper()
	return c.register(c.Lab.AddBridgedNode(name))
}

func (c *Cluster) register(node *lab.Node, err error) *lab.Node {
	c.t.Helper()
	Must(c.t, err)
	c.adopt(node.Host)
	c.Apply(objects.Node(node, ""))
	return node
}

// AddPod adds a pod that serves TCP and UDP on [objects.PodPort] and any further ports.
func (c *Cluster) AddPod(node *lab.Node, name string, ports ...uint16) *lab.Pod {
	c.t.Helper()
	pod, err := node.AddPod(name, append([]uint16{objects.PodPort}, ports...)...)
	Must(c.t, err)
	c.adopt(pod.Host)
	return pod
}

// AddHost adds a plain host.
func (c *Cluster) AddHost(name string) *lab.Host {
	c.t.Helper()
	host, err := c.Lab.AddHost(name)
	Must(c.t, err)
	c.adopt(host)
	return host
}

// AddClient adds an outside host whose packets enter the cluster at a node.
func (c *Cluster) AddClient(name string, via *lab.Node) *lab.Host {
	c.t.Helper()
	client := c.AddHost(name)
	Must(c.t, client.RouteVia(via.Host))
	return client
}

// AddUpstream is [lab.Lab.AddUpstream], serving [objects.ServicePort] and any further ports.
func (c *Cluster) AddUpstream(name string, node *lab.Node, ports ...uint16) *lab.Host {
	c.t.Helper()
	upstream, err := c.Lab.AddUpstream(name, node)
	Must(c.t, err)
	c.adopt(upstream)
	Must(c.t, upstream.Serve(append([]uint16{objects.ServicePort}, ports...)...))
	return upstream
}

// StartProxy starts the cluster's proxy on a node. It does not wait: see [Cluster.AwaitSync].
func (c *Cluster) StartProxy(node *lab.Node, flags ...string) *lab.Process {
	c.t.Helper()
	return c.StartProxyAs(c.Proxy, c.Mode, node, flags...)
}

// StartProxyAs is [Cluster.StartProxy] with another program or mode.
func (c *Cluster) StartProxyAs(program Proxy, mode proxy.Mode, node *lab.Node, flags ...string) *lab.Process {
	c.t.Helper()
	var process *lab.Process
	var err error
	switch {
	case program == Switchyard:
		process, err = proxy.StartAgent(node, mode, c.ControlPlanes, flags...)
	case c.API == nil:
		err = errNoAPIServer
	default:
		// Its default, a second between syncs, would only slow tests down.
		shortPause := []string{"--iptables-min-sync-period=100ms", "--ipvs-min-sync-period=100ms"}
		process, err = proxy.StartKubeProxy(node, mode, c.API.Kubeconfig, append(shortPause, flags...)...)
	}
	Must(c.t, err)
	c.running[node] = started{process, mode}
	return process
}

// Apply creates or replaces objects. It does not wait for the proxies.
func (c *Cluster) Apply(all ...objects.Object) {
	c.t.Helper()
	for _, o := range all {
		c.applied[objects.Key(o)] = o
	}
	Must(c.t, c.Store.Apply(c.t.Context(), all...))
}

// Delete removes objects. It does not wait for the proxies.
func (c *Cluster) Delete(all ...objects.Object) {
	c.t.Helper()
	Must(c.t, c.Store.Delete(c.t.Context(), all...))
}
