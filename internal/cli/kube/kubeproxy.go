package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

// KubeProxySets returns the DaemonSets that run kube-proxy on Linux. It finds the same ones as the chart.
func (c *Cluster) KubeProxySets(ctx context.Context) (sets []*appsv1.DaemonSet, _ error) {
	if err := Each(ctx, c.Apps.DaemonSets(metav1.NamespaceSystem).List, func(set *appsv1.DaemonSet) {
		named := slices.Contains([]string{set.Name, set.Labels["k8s-app"], set.Spec.Template.Labels["k8s-app"]}, "kube-proxy")
		if named && !forWindows(&set.Spec.Template.Spec) {
			sets = append(sets, set)
		}
	}); err != nil {
		return nil, fmt.Errorf("looking for kube-proxy's DaemonSet: %w", err)
	}
	return sets, nil
}

var osLabels = []string{corev1.LabelOSStable, "beta.kubernetes.io/os"}

func forWindows(pod *corev1.PodSpec) bool {
	windowsOptions := cmp.Or(cmp.Or(pod.SecurityContext, &corev1.PodSecurityContext{}).WindowsOptions, &corev1.WindowsSecurityContextOptions{})
	excludesLinux := func(r corev1.NodeSelectorRequirement) bool {
		hasLinux := slices.Contains(r.Values, "linux")
		return slices.Contains(osLabels, r.Key) && ((r.Operator == corev1.NodeSelectorOpIn && !hasLinux) || (r.Operator == corev1.NodeSelectorOpNotIn && hasLinux))
	}
	terms := required(pod.DeepCopy()).NodeSelectorTerms
	return (pod.OS != nil && pod.OS.Name == corev1.Windows) || *cmp.Or(windowsOptions.HostProcess, new(false)) ||
		slices.ContainsFunc(osLabels, func(key string) bool { return pod.NodeSelector[key] == "windows" }) ||
		!slices.ContainsFunc(terms, func(term corev1.NodeSelectorTerm) bool {
			return !slices.ContainsFunc(term.MatchExpressions, excludesLinux)
		})
}

// required returns a pod's required node affinity, after giving it one with an empty term if it has none.
func required(pod *corev1.PodSpec) *corev1.NodeSelector {
	pod.Affinity = cmp.Or(pod.Affinity, &corev1.Affinity{})
	pod.Affinity.NodeAffinity = cmp.Or(pod.Affinity.NodeAffinity, &corev1.NodeAffinity{})
	selector := &pod.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	*selector = cmp.Or(*selector, &corev1.NodeSelector{NodeSelectorTerms: make([]corev1.NodeSelectorTerm, 1)})
	return *selector
}

// RunsOn reports whether a DaemonSet would select a Node, if the Node had some labels set and those that are nil removed.
func RunsOn(set *appsv1.DaemonSet, node *corev1.Node, labels map[string]*string) bool {
	changed := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name, Labels: map[string]string{}}}
	maps.Copy(changed.Labels, node.Labels)
	for key, value := range labels {
		if delete(changed.Labels, key); value != nil {
			changed.Labels[key] = *value
		}
	}
	matches, _ := nodeaffinity.GetRequiredNodeAffinity(&corev1.Pod{Spec: set.Spec.Template.Spec}).Match(changed) // the API server has validated it
	return matches
}

// KeepOff makes a DaemonSet leave the Nodes that have a label, and keeps its other conditions. That restarts its pods.
func (c *Cluster) KeepOff(ctx context.Context, set *appsv1.DaemonSet, label string) error {
	sets := c.Apps.DaemonSets(set.Namespace)
	if err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		current, err := sets.Get(ctx, set.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		terms := required(&current.Spec.Template.Spec).NodeSelectorTerms
		for i := range terms {
			terms[i].MatchExpressions = append(terms[i].MatchExpressions, corev1.NodeSelectorRequirement{Key: label, Operator: corev1.NodeSelectorOpDoesNotExist})
		}
		// A patch, unlike an update, keeps the fields of a newer Kubernetes that this program does not know.
		affinity, err := json.Marshal(current.Spec.Template.Spec.Affinity)
		if err == nil {
			patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q}, "spec": {"template": {"spec": {"affinity": %s}}}}`, current.ResourceVersion, affinity)
			_, err = sets.Patch(ctx, set.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		}
		return err
	}); err != nil {
		return fmt.Errorf("changing the DaemonSet %s/%s: %w", set.Namespace, set.Name, err)
	}
	return nil
}
