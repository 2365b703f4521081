package examine

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// checkPorts finds third programs on the ports that the agent takes over from kube-proxy.
func (e *Examiner) checkPorts(ctx context.Context) (findings []*pb.Finding) {
	const advice = "Move that program to another port."
	sighting := takeover.Look(ctx, e.KubeProxy, nil)
	if sighting.HealthPortTaken {
		findings = append(findings, survey.Ports.Problem(survey.Text{Cause: "another program has the health port, " + e.KubeProxy.Health, Advice: advice}))
	}
	if sighting.MetricsPortTaken {
		findings = append(findings, survey.Ports.Warning(survey.Text{Cause: "another program has the metrics port, " + e.KubeProxy.Metrics, Advice: advice}))
	}
	snapshot, _ := e.Desired.Snapshot()
	for _, family := range modes.HostFamilies() {
		node, err := e.node(family, snapshot)
		if err != nil {
			return append(findings, survey.Ports.Failure(err))
		}
		for name, entry := range snapshot.View[state.Cluster].All() {
			spec, _ := state.DecodeSpec(entry.Header()) // a Service that cannot be read has no port
			if name != state.Unnamed && spec.HealthCheckPort != 0 && len(node.NodePortAddrs) > 0 &&
				takeover.HealthCheckPortTaken(ctx, netip.AddrPortFrom(node.NodePortAddrs[0], spec.HealthCheckPort)) {
				findings = append(findings, survey.Ports.Problem(survey.Text{
					Cause: fmt.Sprintf("another program has port %d, the health-check node port of %s", spec.HealthCheckPort, name), Advice: advice,
				}))
			}
		}
	}
	return findings
}

func (e *Examiner) checkReplicas(ctx context.Context) (findings []*pb.Finding) {
	for _, address := range e.Stream.Unreachable(ctx) {
		findings = append(findings, survey.Replicas.Problem(survey.Text{
			Cause:  "the replica at " + address + " cannot be reached, or does not serve",
			Advice: "See whether `switchyard status` has it as serving. If so, open its port to these nodes.",
		}))
	}
	return findings
}
