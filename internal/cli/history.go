package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	maxHistoryLimit = 1000
	// A watch asks every followPeriod about the last followWindow, since a change of state is recorded some seconds after it began.
	followPeriod = time.Second
	followWindow = 30 * time.Second
	// settleTime is how long a watch keeps a change back for the nodes' reports.
	settleTime = 7 * time.Second
)

type historyVerb struct {
	filter pb.HistoryRequest
	since  time.Duration
	watch  bool
}

func (t *Tool) historyCommand() *cobra.Command {
	var v historyVerb
	command := &cobra.Command{
		Use:   "history [service/NAME]",
		Short: "Say what has changed, and when it reached the nodes",
		Long: `List the changes to Services and their endpoints, with the time that each took to
reach half and all of the nodes. Also list the nodes' changes of state, repairs and holds.

With --node, list what names that node, and the changes that it was slow to get or lacks.`,
		Example: `  switchyard history service/web -n shop --since 10m
  switchyard history --node node-a -w`,
		Args: between(0, 1), ValidArgsFunction: t.firstArgument(serviceNames), RunE: t.verb(v.run),
	}
	flags := command.Flags()
	flags.DurationVar(&v.since, "since", 0, "Only entries that are at most this old; 0 for any.")
	flags.StringVar(&v.filter.Node, "node", "", "Only entries about this node.")
	flags.Uint32Var(&v.filter.Limit, "limit", 100, "The most entries to list, the newest; at most 1000.")
	flags.BoolVarP(&v.watch, "watch", "w", false, "Keep listing new entries until interrupted.")
	completeFlag(command, "node", t.completer(nodeNames))
	return command
}

func (v *historyVerb) run(ctx context.Context, c call) (err error) {
	switch {
	case v.since < 0 || v.filter.GetLimit() == 0 || v.filter.GetLimit() > maxHistoryLimit:
		return fmt.Errorf("--since cannot be negative, and --limit must be from 1 to %d", maxHistoryLimit)
	case len(c.args) > 0:
		if v.filter.Service, err = c.service(c.args[0]); err != nil {
			return err
		}
	case c.namespace != "":
		return errors.New("-n is the namespace of a Service: name one as service/NAME, or leave -n out")
	}
	if v.since > 0 {
		v.filter.Since = durationpb.New(v.since)
	}
	history, err := c.history(ctx, &v.filter)
	if err != nil {
		return err
	}
	if c.format == show.Table {
		fmt.Fprint(c.notes, show.HistoryHeading(history))
	}
	if v.watch {
		return v.follow(ctx, c, history)
	}
	if c.format == show.Table && len(history.GetEntries()) == 0 {
		fmt.Fprintln(c.notes, "No entry matches.")
	}
	return c.printer.History(history)
}

func (c call) history(ctx context.Context, filter *pb.HistoryRequest) (history *pb.HistoryResponse, err error) {
	err = c.Inspect(ctx, callTimeout, func(ctx context.Context, client pb.InspectClient) (err error) {
		history, err = client.History(ctx, filter)
		return err
	})
	return history, err
}

// follow prints each entry once, and outlasts any fault. It takes the first answer.
func (v *historyVerb) follow(ctx context.Context, c call, history *pb.HistoryResponse) error {
	// What the first answer has left out is not to come later.
	from, printed := history.GetNow().AsTime(), map[uint64]bool{}
	if entries := history.GetEntries(); len(entries) > 0 {
		from = entries[0].GetTime().AsTime()
	}
	v.filter.Limit = maxHistoryLimit
	for answered, lost := time.Now(), false; ; {
		listed, waiting := map[uint64]bool{}, false
		for _, e := range history.GetEntries() {
			age := history.GetNow().AsTime().Sub(e.GetTime().AsTime())
			arrival := e.GetChange().GetArrival()
			waiting = waiting || (!printed[e.GetId()] && (arrival.GetPending() > 0 || arrival.GetPartial()) && age < settleTime)
			if listed[e.GetId()] = printed[e.GetId()] || !waiting; waiting || printed[e.GetId()] || e.GetTime().AsTime().Before(from) {
				continue
			}
			if c.format == show.YAML {
				fmt.Fprintln(c.printer.Out, "---")
			}
			if err := c.printer.HistoryEntry(e); err != nil {
				return err
			}
		}
		if printed = listed; !pause.For(ctx, followPeriod) {
			return nil
		}
		v.filter.Since = durationpb.New(followWindow + time.Since(answered))
		switch next, err := c.history(ctx, &v.filter); {
		case ctx.Err() != nil || status.Code(err) == codes.NotFound: // what has been deleted may come back
		case err != nil && !lost:
			fmt.Fprintln(c.notes, "Lost the control plane, and trying again; some entries may repeat:", advise(err))
			lost = true
		case err == nil:
			if next.GetTruncated() && !printed[next.GetEntries()[0].GetId()] && next.GetEntries()[0].GetTime().AsTime().After(from) {
				fmt.Fprintln(c.notes, "Entries come faster than they can be listed, so some are left out; name a Service or a node.")
			}
			history, answered, lost = next, time.Now(), false
		}
	}
}
