package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/internal/cli/migrate"
	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

type migrateVerb struct {
	migrate.Options
	selector      string
	ignore        []string
	maxLag        time.Duration
	rollback, yes bool
}

func (t *Tool) migrateCommand() *cobra.Command {
	var v migrateVerb
	command := &cobra.Command{
		Use:   "migrate [NODE...]",
		Short: "Move nodes from kube-proxy to Switchyard, or back",
		Long: `Move nodes from kube-proxy to Switchyard, in batches that double in size. A node moves
only if check and diff pass on it, and the next batch begins only when all that have
moved are in sync and healthy. The first failure stops it, with the exit status 2.

It labels Nodes, with your own rights, and once makes kube-proxy's DaemonSet obey those
labels. It keeps no other state, so it can be interrupted and run again.`,
		Example: `  switchyard migrate --dry-run
  switchyard migrate -l topology.kubernetes.io/zone=eu-west-1a
  switchyard migrate --rollback node-a`,
		ValidArgsFunction: t.completer(nodeNames), RunE: t.verb(v.run),
	}
	flags := command.Flags()
	flags.StringVarP(&v.selector, "selector", "l", "", "Only the Nodes with these labels.")
	flags.BoolVar(&v.rollback, "rollback", false, "Move the nodes back to kube-proxy. This needs no replica.")
	flags.BoolVar(&v.DryRun, "dry-run", false, "Check the cluster and print the batches, and change nothing.")
	flags.BoolVarP(&v.yes, "yes", "y", false, "Do not ask before changing anything.")
	flags.IntVar(&v.MaxBatch, "max-batch", 50, "The most nodes in one batch.")
	flags.DurationVar(&v.Pause, "pause", 10*time.Second, "How long a batch must stay healthy before the next begins.")
	flags.DurationVar(&v.Timeout, "timeout", 5*time.Minute, "How long a batch gets for each step.")
	addMaxLag(command, &v.maxLag)
	addIgnore(command, &v.ignore)
	return command
}

func (v *migrateVerb) check(c call) (err error) {
	v.Nodes = c.args
	if v.Selector, err = labels.Parse(v.selector); err != nil {
		return fmt.Errorf("--selector: %w", err)
	}
	if v.Ignore, err = parseIgnore(v.ignore); err != nil {
		return err
	}
	switch {
	case v.MaxBatch < 1 || v.Pause < 0 || v.Timeout <= 0:
		return errors.New("--max-batch and --timeout must be above zero, and --pause cannot be negative")
	case c.format != show.Table:
		return errors.New("migrate prints only text; `switchyard status -o json` has its progress")
	}
	return checkMaxLag(v.maxLag)
}

func (v *migrateVerb) run(ctx context.Context, c call) error {
	if err := v.check(c); err != nil {
		return err
	}
	cluster, err := c.cluster()
	if err != nil {
		return err
	}
	m := &migrate.Migration{Options: v.Options, Cluster: cluster, Fleet: migratingFleet{c, v.maxLag}, Printer: c.printer, Confirm: c.confirm}
	if v.yes {
		m.Confirm = func(context.Context) error { return nil }
	}
	if v.rollback {
		err = m.RollBack(ctx)
	} else {
		err = m.Move(ctx)
	}
	if c.badNews = errors.Is(err, migrate.ErrStopped); c.badNews {
		return nil
	} else if ctx.Err() != nil {
		return errors.New("interrupted; the same command goes on from here")
	}
	return err
}

// confirm returns nil if the user says yes.
func (c call) confirm(ctx context.Context) error {
	fmt.Fprint(c.notes, "Go ahead? [y/N] ")
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(c.input).ReadString('\n') // no answer is no
		answers <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-answers:
		if answer != "y" && answer != "yes" {
			return errors.New("nothing was changed; answer y, or pass --yes")
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// migratingFleet is a migrate.Fleet.
type migratingFleet struct {
	c      call
	maxLag time.Duration
}

func (f migratingFleet) Status(ctx context.Context) (*pb.ListNodesResponse, error) {
	return f.c.listNodes(ctx, &pb.ListNodesRequest{})
}

func (f migratingFleet) Check(ctx context.Context, nodes []string) (*pb.Survey, error) {
	return f.c.checkHosts(ctx, nodes)
}

func (f migratingFleet) Diff(ctx context.Context, nodes []string) (*pb.Survey, error) {
	return f.c.diff(ctx, &pb.DiffRequest{Nodes: nodes, MaxLag: durationpb.New(f.maxLag)})
}
