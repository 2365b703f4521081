package migrate

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
	"github.com/switchyard-proxy/switchyard/internal/cli/preflight"
	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// unmoved are the stages from which a node moves, with those first that an earlier run has left half way.
var unmoved = []stage{onBoth, cleaningUp, onKubeProxy}

// health judges a node as `switchyard status NODE --wait` does.
var health = verdict.Standard{MaxLag: verdict.DefaultMaxLag, NeedsFirstSync: true, NeedsLiveAgent: true}

// batchSize doubles with the nodes that have moved, so it needs no memory of earlier batches.
func (m *Migration) batchSize(moved, left int) int { return min(moved+1, m.MaxBatch, left) }

// Move moves the selected nodes to Switchyard.
func (m *Migration) Move(ctx context.Context) error {
	r, err := m.begin(ctx)
	if err != nil {
		return err
	}
	if left := in(r.ready, unmoved...); len(left) > 0 {
		if proceed, err := m.prepare(ctx, left, len(r.ready[onSwitchyard])); !proceed {
			return err
		}
	}
	for number := 1; ; number++ {
		moved, left := names(r.ready[onSwitchyard]), in(r.ready, unmoved...)
		// This also completes a batch that an earlier run left at its last step.
		if err := m.awaitAlone(ctx, moved); err != nil {
			return err
		}
		m.progress(len(moved), len(moved)+len(left), "moved")
		if len(left) == 0 {
			return m.finish(in(r.notReady, unmoved...), `When every node has moved, see "Finish" in docs/migrate.md.`)
		}
		batch := left[:m.batchSize(len(moved), len(left))]
		m.say("Batch %d: %s", number, show.Names(names(batch), len(batch)))
		if err := m.moveBatch(ctx, batch); err != nil {
			return err
		}
		if r, err = m.readRoster(ctx); err != nil {
			return err
		}
	}
}

// prepare checks the cluster, shows the plan, and asks. It reports whether to go on.
func (m *Migration) prepare(ctx context.Context, left []*corev1.Node, moved int) (bool, error) {
	tally, err := preflight.Check(ctx, m.Cluster, "")
	if err != nil {
		return false, err
	}
	if !m.passes(tally.Survey(), m.Ignore) {
		return false, m.stop("the cluster does not pass `switchyard check`", nil)
	}
	var batches [][]string
	for rest := names(left); len(rest) > 0; {
		size := m.batchSize(moved, len(rest))
		batches, rest, moved = append(batches, rest[:size]), rest[size:], moved+size
	}
	m.plan("to Switchyard", batches)
	m.heedless = slices.DeleteFunc(slices.Clone(m.kubeProxy), func(set *appsv1.DaemonSet) bool {
		return !slices.ContainsFunc(left, func(node *corev1.Node) bool { return kube.RunsOn(set, node, stopKubeProxy) })
	})
	for _, set := range m.heedless {
		m.say("Before the first node moves, the DaemonSet %s/%s is made to leave the nodes with the label %s. That restarts its pods.", set.Namespace, set.Name, kubeProxyLabel)
	}
	if m.DryRun {
		return false, nil
	}
	// A control plane that cannot be reached must show before anything is written.
	if _, err := m.Fleet.Status(ctx); err != nil {
		return false, err
	}
	err = m.Confirm(ctx)
	return err == nil, err
}

// steerKubeProxy makes kube-proxy obey its label.
func (m *Migration) steerKubeProxy(ctx context.Context) error {
	for ; len(m.heedless) > 0; m.heedless = m.heedless[1:] {
		if err := m.Cluster.KeepOff(ctx, m.heedless[0], kubeProxyLabel); err != nil {
			return err
		}
	}
	return nil
}

func (m *Migration) moveBatch(ctx context.Context, batch []*corev1.Node) error {
	var shadowed, begun []string
	for _, node := range batch {
		if stageOf(node) == onKubeProxy {
			shadowed = append(shadowed, node.Name)
		} else {
			begun = append(begun, node.Name)
		}
	}
	all := names(batch)
	// A node that is half way has no shadow, so its live agent is asked, before kube-proxy stops.
	for _, step := range []func() error{
		func() error { return m.examine(ctx, shadowed, begun) },
		func() error { return m.steerKubeProxy(ctx) },
		func() error { return m.label(ctx, all, startAgent) },
		func() error { return m.awaitStarted(ctx, all) },
		func() error { return m.examine(ctx, begun, all) },
		func() error { return m.label(ctx, all, stopKubeProxy) },
		func() error { return m.awaitAlone(ctx, all) },
		func() error { return m.observe(ctx, all) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	m.say("  kube-proxy has stopped, and the agents are healthy")
	return nil
}

func (m *Migration) awaitStarted(ctx context.Context, nodes []string) error {
	late, err := m.awaitFleet(ctx, nodes, func(node *pb.NodeStatus) bool {
		// An agent in IPVS mode writes nothing until kube-proxy has stopped.
		return healthy(node) || (node.GetProxy() == pb.Proxy_PROXY_STANDBY && node.GetState() == pb.NodeState_NODE_STATE_FAILING)
	})
	if len(late) > 0 {
		return m.stop(fmt.Sprintf("those agents are not in sync after %s; kube-proxy still runs beside them", m.Timeout), nodes)
	} else if err == nil {
		m.say("  the agents have started")
	}
	return err
}

func (m *Migration) awaitAlone(ctx context.Context, nodes []string) error {
	late, err := m.awaitFleet(ctx, nodes, func(node *pb.NodeStatus) bool { return healthy(node) && servesAlone(node) })
	if len(late) > 0 {
		return m.stop(fmt.Sprintf("after %s those nodes are not in sync, healthy and rid of kube-proxy", m.Timeout), late)
	}
	return err
}

// observe stops the move if a node fails during the pause. It allows for an agent that only changes replica.
func (m *Migration) observe(ctx context.Context, nodes []string) error {
	const forgivenLooks = 3
	badLooks := map[string]int{}
	for end := time.Now().Add(m.Pause); time.Now().Before(end) && pause.For(ctx, lookPeriod); {
		fleet, err := m.Fleet.Status(ctx)
		if err != nil {
			return err
		}
		for _, name := range nodes {
			if node := find(fleet, name); !healthy(node) {
				if badLooks[name]++; badLooks[name] > forgivenLooks && !m.Cluster.IsGone(ctx, name) {
					return m.stop(fmt.Sprintf("%s has not stayed healthy: %s", name, show.Trouble(node)), nodes)
				}
			}
		}
	}
	return ctx.Err()
}

func healthy(node *pb.NodeStatus) bool { return !health.NeedsAttention(node) && node.GetHealthy() }

func servesAlone(node *pb.NodeStatus) bool {
	return node.GetProxy() == pb.Proxy_PROXY_SWITCHYARD || node.GetProxy() == pb.Proxy_PROXY_DRAINING
}

// find returns a node's status, or nil.
func find(fleet *pb.ListNodesResponse, name string) *pb.NodeStatus {
	if i, found := slices.BinarySearchFunc(fleet.GetNodes(), name, func(n *pb.NodeStatus, name string) int { return strings.Compare(n.GetName(), name) }); found {
		return fleet.GetNodes()[i]
	}
	return nil
}

// awaitFleet waits for each node's status, and returns the nodes for which the time ran out.
func (m *Migration) awaitFleet(ctx context.Context, nodes []string, holds func(*pb.NodeStatus) bool) (late []string, _ error) {
	return m.await(ctx, nodes, func(nodes []string) (map[string]string, error) {
		fleet, err := m.Fleet.Status(ctx)
		pending := map[string]string{}
		for _, name := range nodes {
			if node := find(fleet, name); !holds(node) {
				pending[name] = show.Trouble(node)
			}
		}
		return pending, err
	})
}

// stop prints why the move has stopped, and the way on and the way back. changed are the nodes that have an agent and are in doubt.
func (m *Migration) stop(reason string, changed []string) error {
	m.say("Stopped: %s.", reason)
	m.say("To go on, mend that and run the same command again.")
	if len(changed) > 0 && len(changed) <= mostListed {
		m.say("To move these nodes back: switchyard migrate --rollback %s", strings.Join(changed, " "))
	}
	m.say("To move every node back: switchyard migrate --rollback")
	return ErrStopped
}
