package harness

import (
	"context"
	"flag"
	"slices"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

var waitTimeout = flag.Duration("wait-timeout", lab.WaitTimeout, "how long to wait for something that should happen")

// WaitTimeout returns that flag's value.
func WaitTimeout() time.Duration { return *waitTimeout }

// Must ends the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually polls try until it returns nil. After the time given by -wait-timeout
// it ends the test with try's last error.
func Eventually(t testing.TB, try func() error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), *waitTimeout)
	defer cancel()
	Must(t, lab.Poll(ctx, try))
}

// beacon is a Service whose changes mark a place in the streams of Services and
// of slices.
type beacon struct {
	host    *lab.Host
	service *objects.Service
	port    uint16
}

func (b *beacon) start(l *lab.Lab) (err error) {
	b.service, b.port = objects.NewService("beacon"), 1024
	if b.host, err = l.AddHost("beacon"); err != nil {
		return err
	}
	return b.host.Serve(objects.PodPort)
}

// advance renames and renumbers the port, so that it works again only when
// both the Service's change and the slices' have arrived.
func (b *beacon) advance() []objects.Object {
	b.port++
	b.service.Spec.Ports[0] = objects.Port(lab.TCP, b.port, objects.PodPort)
	return b.service.Backed(objects.Endpoint{IP: b.host.IP})
}

// AwaitSync waits until the Services and slices applied so far are in the kernel
// of the given nodes, or else of all whose proxy is running. It changes the
// beacon and waits for packets to show it, so it needs nothing from the proxy.
// It does not cover changes to Nodes, nor what a proxy does after writing rules.
func (c *Cluster) AwaitSync(nodes ...*lab.Node) {
	c.t.Helper()
	if len(nodes) == 0 {
		for node, process := range c.running {
			if process.Running() {
				nodes = append(nodes, node)
			}
		}
	}
	if len(nodes) == 0 {
		c.t.Fatal("no proxy is running")
	}
	c.awaitBeacon(nodes)
	// IPVS is written one call at a time, so only a later write shows that one has ended.
	if slices.ContainsFunc(nodes, func(node *lab.Node) bool { return c.running[node].mode == proxy.IPVS }) {
		c.awaitBeacon(nodes)
	}
}

func (c *Cluster) awaitBeacon(nodes []*lab.Node) {
	c.t.Helper()
	Must(c.t, c.Store.Apply(c.t.Context(), c.beacon.advance()...))
	ctx, cancel := context.WithTimeout(c.t.Context(), *waitTimeout*2)
	defer cancel()
	for _, node := range nodes {
		process, exists := c.running[node]
		if !exists {
			c.t.Fatalf("no proxy was started on %s", node)
		}
		for _, family := range lab.Families {
			Must(c.t, process.Await(ctx, func() error {
				// The wait is short, since a probe that comes too early is lost.
				conn, err := node.Connect(c.beacon.service.Target(family), 100*time.Millisecond)
				if err != nil {
					return err
				}
				return conn.Close()
			}))
		}
	}
}
