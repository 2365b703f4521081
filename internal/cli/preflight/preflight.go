// Package preflight has those checks of `switchyard check` that need only the API server.
// It changes nothing.
package preflight

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/version"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/proxyconfig"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Check examines a cluster for agents in a mode, which may be empty. It fails only if the API server does not answer at all.
func Check(ctx context.Context, cluster *kube.Cluster, mode kubeproxy.ProxyMode) (*survey.Tally, error) {
	release, err := cluster.Version(ctx)
	if err != nil {
		return nil, err
	}
	tally := &survey.Tally{}
	tally.Add("", checkVersion(release))
	mode, findings := checkSettings(ctx, cluster, mode)
	tally.Add("", findings...)

	nodes, err := cluster.Nodes(ctx)
	if err != nil {
		tally.Add("", survey.Nodes.Failure(err))
	}
	for _, node := range nodes {
		tally.Add(node.Name, checkNode(node, mode)...)
	}
	tally.Add("", checkServices(ctx, cluster, nodes)...)
	return tally, ctx.Err()
}

var oldestKubernetes = version.MustParseGeneric("1.30")

func checkVersion(release string) *pb.Finding {
	parsed, err := version.ParseGeneric(release)
	switch {
	case err != nil:
		return survey.Version.Failure(err)
	case parsed.LessThan(oldestKubernetes):
		return survey.Version.Problem(survey.Text{
			Cause:  fmt.Sprintf("Kubernetes is %s, whose tokens cannot prove which node an agent is on", release),
			Advice: fmt.Sprintf("Upgrade to %s or newer.", oldestKubernetes),
		})
	}
	return survey.Version.Note(survey.Text{Cause: "Kubernetes is " + release})
}

// architectures are those that the images are built for.
var architectures = []string{"amd64", "arm64"}

func checkNode(node *corev1.Node, mode kubeproxy.ProxyMode) []*pb.Finding {
	const keepsItsProxy = "The chart and `switchyard migrate` leave such a node alone, so keep whichever proxy serves it."
	info := node.Status.NodeInfo
	system := cmp.Or(node.Labels[corev1.LabelOSStable], info.OperatingSystem, "linux")
	kernel, kernelErr := version.ParseGeneric(info.KernelVersion)
	var finding *pb.Finding
	switch {
	case system != "linux":
		finding = survey.Nodes.Warning(survey.Text{Cause: "an agent cannot run on " + system, Advice: keepsItsProxy})
	case node.Labels["eks.amazonaws.com/compute-type"] == "fargate" || node.Labels["type"] == "virtual-kubelet":
		finding = survey.Nodes.Warning(survey.Text{Cause: "an agent cannot run on a virtual node", Advice: keepsItsProxy})
	case info.Architecture != "" && !slices.Contains(architectures, info.Architecture):
		finding = survey.Nodes.Problem(survey.Text{
			Cause: "there is no agent's image for " + info.Architecture, Advice: "Leave these nodes out with agent.nodeSelectorExpressions, and pass --ignore=nodes.",
		})
	case mode == proxyconfig.NFTables && kernelErr == nil && kernel.LessThan(proxyconfig.NFTablesKernel):
		finding = survey.Nodes.Problem(survey.Text{
			Cause: fmt.Sprintf("nftables mode needs Linux %s or newer", proxyconfig.NFTablesKernel), Detail: "it has " + info.KernelVersion,
			Advice: "Set agent.config.mode=auto, which takes iptables mode on these nodes.",
		})
	case !kube.IsReady(node):
		finding = survey.Nodes.Warning(survey.Text{Cause: "the Node is not ready", Advice: "`switchyard migrate` leaves it out. Run that again once it is ready."})
	default:
		return nil
	}
	return []*pb.Finding{finding}
}

// checkServices works out the views as a replica would, for the sake of their problems.
func checkServices(ctx context.Context, cluster *kube.Cluster, nodes []*corev1.Node) (findings []*pb.Finding) {
	all := objects.Batch{Services: map[state.Name]*objects.Service{}, Slices: map[state.Name]*objects.Slice{}, Nodes: map[string]*objects.Node{}}
	for _, node := range nodes {
		all.Nodes[node.Name] = objects.NewNode(node, labels.Everything())
	}
	err := kube.Each(ctx, cluster.Core.Services("").List, func(object *corev1.Service) {
		if service := objects.NewService(object); service != nil {
			all.Services[service.Name] = service
		}
	})
	if err == nil {
		err = kube.Each(ctx, cluster.Discovery.EndpointSlices("").List, func(object *discoveryv1.EndpointSlice) {
			if slice := objects.NewSlice(object); slice != nil {
				all.Slices[slice.Name] = slice
			}
		})
	}
	if err != nil {
		return []*pb.Finding{survey.Services.Failure(err)}
	}
	for _, problem := range view.New(view.Options{OwnService: cluster.OwnService}).Apply(all).Problems {
		text := survey.Text{Cause: fmt.Sprintf("%s: %s", problem.Service.Name, problem.Note), Advice: serviceAdvice[problem.Reason]}
		if problem.Reason == objects.LimitExceeded {
			findings = append(findings, survey.Services.Problem(text))
		} else {
			findings = append(findings, survey.Services.Warning(text))
		}
	}
	return findings
}

var serviceAdvice = map[objects.Reason]string{
	objects.LimitExceeded:    "Split the Service, or give it fewer ports or addresses.",
	objects.FrontendConflict: "kube-proxy may choose the other Service. Give one of them another address or port.",
	objects.FrontendReserved: "Give the Service another address or port.",
	objects.UnusableField:    "Correct the field, or remove it.",
	objects.FamilyLeftOpen:   "It is so with kube-proxy too. Add a range of that family to close it.",
}
