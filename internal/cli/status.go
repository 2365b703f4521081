package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const clearScreen = "\x1b[H\x1b[2J"

type statusVerb struct {
	show.Status
	filter   pb.ListNodesRequest
	states   []string
	watch    bool
	interval time.Duration
	wait     time.Duration
}

func (t *Tool) statusCommand() *cobra.Command {
	var v statusVerb
	command := &cobra.Command{
		Use:   "status [NODE]",
		Short: "Show the replicas, and the nodes that need attention",
		Long: `Show a summary of the fleet, its replicas, and the nodes that need attention,
worst first. With a NODE, show that node and all that its agent complains of.

The exit status is 2 if a replica is not serving or a selected node needs attention.
If no node is selected, so it is while endpoints are held or many Services have lost theirs.

With --wait, it first waits until all is well, even if nothing runs yet. When the
time runs out, the exit status is 2, or 1 if there has been no answer.`,
		Example: `  switchyard status --watch
  switchyard status node-a --wait=2m
  switchyard status --zone eu-west-1a --all
  switchyard status --state failing,stale -o json`,
		Args: between(0, 1), ValidArgsFunction: t.firstArgument(nodeNames), RunE: t.verb(v.run),
	}
	flags := command.Flags()
	flags.DurationVar(&v.MaxLag, "max-lag", verdict.DefaultMaxLag, "How far behind a node may be before it needs attention.")
	flags.BoolVarP(&v.All, "all", "A", false, "List the nodes that are well too.")
	flags.IntVar(&v.Limit, "limit", 50, "The most nodes to list in a table; 0 for no limit.")
	flags.StringSliceVar(&v.states, "state", nil, "Only nodes in these states: "+strings.Join(stateNames(), ", ")+".")
	flags.StringVar(&v.filter.Zone, "zone", "", "Only nodes in this zone.")
	flags.StringVar(&v.filter.NameContains, "name-contains", "", "Only nodes whose name contains this.")
	flags.BoolVarP(&v.watch, "watch", "w", false, "Keep showing it until interrupted.")
	flags.DurationVar(&v.interval, "interval", 2*time.Second, "The pause between the looks of --watch and --wait.")
	flags.DurationVar(&v.wait, "wait", 0, "Wait this long for the answer to be healthy.")
	flags.Lookup("wait").NoOptDefVal = defaultHealthWait.String()
	command.PreRunE = v.checkWait
	completeFlag(command, "state", cobra.FixedCompletions(stateNames(), cobra.ShellCompDirectiveNoFileComp))
	completeFlag(command, "zone", t.completer(zones))
	return command
}

// stateNames are in the order of show.NodeStates.
func stateNames() (names []string) {
	for _, state := range show.NodeStates {
		names = append(names, strings.ReplaceAll(verdict.Word(state), " ", "-"))
	}
	return names
}

func (v *statusVerb) run(ctx context.Context, c call) error {
	if v.MaxLag < 0 || v.Limit < 0 || v.interval < 100*time.Millisecond {
		return errors.New("--max-lag and --limit cannot be negative, and --interval must be at least 100ms")
	}
	for _, name := range v.states {
		i := slices.Index(stateNames(), name)
		if i < 0 {
			return fmt.Errorf("--state has %q, which is none of %s", name, strings.Join(stateNames(), ", "))
		}
		v.filter.States, v.All = append(v.filter.States, show.NodeStates[i]), true
	}
	if len(c.args) > 0 {
		v.filter.Name, v.All, v.Details = c.args[0], true, true
	}
	v.Filtered = proto.Size(&v.filter) > 0
	if v.watch {
		return v.keepShowing(ctx, c)
	}
	if err := c.Check(ctx); err != nil {
		return err
	}
	if v.wait > 0 {
		return v.awaitHealth(ctx, c)
	}
	fleet, err := v.fetch(ctx, c)
	if err != nil {
		return suggestWait(err)
	}
	return v.report(c, fleet)
}

func (v *statusVerb) report(c call, fleet *pb.ListNodesResponse) error {
	c.badNews = !v.Healthy(fleet)
	return c.printer.Status(fleet, v.Status)
}

var errNoMatch = errors.New("--all alone lists them")

func (v *statusVerb) fetch(ctx context.Context, c call) (*pb.ListNodesResponse, error) {
	fleet, err := c.listNodes(ctx, &v.filter)
	v.Now = time.Now()
	if err != nil || len(fleet.GetNodes()) > 0 {
		return fleet, err
	}
	// A slip of the finger must not pass for health. That no node is in some state is an answer.
	anyState, matching := proto.CloneOf(&v.filter), fleet
	if anyState.States = nil; proto.Size(anyState) == 0 {
		return fleet, nil
	} else if len(v.states) > 0 {
		matching, err = c.listNodes(ctx, anyState)
	}
	if err == nil && len(matching.GetNodes()) == 0 {
		return nil, fmt.Errorf("none of the fleet's %d nodes matches: %w", fleet.GetSummary().GetNodes(), errNoMatch)
	}
	return fleet, err
}

// keepShowing outlasts any fault once it has had one answer.
func (v *statusVerb) keepShowing(ctx context.Context, c call) error {
	out := c.printer.Out
	for first := true; ; first = false {
		fleet, err := v.fetch(ctx, c)
		if ctx.Err() != nil {
			return nil //nolint:nilerr // an interrupt is how a watch ends
		} else if err != nil && first {
			return err
		}
		switch {
		case c.format == show.YAML:
			fmt.Fprintln(out, "---")
		case c.format == show.Table && isTerminal(out):
			fmt.Fprintf(out, "%sAt %s; Ctrl-C ends.\n\n", clearScreen, v.Now.Format(time.TimeOnly))
		case c.format == show.Table:
			fmt.Fprintf(out, "--- %s\n", v.Now.Format(time.RFC3339))
		}
		if errors.Is(err, errNoMatch) {
			fmt.Fprintln(c.notes, advise(err))
		} else if err != nil {
			fmt.Fprintln(c.notes, "Lost the control plane, and trying again:", advise(err))
		} else if err := c.printer.Status(fleet, v.Status); err != nil {
			return err
		}
		if !pause.For(ctx, v.interval) {
			return nil
		}
	}
}

// listNodes returns all pages as one.
func (c call) listNodes(ctx context.Context, filter *pb.ListNodesRequest) (*pb.ListNodesResponse, error) {
	request, fleet := proto.CloneOf(filter), &pb.ListNodesResponse{}
	request.PageSize = math.MaxUint32 // as many as the replica allows
	return fleet, c.Inspect(ctx, callTimeout, func(ctx context.Context, client pb.InspectClient) error {
		for {
			page, err := client.ListNodes(ctx, request)
			if err != nil {
				return err
			}
			fleet.Nodes, fleet.Summary, fleet.Replicas = append(fleet.Nodes, page.GetNodes()...), page.GetSummary(), page.GetReplicas()
			if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
				return nil
			}
		}
	})
}
