package examine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/kubeproxy"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/modes"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/takeover"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// checkNeighbours looks for other programs' rules that depend on kube-proxy's.
func (e *Examiner) checkNeighbours(ctx context.Context) (findings []*pb.Finding) {
	variants := kubeproxy.Variants()
	for _, family := range modes.HostFamilies() {
		for _, variant := range variants {
			where := fmt.Sprintf("in %s, iptables-%s", family, variant)
			findings = slices.Concat(findings,
				checkMarkChain(ctx, family, variant, where), e.checkForwardPolicy(ctx, family, variant, where), e.checkLeftovers(family, variant))
		}
	}
	if slices.Contains(variants, xtables.NFT) && takeover.CalicoMayFollowKubeProxy(modes.HostFamilies()) {
		findings = append(findings, survey.Calico.Problem(survey.Text{
			Cause:  "with nftablesMode: Auto, Calico would change to iptables when kube-proxy's table goes",
			Advice: "Set nftablesMode: Enabled, as docs/check.md says. The node does not show that setting, so then pass --ignore=" + string(survey.Calico) + ".",
		}))
	}
	return findings
}

func checkMarkChain(ctx context.Context, family state.Family, variant xtables.Variant, where string) []*pb.Finding {
	found, err := xtables.HasChain(family, variant, kubeproxy.MarkChain)
	var jumps []xtables.Hook
	if found {
		var program *xtables.Program
		if program, err = xtables.Open(ctx, family, variant); err == nil {
			jumps, err = program.Jumps(ctx, kubeproxy.Owns)
		}
	}
	if err != nil {
		return []*pb.Finding{survey.MarkChain.Failure(err)}
	}
	if slices.ContainsFunc(jumps, func(h xtables.Hook) bool {
		return h.To() == kubeproxy.MarkChain && strings.HasPrefix(h.From.Name, "CNI-")
	}) {
		return []*pb.Finding{markChainProblem(where)}
	}
	return nil
}

func (e *Examiner) checkForwardPolicy(ctx context.Context, family state.Family, variant xtables.Variant, where string) []*pb.Finding {
	drops, policyErr := xtables.DropsForwarded(ctx, family, variant)
	accepts, err := xtables.HasChain(family, variant, xtables.Chain{Table: xtables.Filter, Name: "KUBE-FORWARD"})
	switch err = errors.Join(policyErr, err); {
	case err != nil:
		return []*pb.Finding{survey.ForwardPolicy.Failure(err)}
	case drops && accepts && e.usesNFTables():
		return []*pb.Finding{survey.ForwardPolicy.Problem(survey.Text{
			Cause: "the FORWARD policy is DROP, and nftables mode has no rule in place of kube-proxy's that accepts Service traffic", Detail: where,
			Advice: "Use iptables mode. Or have the firewall or the CNI accept pods' traffic, and pass --ignore=" + string(survey.ForwardPolicy) + ".",
		})}
	case drops:
		return []*pb.Finding{survey.ForwardPolicy.Note(survey.Text{Cause: "the FORWARD policy is DROP, and the switch removes no rule that it needs"})}
	}
	return nil
}

// checkLeftovers finds the rules of an agent that a shadow has replaced. They are ahead of kube-proxy's, and out of date.
func (e *Examiner) checkLeftovers(family state.Family, variant xtables.Variant) []*pb.Finding {
	if !e.Shadow {
		return nil
	}
	for _, mode := range modes.All() {
		if found, _ := xtables.HasChain(family, variant, mode.Entry); found { // the other checks meet any error too
			return []*pb.Finding{survey.Leftovers.Problem(survey.Text{
				Cause:  "an earlier agent's rules take the node's traffic, and no longer follow changes",
				Advice: "Label the node switchyard/agent=on to start that agent again. `switchyard migrate --rollback` then removes its rules.",
			})}
		}
	}
	return nil
}
