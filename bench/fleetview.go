package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/cluster"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

// fleetView is a fleet that is only looked at. Its first nodes have simulated agents.
type fleetView struct{ nodes, agents int }

func (v fleetView) title() string { return fmt.Sprintf("fleet view: %d Nodes", v.nodes) }

// measureView reads its Nodes from manifests, since the API server plays no part in an answer.
func (p plan) measureView(ctx context.Context, v fleetView) (_ viewResult, err error) {
	result := viewResult{Nodes: v.nodes, Agents: v.agents, Figures: figures{}}
	c, err := cluster.Start(ctx, cluster.Manifests)
	if err != nil {
		return result, err
	}
	defer c.Lab.Close()
	nodes := make([]objects.Object, v.nodes)
	for n := range nodes {
		nodes[n] = &corev1.Node{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"}, ObjectMeta: simulatedNode(n)}
	}
	command, err := lab.FindSwitchyardProgram("switchyard")
	if err := errors.Join(err, c.Store.Apply(ctx, nodes...)); err != nil {
		return result, err
	}
	replica, err := c.StartReplica(ctx, "replica")
	if err != nil {
		return result, err
	}
	agents := simulated.StartFleet(ctx, v.agents, simulated.Options{Replicas: []string{replica.Address}})
	defer agents.Stop()
	if err := agents.Await(ctx, simulated.Served); err != nil {
		return result, err
	}
	for name, look := range map[figure]func() error{
		statusTime: func() error {
			status := exec.CommandContext(ctx, command, "status", "--insecure", "--control-plane="+replica.Address)
			// The status 2 says that some nodes have no agent.
			if output, err := status.CombinedOutput(); err != nil && status.ProcessState.ExitCode() != 2 {
				return fmt.Errorf("%w: %s", err, output)
			}
			return nil
		},
		overviewTime: func() error {
			_, err := replica.Host.GetOK(ctx, replica.URL+"/api/v1/overview")
			return err
		},
	} {
		var samples []float64
		for range p.samples {
			pause.For(ctx, quietSpell) // the replica shares an overview for a second
			began := time.Now()
			if err := look(); err != nil {
				return result, fmt.Errorf("%s: %w", name, err)
			}
			samples = append(samples, time.Since(began).Seconds())
		}
		result.Figures.set(name, median(samples))
		progress("  %s: %s", name, result.Figures.text(name))
	}
	return result, nil
}

func simulatedNode(n int) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: simulated.NodeName(n), Labels: map[string]string{corev1.LabelTopologyZone: fmt.Sprint("zone-", n%3)}}
}
