// Package migrate moves nodes from kube-proxy to Switchyard and back. All its state is in
// three labels of each Node, so any run can go on from where another was stopped.
package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// The labels that decide which proxy runs on a node.
const (
	agentLabel     = "switchyard/agent"
	kubeProxyLabel = "switchyard/kube-proxy"
	cleanupLabel   = "switchyard/cleanup"
)

// The changes to them, in the order of a move and of a rollback. A nil label is removed.
var (
	startAgent    = map[string]*string{agentLabel: new("on"), cleanupLabel: nil}
	stopKubeProxy = map[string]*string{kubeProxyLabel: new("off")}

	startKubeProxy = map[string]*string{kubeProxyLabel: nil}
	startCleanup   = map[string]*string{cleanupLabel: new("true")}
	endRollback    = map[string]*string{agentLabel: nil, cleanupLabel: nil}
)

// ErrStopped says that some nodes have not arrived. The reason has been printed.
var ErrStopped = errors.New("the migration has stopped")

// Options are the command's flags and arguments.
type Options struct {
	// A node must match the Selector, and be among the Nodes if there are any.
	Selector labels.Selector
	Nodes    []string

	DryRun         bool
	MaxBatch       int
	Pause, Timeout time.Duration
	Ignore         []survey.Check
}

// Fleet is the control plane.
type Fleet interface {
	Status(context.Context) (*pb.ListNodesResponse, error)
	Check(ctx context.Context, nodes []string) (*pb.Survey, error)
	Diff(ctx context.Context, nodes []string) (*pb.Survey, error)
}

// Migration is one run, in one direction.
type Migration struct {
	Options
	Cluster *kube.Cluster
	Fleet   Fleet
	Printer show.Printer
	// Confirm is called once, before the first write. An error ends the run.
	Confirm func(context.Context) error

	agents, cleanup *appsv1.DaemonSet
	kubeProxy       []*appsv1.DaemonSet
	// heedless are those of kube-proxy's DaemonSets that its label does not stop yet.
	heedless []*appsv1.DaemonSet
	// printed has the findings that have been shown, so that each batch does not repeat them.
	printed map[[2]string]bool
}

// findSets reads the DaemonSets, and fails unless labels can steer them.
func (m *Migration) findSets(ctx context.Context) (err error) {
	var cleanupErr, kubeProxyErr error
	m.agents, err = m.Cluster.OwnSet(ctx, kube.AgentSet)
	m.cleanup, cleanupErr = m.Cluster.OwnSet(ctx, kube.CleanupSet)
	m.kubeProxy, kubeProxyErr = m.Cluster.KubeProxySets(ctx)
	switch err = cmp.Or(err, cleanupErr, kubeProxyErr); {
	case err != nil:
		return err
	case m.agents == nil || m.cleanup == nil:
		namespace, _ := m.Cluster.OwnService.Split()
		return fmt.Errorf("the namespace %s has no DaemonSets %s and %s\nInstall the chart with agent.shadow=true, or name its namespace in --control-plane-service",
			namespace, kube.AgentSet, kube.CleanupSet)
	case m.agents.Spec.Template.Spec.NodeSelector[agentLabel] != "on":
		return fmt.Errorf("the agents run on every node, with or without the label %s: there is no migration under way\n"+
			`To go back from there, see "Roll back after finishing" in docs/migrate.md`, agentLabel)
	case len(m.kubeProxy) == 0:
		return errors.New("kube-system has no DaemonSet of kube-proxy, so labels can neither stop nor start it")
	}
	return nil
}

// stage is how far a node has come, by its labels.
type stage int

const (
	onKubeProxy stage = iota
	// onBoth has an agent and kube-proxy, on the way there or back.
	onBoth
	onSwitchyard
	cleaningUp
)

func stageOf(node *corev1.Node) stage {
	_, kubeProxyOff := node.Labels[kubeProxyLabel]
	switch agent := node.Labels[agentLabel] == "on"; {
	case node.Labels[cleanupLabel] == "true":
		return cleaningUp
	case agent && kubeProxyOff:
		return onSwitchyard
	case agent || kubeProxyOff:
		return onBoth
	}
	return onKubeProxy
}

// roster is the selected nodes that can run an agent.
type roster struct {
	// ready has them by stage, with the cluster's own control plane last.
	ready    map[stage][]*corev1.Node
	notReady map[stage][]*corev1.Node
}

func (m *Migration) readRoster(ctx context.Context) (roster, error) {
	nodes, err := m.Cluster.Nodes(ctx)
	if err != nil {
		return roster{}, err
	}
	isControlPlane := func(node *corev1.Node) int {
		_, is := node.Labels["node-role.kubernetes.io/control-plane"]
		return map[bool]int{true: 1}[is]
	}
	slices.SortStableFunc(nodes, func(a, b *corev1.Node) int { return isControlPlane(a) - isControlPlane(b) })
	r := roster{map[stage][]*corev1.Node{}, map[stage][]*corev1.Node{}}
	for _, node := range nodes {
		chosen := m.Selector.Matches(labels.Set(node.Labels)) && (len(m.Nodes) == 0 || slices.Contains(m.Nodes, node.Name))
		if !chosen || !kube.RunsOn(m.agents, node, startAgent) {
			continue
		}
		list := r.ready
		if !kube.IsReady(node) {
			list = r.notReady
		}
		list[stageOf(node)] = append(list[stageOf(node)], node)
	}
	return r, nil
}

// begin reads the cluster, and fails for a selection that can only be a mistake.
func (m *Migration) begin(ctx context.Context) (roster, error) {
	if err := m.findSets(ctx); err != nil {
		return roster{}, err
	}
	r, err := m.readRoster(ctx)
	if err != nil {
		return r, err
	}
	stages := []stage{onKubeProxy, onBoth, onSwitchyard, cleaningUp}
	all := names(slices.Concat(in(r.ready, stages...), in(r.notReady, stages...)))
	for _, name := range m.Nodes {
		if !slices.Contains(all, name) {
			return r, fmt.Errorf("there is no Node %q that is selected and can run an agent", name)
		}
	}
	if len(all) == 0 {
		return r, errors.New("no Node is selected that can run an agent")
	}
	return r, nil
}

func in(nodes map[stage][]*corev1.Node, stages ...stage) (all []*corev1.Node) {
	for _, s := range stages {
		all = append(all, nodes[s]...)
	}
	return all
}

func names(nodes []*corev1.Node) (all []string) {
	for _, node := range nodes {
		all = append(all, node.Name)
	}
	return all
}

func (m *Migration) label(ctx context.Context, nodes []string, change map[string]*string) error {
	for _, node := range nodes {
		if err := m.Cluster.Label(ctx, node, change); err != nil {
			return err
		}
	}
	return nil
}
