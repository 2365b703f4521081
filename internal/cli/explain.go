package cli

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func (t *Tool) explainCommand() *cobra.Command {
	var node string
	command := &cobra.Command{
		Use:   "explain --node NODE (service/NAME | ADDRESS:PORT | :NODEPORT)",
		Short: "Say what one node does with a Service's traffic, and why",
		Long: `Say where one node sends a Service's traffic, why each other endpoint is left
out, and whether the source is rewritten. The node reads its kernel back to see
that it agrees; if it does not, or cannot be asked, the exit status is 2.`,
		Example: `  switchyard explain --node node-a service/web -n shop
  switchyard explain --node node-a 10.96.0.10:53`,
		Args: between(1, 1), ValidArgsFunction: t.firstArgument(serviceNames),
		RunE: t.verb(func(ctx context.Context, c call) error { return explain(ctx, c, node) }),
	}
	command.Flags().StringVar(&node, "node", "", "The node to explain it on.")
	completeFlag(command, "node", t.completer(nodeNames))
	return command
}

func explain(ctx context.Context, c call, node string) error {
	if node == "" {
		return errors.New("name the node with --node: the client's own, or the one where its packets enter the cluster")
	}
	request := &pb.ExplainRequest{Node: node, Subject: &pb.ExplainRequest_Address{Address: c.args[0]}}
	// No Service's name has a dot or a colon.
	if !strings.ContainsAny(c.args[0], ".:") {
		service, err := c.service(c.args[0])
		if err != nil {
			return err
		}
		request.Subject = &pb.ExplainRequest_Service{Service: service}
	}
	return c.Inspect(ctx, 2*callTimeout, func(ctx context.Context, client pb.InspectClient) error {
		answer, err := client.Explain(ctx, request)
		if err != nil {
			return err
		}
		c.badNews = slices.ContainsFunc(answer.GetServices(), func(e *pb.Explanation) bool { return !show.KernelAgrees(e) })
		return c.printer.Explain(node, answer)
	})
}
