package preflight

import (
	"context"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// CheckShadows adds the ready Nodes that should have a shadow, and are not in the fleet.
// The replicas expect no shadow, so they do not miss one that cannot reach them.
func CheckShadows(ctx context.Context, cluster *kube.Cluster, fleet []*pb.NodeStatus, tally *survey.Tally) error {
	shadows, err := cluster.OwnSet(ctx, kube.ShadowSet)
	if shadows == nil {
		return err
	}
	known := sets.New[string]()
	for _, node := range fleet {
		known.Insert(node.GetName())
	}
	nodes, err := cluster.Nodes(ctx)
	for _, node := range nodes {
		if !known.Has(node.Name) && kube.IsReady(node) && kube.RunsOn(shadows, node, nil) {
			tally.Add(node.Name, survey.Agents.Unknown(survey.Text{
				Cause:  "the node's shadow has reached no replica",
				Advice: "Read the log of its pod of " + kube.ShadowSet + ". The node must be able to reach the replicas' gRPC port.",
			}))
		}
	}
	return err
}
