package lab

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"
)

// The names that a node gives its pods' links, for the detectors of local traffic.
const (
	PodLinkPrefix = "pod"
	PodBridge     = "cbr0"
)

const (
	maxNodes       = 255
	maxPodsPerNode = 253
)

// Node is a host that routes for pods, and has routes to every other node's.
type Node struct {
	*Host
	PodRange Prefixes
	// Gateway is the node's address on its pods' links, and so the source that
	// they see of a connection that it masqueraded.
	Gateway Addrs

	bridge netlink.Link // nil when pods are routed
	pods   atomic.Int32
}

// Pod is a host behind a node.
type Pod struct {
	*Host
	Node *Node

	cniResult string
}

// AddNode adds a node that routes to each pod over the pod's own link. At most
// 255 nodes can exist at once.
func (l *Lab) AddNode(name string) (*Node, error) {
	h, err := l.AddHost(name)
	if err != nil {
		return nil, err
	}
	n := &Node{Host: h}
	if err = h.Net.Do(func() error { return setSysctls(routerSysctls) }); err == nil {
		err = l.join(n)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adding node %s: %w", name, err), h.Remove())
	}
	return n, nil
}

// AddBridgedNode adds a node whose pods share the bridge [PodBridge].
func (l *Lab) AddBridgedNode(name string) (*Node, error) {
	n, err := l.AddNode(name)
	if err != nil {
		return nil, err
	}
	err = n.Net.Do(func() (err error) {
		n.bridge, err = addBridge(PodBridge, n.Gateway.within(n.PodRange))
		return errors.Join(err, filterBridges(true))
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adding node %s: %w", name, err), n.Remove())
	}
	return n, nil
}

// join gives the node a pod range, and exchanges routes with the others.
func (l *Lab) join(n *Node) error {
	l.routing.Lock()
	defer l.routing.Unlock()
	if len(l.nodes) == maxNodes {
		return fmt.Errorf("the lab has %d nodes already", maxNodes)
	}
	for taken := true; taken; {
		l.lastNode = l.lastNode%maxNodes + 1
		n.PodRange = prefixes(fmt.Sprintf("10.244.%d.0/24", l.lastNode), fmt.Sprintf("fd00:244:0:%d::/64", l.lastNode))
		taken = slices.ContainsFunc(l.nodes, func(other *Node) bool { return other.PodRange == n.PodRange })
	}
	n.Gateway = n.PodRange.Nth(1)
	for _, other := range l.nodes {
		if err := errors.Join(n.route(other.PodRange, other.IP), other.route(n.PodRange, n.IP)); err != nil {
			return err
		}
	}
	l.nodes = append(l.nodes, n)
	n.onRemove(func() error {
		l.routing.Lock()
		defer l.routing.Unlock()
		l.nodes = slices.DeleteFunc(l.nodes, func(other *Node) bool { return other == n })
		return nil
	})
	return nil
}

// AddPod adds a pod that serves TCP and UDP on the ports. Addresses are not
// reused, so a node can be given 253 pods in its life.
func (n *Node) AddPod(name string, ports ...uint16) (*Pod, error) {
	number := n.pods.Add(1)
	if number > maxPodsPerNode {
		return nil, fmt.Errorf("adding pod %s: %s has had %d pods already", name, n, maxPodsPerNode)
	}
	h, err := n.lab.newHost(name, n.PodRange.Nth(uint16(number+1)))
	if err != nil {
		return nil, fmt.Errorf("adding pod %s: %w", name, err)
	}
	n.onRemove(h.Remove)
	if err = n.Net.Do(func() error { return n.wire(h, fmt.Sprint(PodLinkPrefix, number)) }); err == nil {
		err = errors.Join(h.route(n.Gateway.Alone(), Addrs{}), h.route(everywhere, n.Gateway), h.Serve(ports...))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adding pod %s: %w", name, err), h.Remove())
	}
	return &Pod{Host: h, Node: n}, nil
}

// wire runs inside the node.
func (n *Node) wire(pod *Host, portName string) error {
	addresses := pod.IP.Alone()
	if n.bridge != nil {
		addresses = pod.IP.within(n.PodRange)
	}
	if err := pod.plug(portName, n.bridge, addresses); err != nil {
		return err
	}
	pod.onRemove(func() error { return n.Net.Do(func() error { return netlink.LinkDel(pod.port) }) })
	if n.bridge != nil {
		return netlink.LinkSetHairpin(pod.port, true)
	}
	return errors.Join(
		addAddresses(pod.port, n.Gateway.Alone(), false),
		setRoutes(pod.port, pod.IP.Alone(), Addrs{}),
		awaitLink(pod.port),
	)
}
