package objects

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

const taintScaleDown = "ToBeDeletedByClusterAutoscaler"

// NewNode converts a Node. The selector picks the Nodes that should run an agent.
func NewNode(object *corev1.Node, agents labels.Selector) *Node {
	n := &Node{WantsAgent: agents.Matches(labels.Set(object.Labels)), Unguarded: unguarded(object.Labels)}
	n.Name, n.Zone = object.Name, object.Labels[corev1.LabelTopologyZone]
	for _, taint := range object.Spec.Taints {
		n.Taints = append(n.Taints, taint.Key)
	}
	for _, condition := range object.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			n.Ready = condition.Status
		}
	}
	n.Eligible = object.DeletionTimestamp == nil && !slices.Contains(n.Taints, taintScaleDown)
	if n.PodCIDRs = parsePrefixes(object.Spec.PodCIDRs); len(n.PodCIDRs) == 0 {
		n.PodCIDRs = parsePrefixes([]string{object.Spec.PodCIDR})
	}
	for _, kind := range [...]corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, address := range object.Status.Addresses {
			if addr, ok := ParseAddr(address.Address); ok && address.Type == kind {
				n.AllAddrs = append(n.AllAddrs, addr)
				if !slices.ContainsFunc(n.Addrs, func(a netip.Addr) bool { return state.FamilyOf(a) == state.FamilyOf(addr) }) {
					n.Addrs = append(n.Addrs, addr)
				}
			}
		}
	}
	return n
}

// NewServiceCIDR converts a ServiceCIDR.
func NewServiceCIDR(object *networkingv1.ServiceCIDR) *ServiceCIDR {
	return &ServiceCIDR{parsePrefixes(object.Spec.CIDRs)}
}
