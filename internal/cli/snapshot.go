package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

type snapshotVerb struct {
	service string
	local   bool
	agent   string
}

func (t *Tool) snapshotCommand() *cobra.Command {
	var v snapshotVerb
	command := &cobra.Command{
		Use:   "snapshot (NODE | --local)",
		Short: "Print all that one node should forward",
		Long: `Print all that one node should forward, in every namespace unless -n names one.

The lines that name the node go to standard error, so what is left can be
compared between nodes, or between the control plane and a node's own agent.`,
		Example: `  switchyard snapshot node-a -n shop --service web
  diff <(switchyard snapshot node-a) <(switchyard snapshot node-b)
  switchyard snapshot --local`,
		Args: between(0, 1), ValidArgsFunction: t.firstArgument(nodeNames), RunE: t.verb(v.run),
	}
	flags := command.Flags()
	flags.StringVar(&v.service, "service", "", "Only Services with this name.")
	flags.BoolVar(&v.local, "local", false, "Ask the agent on this machine, which needs no control plane.")
	flags.StringVar(&v.agent, "agent", "127.0.0.1:10249", "The agent's --metrics-bind-address, for --local.")
	completeFlag(command, "service", t.completer(bareServiceNames))
	return command
}

func (v *snapshotVerb) run(ctx context.Context, c call) (err error) {
	request := &pb.GetSnapshotRequest{Namespace: c.namespace}
	if v.service != "" {
		if request.Service, err = serviceName(v.service); err != nil {
			return err
		}
	}
	if len(c.args) > 0 {
		request.Node = c.args[0]
	}
	var view *pb.GetSnapshotResponse
	switch {
	case v.local:
		view, err = localSnapshot(ctx, v.agent, request)
	case request.GetNode() == "":
		err = errors.New("name a node, or pass --local to ask the agent on this machine")
	default:
		view, err = c.snapshot(ctx, request)
	}
	if err != nil {
		return err
	}
	if c.format == show.Table {
		fmt.Fprint(c.notes, show.SnapshotHeading(view))
	}
	return c.printer.Snapshot(view)
}

func (c call) snapshot(ctx context.Context, request *pb.GetSnapshotRequest) (view *pb.GetSnapshotResponse, err error) {
	err = c.Inspect(ctx, 5*callTimeout, func(ctx context.Context, client pb.InspectClient) error {
		stream, err := client.GetSnapshot(ctx, request)
		if err == nil {
			view, err = join(stream.Recv)
		}
		return err
	})
	return view, err
}

func localSnapshot(ctx context.Context, agent string, request *pb.GetSnapshotRequest) (*pb.GetSnapshotResponse, error) {
	query := url.Values{"namespace": {request.GetNamespace()}, "service": {request.GetService()}}
	get, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+agent+"/view?"+query.Encode(), nil)
	if err != nil {
		return nil, fmt.Errorf("--agent is %q, and must be HOST:PORT", agent)
	}
	response, err := (&http.Client{Transport: &http.Transport{}, Timeout: callTimeout}).Do(get)
	if err != nil {
		return nil, fmt.Errorf("asking the agent: %w\nRun this on the node or in the agent's pod, and pass --agent if it has another --metrics-bind-address", errors.Unwrap(err))
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(io.LimitReader(response.Body, 200))
		return nil, fmt.Errorf("%s gives no view (%s): %s", agent, response.Status, strings.TrimSpace(string(reason)))
	}
	lines := json.NewDecoder(response.Body)
	view, err := join(func() (*pb.GetSnapshotResponse, error) {
		var line json.RawMessage
		if err := lines.Decode(&line); err != nil {
			return nil, err
		}
		part := &pb.GetSnapshotResponse{}
		return part, protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(line, part)
	})
	if err != nil {
		return nil, fmt.Errorf("reading the agent's view: %w", err)
	}
	if node := view.GetSummary().GetNode(); request.GetNode() != "" && request.GetNode() != node {
		return nil, fmt.Errorf("the agent here is that of %q: leave out --local to see %q", node, request.GetNode())
	}
	return view, nil
}

// join reads a view's parts until io.EOF, and makes each Service whole again.
func join(next func() (*pb.GetSnapshotResponse, error)) (*pb.GetSnapshotResponse, error) {
	view := &pb.GetSnapshotResponse{}
	for {
		part, err := next()
		switch {
		case errors.Is(err, io.EOF) && view.Summary == nil:
			return nil, errors.New("the view is empty, without even a node's name")
		case errors.Is(err, io.EOF):
			return view, nil
		case err != nil:
			return nil, err
		case view.Summary == nil:
			view.Summary = part.GetSummary()
		}
		for _, service := range part.GetServices() {
			if n := len(view.Services); service.GetContinued() && n > 0 {
				state.Rejoin(view.Services[n-1], service)
			} else {
				view.Services = append(view.Services, service)
			}
		}
	}
}
