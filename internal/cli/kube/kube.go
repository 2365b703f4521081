// Package kube reads and writes the Kubernetes objects that a migration is about, with the
// user's own rights. It knows the chart's names and kube-proxy's, and decides nothing.
package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/version"
	appsclient "k8s.io/client-go/kubernetes/typed/apps/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"

	"github.com/switchyard-proxy/switchyard/internal/state"
)

// The chart's DaemonSets.
const (
	AgentSet   = "switchyard-agent"
	ShadowSet  = "switchyard-shadow"
	CleanupSet = "switchyard-cleanup"
)

// requestsPerSecond lets a batch's nodes be labelled together.
const requestsPerSecond = 50

// Cluster is a client of the API server.
type Cluster struct {
	Core      coreclient.CoreV1Interface
	Apps      appsclient.AppsV1Interface
	Discovery discoveryclient.DiscoveryV1Interface
	// OwnService is the replicas' Service, whose namespace has the chart's other objects too.
	OwnService state.Name
}

// New makes no connection.
func New(config *rest.Config, ownService state.Name) (*Cluster, error) {
	config.QPS, config.Burst = requestsPerSecond, 2*requestsPerSecond
	core, coreErr := coreclient.NewForConfig(config)
	apps, appsErr := appsclient.NewForConfig(config)
	discovery, discoveryErr := discoveryclient.NewForConfig(config)
	if err := cmp.Or(coreErr, appsErr, discoveryErr); err != nil {
		return nil, fmt.Errorf("using the kubeconfig: %w", err)
	}
	return &Cluster{core, apps, discovery, ownService}, nil
}

// Version returns the API server's.
func (c *Cluster) Version(ctx context.Context) (string, error) {
	var info version.Info
	body, err := c.Core.RESTClient().Get().AbsPath("/version").Do(ctx).Raw()
	if err == nil {
		err = json.Unmarshal(body, &info)
	}
	if err != nil {
		return "", fmt.Errorf("asking the API server for its version: %w", err)
	}
	return info.GitVersion, nil
}

// Each lists objects a page at a time, and visits them one by one.
func Each[T, L runtime.Object](ctx context.Context, list func(context.Context, metav1.ListOptions) (L, error), visit func(T)) error {
	page := func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return list(ctx, options)
	}
	return pager.New(page).EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
		visit(object.(T))
		return nil
	})
}

// Nodes returns all Nodes, sorted by name.
func (c *Cluster) Nodes(ctx context.Context) (nodes []*corev1.Node, _ error) {
	if err := Each(ctx, c.Core.Nodes().List, func(node *corev1.Node) {
		// These two are most of a Node's size, and the copy lets the page go.
		node.ManagedFields, node.Status.Images = nil, nil
		nodes = append(nodes, node.DeepCopy())
	}); err != nil {
		return nil, fmt.Errorf("listing the Nodes: %w", err)
	}
	return nodes, nil
}

// IsReady reports whether a Node's kubelet is there to start and stop pods.
func IsReady(node *corev1.Node) bool {
	return node.DeletionTimestamp == nil && slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

// IsGone reports whether a Node is known to have been deleted.
func (c *Cluster) IsGone(ctx context.Context, node string) bool {
	_, err := c.Core.Nodes().Get(ctx, node, metav1.GetOptions{})
	return apierrors.IsNotFound(err)
}

// Label sets labels on a Node, and removes those that are nil. A Node that is gone needs none.
func (c *Cluster) Label(ctx context.Context, node string, labels map[string]*string) error {
	patch, err := json.Marshal(map[string]map[string]map[string]*string{"metadata": {"labels": labels}})
	if err == nil {
		_, err = c.Core.Nodes().Patch(ctx, node, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("labelling the Node %s: %w", node, err)
	}
	return nil
}

// OwnSet returns one of the chart's DaemonSets, or nil if it does not exist.
func (c *Cluster) OwnSet(ctx context.Context, name string) (*appsv1.DaemonSet, error) {
	namespace, _ := c.OwnService.Split()
	set, err := c.Apps.DaemonSets(namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("reading the DaemonSet %s/%s: %w", namespace, name, err)
	}
	return set, nil
}

// HasReadyPod reports whether a DaemonSet has a ready pod on a node, which is not being deleted.
func (c *Cluster) HasReadyPod(ctx context.Context, set *appsv1.DaemonSet, node string) (bool, error) {
	pods, err := c.Core.Pods(set.Namespace).List(ctx, metav1.ListOptions{
		LabelSelector: metav1.FormatLabelSelector(set.Spec.Selector), FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String(),
	})
	if err != nil {
		return false, fmt.Errorf("listing the pods of %s/%s: %w", set.Namespace, set.Name, err)
	}
	return slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool {
		return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
	}), nil
}
