package main

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// A machine's speed drifts by more than rules cost, so all the nodes take many short turns.
const (
	packetTurns    = 80
	packetsPerTurn = 50
)

// timePackets compares each node that was kept with one that has no rules, and
// then removes them. The difference is the cost of the rules and of conntrack.
func (c *testbed) timePackets(ctx context.Context) error {
	if len(c.kept) == 0 {
		return nil
	}
	bare, bareErr := c.Lab.AddNode("bare")
	targets, err := c.clusterIPs(ctx)
	if err := errors.Join(bareErr, err); err != nil {
		return err
	}
	if err := errors.Join(
		c.timeAdded(firstPacket, bare, func(node *lab.Node) (float64, error) { return c.timeConnects(node, targets) }),
		c.timeAdded(establishedPacket, bare, timeDatagrams),
	); err != nil {
		return err
	}
	c.kept = nil
	return c.removeHosts()
}

func (c *testbed) timeAdded(name figure, bare *lab.Node, turn func(*lab.Node) (float64, error)) error {
	progress("%s: %s", c.workload.name, name)
	added := make([][]float64, len(c.kept))
	for range packetTurns {
		for _, i := range c.random.Perm(len(c.kept)) {
			without, bareErr := turn(bare)
			with, err := turn(c.kept[i].node)
			if err := errors.Join(bareErr, err); err != nil {
				return err
			}
			added[i] = append(added[i], with-without)
		}
	}
	for i, t := range c.kept {
		t.result.Figures.set(name, median(added[i]))
		progress("  %s: %s", t.result.Contender, t.result.Figures.text(name))
	}
	return nil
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

// timeDatagrams returns the median seconds that a node takes to send itself a datagram
// of a flow that has had a reply. Within that call it passes four of the kernel's five hooks.
func timeDatagrams(node *lab.Node) (float64, error) {
	var ends [2]net.PacketConn
	for i := range ends {
		end, err := node.Net.ListenPacket("udp", netip.AddrPortFrom(node.IP[lab.IPv4], 0).String())
		if err != nil {
			return 0, err
		}
		defer end.Close()
		ends[i] = end
	}
	samples := make([]float64, packetsPerTurn)
	for i := range samples {
		began := time.Now()
		if _, err := ends[i%2].WriteTo([]byte{0}, ends[1-i%2].LocalAddr()); err != nil {
			return 0, err
		}
		samples[i] = time.Since(began).Seconds()
	}
	return median(samples), nil
}
