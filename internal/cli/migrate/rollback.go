package migrate

import (
	"context"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
	"github.com/switchyard-proxy/switchyard/internal/cli/show"
)

// unreturned are the stages from which a node goes back, with those first that an earlier run has left half way.
var unreturned = []stage{cleaningUp, onBoth, onSwitchyard}

// RollBack moves the selected nodes back to kube-proxy. It asks no replica, since they
// may be the reason. Its batches are as large as allowed from the start.
func (m *Migration) RollBack(ctx context.Context) error {
	r, err := m.begin(ctx)
	if err != nil {
		return err
	}
	left, back := in(r.ready, unreturned...), len(r.ready[onKubeProxy])
	all := back + len(left)
	for _, node := range left {
		if m.kubeProxyOn(node) == nil {
			return fmt.Errorf("no DaemonSet of kube-proxy selects the Node %s, so it would have no proxy", node.Name)
		}
	}
	if len(left) > 0 {
		m.plan("back to kube-proxy", slices.Collect(slices.Chunk(names(left), m.MaxBatch)))
		if m.DryRun {
			return nil
		} else if err := m.Confirm(ctx); err != nil {
			return err
		}
	}
	m.progress(back, all, "on kube-proxy")
	for i, batch := range slices.Collect(slices.Chunk(left, m.MaxBatch)) {
		m.say("Batch %d: %s", i+1, show.Names(names(batch), len(batch)))
		if err := m.returnBatch(ctx, batch); err != nil {
			return err
		}
		back += len(batch)
		m.progress(back, all, "on kube-proxy")
	}
	return m.finish(in(r.notReady, unreturned...), "")
}

// kubeProxyOn returns the DaemonSet that would run on a node without its label, or nil.
func (m *Migration) kubeProxyOn(node *corev1.Node) *appsv1.DaemonSet {
	if i := slices.IndexFunc(m.kubeProxy, func(set *appsv1.DaemonSet) bool { return kube.RunsOn(set, node, startKubeProxy) }); i >= 0 {
		return m.kubeProxy[i]
	}
	return nil
}

func (m *Migration) returnBatch(ctx context.Context, batch []*corev1.Node) error {
	nodes := names(batch)
	kubeProxyOn := func(name string) *appsv1.DaemonSet { return m.kubeProxyOn(batch[slices.Index(nodes, name)]) }
	for _, step := range []struct {
		change     map[string]*string
		set        func(node string) *appsv1.DaemonSet
		done, hint string
	}{
		{startKubeProxy, kubeProxyOn, "kube-proxy has started", "The agents still serve those nodes."},
		{startCleanup, func(string) *appsv1.DaemonSet { return m.cleanup }, "Switchyard's rules are gone",
			"Each pod's log says what it waits for. Until then the agent's rules forward, but follow no change."},
	} {
		if err := m.label(ctx, nodes, step.change); err != nil {
			return err
		}
		late, err := m.awaitPods(ctx, nodes, step.set)
		if err != nil {
			return err
		} else if len(late) > 0 {
			m.say("Stopped: those pods are not ready after %s. %s", m.Timeout, step.hint)
			m.say("To go on, mend that and run the same command again.")
			return ErrStopped
		}
		m.say("  %s", step.done)
	}
	return m.label(ctx, nodes, endRollback)
}

func (m *Migration) awaitPods(ctx context.Context, nodes []string, setOn func(node string) *appsv1.DaemonSet) (late []string, _ error) {
	return m.await(ctx, nodes, func(nodes []string) (map[string]string, error) {
		pending := map[string]string{}
		for _, node := range nodes {
			set := setOn(node)
			if ready, err := m.Cluster.HasReadyPod(ctx, set, node); err != nil {
				return nil, err
			} else if !ready {
				pending[node] = fmt.Sprintf("no ready pod of %s/%s", set.Namespace, set.Name)
			}
		}
		return pending, nil
	})
}
