package main

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/lab"
)

// A machine's speed drifts by more than rules cost, so the two nodes take many short turns.
const (
	firstPacketTurns = 40
	packetsPerTurn   = 100
)

// timeFirstPackets compares the node with one that has no rules. The difference
// is the cost of the rules and of conntrack.
func (t *trial) timeFirstPackets(ctx context.Context) error {
	bare, err := t.lab.AddNode("bare")
	if err := errors.Join(err, t.readClusterIPs(ctx)); err != nil {
		return err
	}
	added := make([]float64, firstPacketTurns)
	for i := range added {
		without, bareErr := t.timeConnects(bare)
		with, err := t.timeConnects(t.node)
		if err := errors.Join(bareErr, err); err != nil {
			return err
		}
		added[i] = with - without
	}
	t.result.Figures.set(firstPacket, median(added))
	return nil
}

func (c *cluster) readClusterIPs(ctx context.Context) error {
	if c.clusterIPs != nil {
		return nil
	}
	list, err := c.api.Client.CoreV1().Services("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, service := range list.Items {
		addr, _ := netip.ParseAddr(service.Spec.ClusterIP)
		ours := service.Namespace == metav1.NamespaceDefault && (service.Name == "kubernetes" || service.Name == "probed" || service.Name == "flipped")
		if addr.Is4() && !ours && service.Spec.Ports[0].Protocol == corev1.ProtocolTCP {
			c.clusterIPs = append(c.clusterIPs, netip.AddrPortFrom(addr, uint16(service.Spec.Ports[0].Port)))
		}
	}
	if len(c.clusterIPs) == 0 {
		return errors.New("the workload has no IPv4 Service on TCP")
	}
	return nil
}

// timeConnects returns the median seconds that connect takes to send a SYN from a
// node to a random Service. The kernel takes the packet through every rule within
// that call. It then vanishes on the fabric, with or without rules.
func (c *cluster) timeConnects(node *lab.Node) (float64, error) {
	samples := make([]float64, packetsPerTurn)
	err := node.Net.Do(func() error {
		for i := range samples {
			target := c.clusterIPs[c.random.IntN(len(c.clusterIPs))]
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
