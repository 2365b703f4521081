package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/switchyard-proxy/switchyard/internal/cli/bundle"
	"github.com/switchyard-proxy/switchyard/internal/cli/kube"
	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	worstBundled = 3
	mostBundled  = 20
)

type bundleVerb struct {
	nodes       []string
	local, logs bool
	agent       string
}

func (t *Tool) bundleCommand() *cobra.Command {
	var v bundleVerb
	command := &cobra.Command{
		Use:   "bundle [--node NODE]... FILE.tar.gz",
		Short: "Gather what someone else needs to understand a fault",
		Long: `Write versions, settings, status, history, Events, logs and metrics to one file, or to
standard output for "-". For the nodes named, or else the three worst, add their views
and their kernels' rules. The file holds no token or key, and lists what could not be had.

With --local, gather this machine's agent and kernel, which needs no cluster.`,
		Example: `  switchyard bundle --node node-a fault.tar.gz
  sudo switchyard bundle --local node.tar.gz`,
		Args: between(1, 1), RunE: t.verb(v.run),
	}
	flags := command.Flags()
	flags.StringSliceVar(&v.nodes, "node", nil, fmt.Sprintf("A node to include; at most %d.", mostBundled))
	flags.BoolVar(&v.local, "local", false, "Gather only from this machine.")
	flags.BoolVar(&v.logs, "logs", true, "With --local, take the agent's logs from the kubelet's folder.")
	flags.StringVar(&v.agent, "agent", "127.0.0.1:10249", "The agent's --metrics-bind-address, for --local.")
	completeFlag(command, "node", t.completer(nodeNames))
	return command
}

func (v *bundleVerb) run(ctx context.Context, c call) (err error) {
	name, out := c.args[0], c.printer.Out
	switch {
	case len(v.nodes) > mostBundled:
		return fmt.Errorf("--node names %d nodes, and the limit is %d", len(v.nodes), mostBundled)
	case v.local && len(v.nodes) > 0:
		return errors.New("--local gathers only from this machine, so it cannot go with --node")
	case name == "-" && isTerminal(out):
		return errors.New("an archive cannot be written to a terminal: name a file")
	case name != "-":
		file, openErr := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if openErr != nil {
			return openErr
		}
		defer func() {
			if err = errors.Join(err, file.Close()); err != nil {
				_ = os.Remove(name) // half a bundle would pass for a whole one
			}
		}()
		out = file
	}
	archive := bundle.New(out)
	archive.Add(ctx, "version.txt", func(_ context.Context, out io.Writer) error {
		_, err := fmt.Fprintf(out, "switchyard %s on %s/%s, at %s\n", program.Version(), runtime.GOOS, runtime.GOARCH, time.Now().UTC().Format(time.RFC3339))
		return err
	})
	if !v.local {
		v.gather(ctx, c, archive)
	} else if archive.Local(ctx, v.agent); v.logs {
		archive.LocalLogs(ctx)
	}
	if err := errors.Join(ctx.Err(), archive.Close()); err != nil {
		return err
	}
	if archive.Files == 1 {
		return errors.New("nothing could be gathered:\n  " + strings.Join(archive.Missing, "\n  "))
	}
	fmt.Fprintf(c.notes, "Wrote %s to %s. It names your nodes, Services and addresses.\n", verdict.Count(archive.Files, "file"), name)
	for _, line := range archive.Missing {
		fmt.Fprintln(c.notes, "Missing:", show.Text(line))
	}
	return nil
}

func (v *bundleVerb) gather(ctx context.Context, c call, archive *bundle.Archive) {
	fleet, err := c.listNodes(ctx, &pb.ListNodesRequest{})
	// Each further question would wait as long for a control plane that is down.
	add := func(name string, format show.Format, write func(context.Context, show.Printer) error) {
		archive.Add(ctx, name, func(ctx context.Context, out io.Writer) error {
			if err != nil {
				return err
			}
			return write(ctx, show.Printer{Out: out, Format: format})
		})
	}
	for suffix, format := range map[string]show.Format{".txt": show.Table, ".json": show.JSON} {
		add("status"+suffix, format, func(_ context.Context, p show.Printer) error {
			return p.Status(fleet, show.Status{Standard: verdict.Usual, All: true, Details: true, Now: time.Now()})
		})
	}
	addHistory := func(name, node string) {
		add(name, show.Table, func(ctx context.Context, p show.Printer) error {
			history, err := c.history(ctx, &pb.HistoryRequest{Node: node, Limit: maxHistoryLimit})
			if err != nil {
				return err
			}
			fmt.Fprint(p.Out, show.HistoryHeading(history))
			return p.History(history)
		})
	}
	addHistory("history.txt", "")

	cluster, clusterErr := c.bundleCluster(ctx, archive)
	if clusterErr == nil {
		cluster.Overview(ctx)
	} else {
		archive.Miss("settings, events, logs and kernels", clusterErr)
		add("replica-metrics.txt", show.Table, func(ctx context.Context, p show.Printer) error {
			return bundle.Get(ctx, c.Transport(), "http://replica/metrics", p.Out)
		})
	}
	for _, node := range v.chosen(fleet) {
		prefix := "nodes/" + node + "/"
		addHistory(prefix+"history.txt", node)
		add(prefix+"view.txt", show.Table, func(ctx context.Context, p show.Printer) error {
			view, err := c.snapshot(ctx, &pb.GetSnapshotRequest{Node: node})
			if err != nil {
				return err
			}
			fmt.Fprint(p.Out, show.SnapshotHeading(view))
			return p.Snapshot(view)
		})
		if clusterErr == nil {
			cluster.Node(ctx, prefix, node)
		}
	}
}

// bundleCluster fails at once if the API server does not answer.
func (c call) bundleCluster(ctx context.Context, archive *bundle.Archive) (bundle.Cluster, error) {
	config, err := c.APIConfig()
	if err != nil {
		return bundle.Cluster{}, err
	}
	cluster, err := kube.New(config, c.ownService())
	if err == nil {
		_, err = cluster.Version(ctx)
	}
	return bundle.Cluster{Archive: archive, Cluster: cluster, Config: config}, err
}

func (v *bundleVerb) chosen(fleet *pb.ListNodesResponse) (names []string) {
	if len(v.nodes) > 0 {
		return slices.Compact(slices.Sorted(slices.Values(v.nodes)))
	}
	worst := slices.SortedStableFunc(slices.Values(fleet.GetNodes()), show.WorseFirst)
	for _, node := range worst[:min(len(worst), worstBundled)] {
		names = append(names, node.GetName())
	}
	return names
}
