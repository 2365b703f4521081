// Package demo is the tour that "switchyard demo" gives: the real programs on
// a small lab, with every figure measured as it runs. It works inside a sandbox,
// and takes nothing of the machine's network but two ports on its loopback.
package demo

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const (
	connections = 300
	// connectionsPerBlock sets the length of the bars.
	connectionsPerBlock = 3
)

// Run gives the tour, and then keeps the cluster up until ctx ends, unless once
// is set. It runs the whole program again in a sandbox, so call it first.
func Run(ctx context.Context, out io.Writer, once bool) error {
	if err := findPrograms(); err != nil {
		return err
	}
	// One Ctrl-C arrives twice, from the terminal and from outside the sandbox,
	// and the second must not force an exit.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT)
	grpcListener, httpListener, err := enterSandbox()
	if err != nil {
		return err
	}
	if err := run(ctx, out, once, grpcListener, httpListener); ctx.Err() == nil {
		return err
	}
	fmt.Fprintln(out, "\nStopped. Nothing is left behind.")
	return nil
}

// run cleans nothing up: the kernel does, when the sandbox's first process ends.
func run(ctx context.Context, out io.Writer, once bool, grpcListener, httpListener net.Listener) error {
	touring, cancel := context.WithTimeout(ctx, lab.WaitTimeout)
	defer cancel()
	c, err := start(touring, out)
	if err != nil {
		return err
	}
	if err := tour(touring, out, c); err != nil {
		return err
	}

	c.replica.Host.Expose(grpcListener, proxy.GRPCPort)
	c.replica.Host.Expose(httpListener, proxy.HTTPPort)
	invitation := "The cluster is still up. From another shell, try:"
	if once {
		invitation = "Without --once the cluster stays up, and you can try:"
	}
	fmt.Fprintf(out, `
%s

  grpcurl -plaintext -d '{"node":"%s"}' %s switchyard.v1.Inspect/GetSnapshot
  grpcurl -plaintext %[3]s switchyard.v1.Inspect/ListNodes
  http://%s/ for the dashboard
`, invitation, c.nodes[0], grpcListener.Addr(), httpListener.Addr())
	if once {
		return nil
	}
	fmt.Fprintln(out, "\nPress Ctrl-C to stop.")
	return c.outlast(ctx)
}

// start prefers nftables mode, which needs no program. An older kernel may
// still be able to run iptables mode.
func start(ctx context.Context, out io.Writer) (*webCluster, error) {
	fmt.Fprintf(out, "Starting a control plane and %d nodes (%s) in throwaway network namespaces.\n", len(nodeNames), proxy.NFTables)
	c, err := startCluster(ctx, proxy.NFTables)
	if err == nil || ctx.Err() != nil {
		return c, err
	}
	mode, found := findIPTables()
	if !found {
		return nil, fmt.Errorf("%w\nIf the kernel's modules are not loaded yet, run the demo with sudo. On Linux before 5.13, install iptables", err)
	}
	fmt.Fprintf(out, "That failed: %v\n\nStarting again with %s.\n", err, mode)
	return startCluster(ctx, mode)
}

func tour(ctx context.Context, out io.Writer, c *webCluster) error {
	all := c.pods
	fmt.Fprintf(out, "\nThe nodes open %d connections to the Service web, at %s:\n\n", connections, service)
	if err := showSpread(out, c, all); err != nil {
		return err
	}

	leaving := all[len(all)/2]
	fmt.Fprintf(out, "\nThe pod %s goes away. Each node is sent that change and nothing else:\n\n", leaving)
	deliveries, err := c.removePod(ctx, leaving)
	if err != nil {
		return err
	}
	for _, d := range deliveries {
		fmt.Fprintf(out, "  %s  %3d bytes, in its kernel %d ms after the edit\n", d.node, d.bytes, d.took.Milliseconds())
	}

	fmt.Fprintf(out, "\nAnother %d connections:\n\n", connections)
	return showSpread(out, c, all)
}

func showSpread(out io.Writer, c *webCluster, pods []*lab.Pod) error {
	answered, err := c.connect(connections)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		count := answered[pod.Name]
		row := fmt.Sprintf("  %s on %s  %3d %s", pod, pod.Node, count, strings.Repeat("▇", count/connectionsPerBlock))
		fmt.Fprintln(out, strings.TrimRight(row, " "))
	}
	return nil
}
