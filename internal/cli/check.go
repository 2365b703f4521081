package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
	"github.com/switchyard-proxy/switchyard/internal/cli/preflight"
	"github.com/switchyard-proxy/switchyard/internal/cli/reach"
	"github.com/switchyard-proxy/switchyard/internal/proxyconfig"
	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

var modeNames = []string{string(proxyconfig.Auto), string(proxyconfig.IPTables), string(proxyconfig.IPVS), string(proxyconfig.NFTables)}

type checkVerb struct {
	mode   string
	ignore []string
}

func (t *Tool) checkCommand() *cobra.Command {
	var v checkVerb
	command := &cobra.Command{
		Use:   "check [NODE...]",
		Short: "Say what would go wrong after a switch from kube-proxy",
		Long: `Say what would go wrong after a switch from kube-proxy, and what to do about it.

The cluster is checked with nothing but the kubeconfig, before Switchyard is installed.
Where there are agents, shadow or live, they check their hosts too. With a NODE, only
that host is checked.

The exit status is 2 if there is a problem, and otherwise 1 if a check could not be made.`,
		Example: `  switchyard check
  switchyard check --mode=nftables
  switchyard check node-a --ignore=calico`,
		ValidArgsFunction: t.completer(nodeNames), RunE: t.verb(v.run),
	}
	command.Flags().StringVar(&v.mode, "mode", "", "Check the cluster for this mode: "+strings.Join(modeNames, ", ")+". By default the installed agents', or else kube-proxy's.")
	completeFlag(command, "mode", cobra.FixedCompletions(modeNames, cobra.ShellCompDirectiveNoFileComp))
	addIgnore(command, &v.ignore)
	return command
}

func checkNames() (names []string) {
	for _, check := range survey.Checks {
		names = append(names, string(check))
	}
	return names
}

func addIgnore(command *cobra.Command, names *[]string) {
	command.Flags().StringSliceVar(names, "ignore", nil, "Take the problems of these checks as warnings: "+strings.Join(checkNames(), ", ")+".")
	completeFlag(command, "ignore", cobra.FixedCompletions(checkNames(), cobra.ShellCompDirectiveNoFileComp))
}

func parseIgnore(names []string) (checks []survey.Check, _ error) {
	for _, name := range names {
		if !slices.Contains(checkNames(), name) {
			return nil, fmt.Errorf("--ignore has %q, which is none of %s", name, strings.Join(checkNames(), ", "))
		}
		checks = append(checks, survey.Check(name))
	}
	return checks, nil
}

func (v *checkVerb) run(ctx context.Context, c call) error {
	ignored, err := parseIgnore(v.ignore)
	switch {
	case err != nil:
		return err
	case v.mode != "" && !slices.Contains(modeNames, v.mode):
		return fmt.Errorf("--mode is %q, and must be one of %s", v.mode, strings.Join(modeNames, ", "))
	case v.mode != "" && len(c.args) > 0:
		return errors.New("a host is checked for its agent's mode, so --mode cannot go with a NODE")
	}
	var result *pb.Survey
	if len(c.args) > 0 {
		result, err = c.checkHosts(ctx, c.args)
	} else {
		result, err = c.checkAll(ctx, kubeproxy.ProxyMode(v.mode))
	}
	if err != nil {
		return err
	}
	survey.Ignore(result, ignored)
	return errors.Join(c.printer.Check(result), c.judge(result))
}

func (c call) cluster() (*kube.Cluster, error) {
	config, err := c.APIConfig()
	if err != nil {
		return nil, err
	}
	return kube.New(config, c.ownService())
}

func (c call) checkAll(ctx context.Context, mode kubeproxy.ProxyMode) (*pb.Survey, error) {
	cluster, err := c.cluster()
	if err != nil {
		return nil, err
	}
	tally, err := preflight.Check(ctx, cluster, mode)
	if err != nil {
		return nil, err
	}
	// The fleet is listed first, so that no shadow can come too late for the check and still pass.
	var hosts *pb.Survey
	fleet, err := c.listNodes(ctx, &pb.ListNodesRequest{})
	if err == nil {
		err = preflight.CheckShadows(ctx, cluster, fleet.GetNodes(), tally)
	}
	if err == nil {
		hosts, err = c.checkHosts(ctx, nil)
	}
	installed, _ := cluster.OwnSet(ctx, kube.AgentSet) // the check of the settings has met any error
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case (errors.Is(err, reach.ErrNoPods) && installed == nil) || (err == nil && hosts.GetNodes() == 0):
		tally.Add("", survey.Agents.Note(survey.Text{
			Cause: "there are no agents to check the hosts", Advice: "Install the chart with agent.shadow=true, which changes nothing on the nodes, and check again.",
		}))
	case err != nil:
		tally.Add("", survey.Agents.Unknown(survey.Text{Cause: "the agents cannot be asked", Detail: withoutAdvice.FindString(advise(err))}))
	}
	tally.AddSurvey(hosts)
	result := tally.Survey()
	result.Nodes, result.Candidates = hosts.GetNodes(), hosts.GetCandidates()
	return result, nil
}

func (c call) checkHosts(ctx context.Context, nodes []string) (result *pb.Survey, err error) {
	err = c.Inspect(ctx, surveyTimeout, func(ctx context.Context, client pb.InspectClient) error {
		response, err := client.Check(ctx, &pb.CheckRequest{Nodes: nodes})
		result = response.GetSurvey()
		return err
	})
	return result, err
}
