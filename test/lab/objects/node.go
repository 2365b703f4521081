package objects

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
)

// Node returns the object for a lab node, in a zone unless that is empty.
func Node(n *lab.Node, zone string) *corev1.Node {
	node := &corev1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: map[string]string{corev1.LabelHostname: n.Name, corev1.LabelOSStable: "linux"}},
		Spec:       corev1.NodeSpec{PodCIDR: n.PodRange[lab.IPv4].String(), PodCIDRs: n.PodRange.Strings()},
	}
	if zone != "" {
		node.Labels[corev1.LabelTopologyZone] = zone
	}
	for _, ip := range n.IP.Strings() {
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: ip})
	}
	return node
}

// NodeThatIs returns the object for a lab node whose Ready condition has a status.
func NodeThatIs(n *lab.Node, ready corev1.ConditionStatus) *corev1.Node {
	node := Node(n, "")
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}
	return node
}
