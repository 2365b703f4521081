// Command bench measures Switchyard beside the real kube-proxy, in one run and
// on the same objects, in the lab. It asserts nothing: it prints what it
// measured, and each target beside its ratio.
package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

type options struct {
	plan, dump, out, only, target string
	include                       []string
	seed                          uint64
	limit                         time.Duration
}

func main() {
	var o options
	command := &cobra.Command{
		Use: "bench", Short: "Measure Switchyard beside kube-proxy", Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if _, err := netns.Isolate(); err != nil {
				return err
			}
			return run(command.Context(), o)
		},
	}
	flags := command.Flags()
	flags.StringVar(&o.plan, "plan", "quick", "What to measure: "+strings.Join(slices.Sorted(maps.Keys(plans)), ", ")+".")
	flags.StringVar(&o.dump, "dump", "", "Measure a node on the Services and EndpointSlices in this output of kubectl get -A -o yaml.")
	flags.StringVar(&o.only, "only", "", "Run only the measurements whose titles match this regular expression.")
	flags.StringVar(&o.target, "target", "", "Run only the measurements that the targets need whose titles match this regular expression.")
	flags.StringVar(&o.out, "out", "bench/out", "The folder for results.json and the charts.")
	flags.StringSliceVar(&o.include, "include", nil, "The results.json of other runs, to report with this one.")
	flags.Uint64Var(&o.seed, "seed", 1, "The seed of the objects and of the changes to them.")
	flags.DurationVar(&o.limit, "limit", 0, "How long a proxy gets for any one step. By default the plan says.")
	command.AddCommand(broadcastCommand(), performCommand())
	program.Main(command)
}

func run(ctx context.Context, o options) error {
	p, err := choosePlan(o)
	if err != nil {
		return err
	}
	results := newResults(o.seed)
	for _, path := range o.include {
		if err := results.include(path); err != nil {
			return fmt.Errorf("--include: %w", err)
		}
	}
	// What has been measured is kept and shown, even if a later stage fails.
	for _, stage := range p.stages {
		if err = errors.Join(p.runStage(ctx, stage, results), results.save(o.out)); err != nil {
			err = fmt.Errorf("%s: %w", stage.workload.name, err)
			break
		}
	}
	if err == nil {
		err = errors.Join(p.runViews(ctx, results), results.save(o.out))
	}
	results.print(os.Stdout)
	fmt.Printf("\nThe results and charts are in %s.\n", o.out)
	return err
}

var began = time.Now()

func progress(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "[%6s] %s\n", time.Since(began).Round(time.Second), fmt.Sprintf(format, args...))
}
