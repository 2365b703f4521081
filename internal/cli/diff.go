package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/survey"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// surveyTimeout allows for asking every node of a large fleet. A replica that freezes is noticed sooner.
const surveyTimeout = 6 * time.Hour

type diffVerb struct {
	sample uint32
	maxLag time.Duration
}

func (t *Tool) diffCommand() *cobra.Command {
	var v diffVerb
	command := &cobra.Command{
		Use:   "diff [NODE...]",
		Short: "Compare kube-proxy's live rules with what Switchyard would write",
		Long: `Have agents, shadow or live, read kube-proxy's rules back from the kernel and compare
them with their own views. With no NODE, a sample of the fleet is asked.

A difference counts as real once it has lasted for --max-lag. The exit status is 2 if
there is a real one, and otherwise 1 if some node could not tell.`,
		Example: `  switchyard diff
  switchyard diff node-a --max-lag=2m`,
		ValidArgsFunction: t.completer(nodeNames), RunE: t.verb(v.run),
	}
	command.Flags().Uint32Var(&v.sample, "sample", survey.DefaultSample, "How many nodes to ask if none is named; 0 for all.")
	addMaxLag(command, &v.maxLag)
	return command
}

func addMaxLag(command *cobra.Command, maxLag *time.Duration) {
	command.Flags().DurationVar(maxLag, "max-lag", survey.DefaultMaxLag, "How long kube-proxy may take over a change before that counts as a difference.")
}

func checkMaxLag(maxLag time.Duration) error {
	if maxLag <= 0 || maxLag > survey.LongestMaxLag {
		return fmt.Errorf("--max-lag is %s, and must be above zero and at most %s", maxLag, survey.LongestMaxLag)
	}
	return nil
}

func (v *diffVerb) run(ctx context.Context, c call) error {
	if err := checkMaxLag(v.maxLag); err != nil {
		return err
	}
	if v.sample == 0 {
		v.sample = math.MaxUint32
	}
	result, err := c.diff(ctx, &pb.DiffRequest{Nodes: c.args, Sample: v.sample, MaxLag: durationpb.New(v.maxLag)})
	if err != nil {
		return err
	}
	if result.GetNodes() == 0 {
		return errors.New("no node has both an agent and kube-proxy\nThe chart's agent.shadow=true starts agents that change nothing")
	}
	return errors.Join(c.printer.Diff(result), c.judge(result))
}

func (c call) diff(ctx context.Context, request *pb.DiffRequest) (result *pb.Survey, err error) {
	err = c.Inspect(ctx, surveyTimeout, func(ctx context.Context, client pb.InspectClient) error {
		response, err := client.Diff(ctx, request)
		result = response.GetSurvey()
		return err
	})
	return result, err
}

// judge sets the exit status by a survey. A failure on one node is an answer, whatever the others could not tell.
func (c call) judge(result *pb.Survey) error {
	if c.badNews = survey.Failed(result); !c.badNews && !survey.Passed(result) {
		return errors.New("the answer is incomplete")
	}
	return nil
}
