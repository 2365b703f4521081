package main

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// A machine's speed drifts by more than rules cost, so all the nodes take many short turns.
const (
	firstPacketTurns = 80
	packetsPerTurn   = 50
)

// timeFirstPackets compares each node that was kept with one that has no rules, and
// then removes them. The difference is the cost of the rules and of conntrack.
func (c *testbed) timeFirstPackets(ctx context.Context) error {
	if len(c.kept) == 0 {
		return nil
	}
	progress("%s: %s", c.workload.name, firstPacket)
	bare, bareErr := c.Lab.AddNode("bare")
	targets, err := c.clusterIPs(ctx)
	if err := errors.Join(bareErr, err); err != nil {
		return err
	}
	added := make([][]float64, len(c.kept))
	for range firstPacketTurns {
		for _, i := range c.random.Perm(len(c.kept)) {
			without, bareErr := c.timeConnects(bare, targets)
			with, err := c.timeConnects(c.kept[i].node, targets)
			if err := errors.Join(bareErr, err); err != nil {
				return err
			}
			added[i] = append(added[i], with-without)
		}
	}
	for i, t := range c.kept {
		t.result.Figures.set(firstPacket, median(added[i]))
		progress("  %s: %s", t.result.Contender, t.result.Figures.text(firstPacket))
	}
	c.kept = nil
	return c.removeHosts()
}

// clusterIPs returns those of the workload.
func (c *testbed) clusterIPs(ctx context.Context) (all []netip.AddrPort, _ error) {
	list, err := c.api.Client.CoreV1().Services("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, service := range list.Items {
		addr, _ := netip.ParseAddr(service.Spec.ClusterIP)
		builtIn := service.Namespace == metav1.NamespaceDefault && service.Name == "kubernetes"
		if addr.Is4() && !builtIn && service.Spec.Ports[0].Protocol == corev1.ProtocolTCP {
			all = append(all, netip.AddrPortFrom(addr, uint16(service.Spec.Ports[0].Port)))
		}
	}
	if len(all) == 0 {
		return nil, errors.New("the workload has no IPv4 Service on TCP")
	}
	return all, nil
}

// timeConnects returns the median seconds that connect takes to send a SYN from a
// node to a random Service. The kernel takes the packet through every rule within
// that call. It then vanishes on the fabric, with or without rules.
func (c *testbed) timeConnects(node *lab.Node, targets []netip.AddrPort) (float64, error) {
	samples := make([]float64, packetsPerTurn)
	err := node.Net.Do(func() error {
		for i := range samples {
			target := targets[c.random.IntN(len(targets))]
			fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			address := &unix.SockaddrInet4{Addr: target.Addr().As4(), Port: int(target.Port())}
			began := time.Now()
			_ = unix.Connect(fd, address) // in progress, or refused by a Service with no endpoints
			samples[i] = time.Since(began).Seconds()
			_ = unix.Close(fd)
		}
		return nil
	})
	return median(samples), err
}
