package cli

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// completionTimeout is how long a press of Tab may hold up a shell.
const completionTimeout = 5 * time.Second

// candidates returns the words that may come next, in any order and with repeats.
type candidates func(context.Context, call) ([]string, error)

func (t *Tool) completer(list candidates) cobra.CompletionFunc {
	return func(command *cobra.Command, args []string, typed string) (words []string, _ cobra.ShellCompDirective) {
		err := t.verb(func(ctx context.Context, c call) (err error) {
			ctx, cancel := context.WithTimeout(ctx, completionTimeout)
			defer cancel()
			words, err = list(ctx, c)
			return err
		})(command, args)
		if err != nil {
			cobra.CompDebugln(err.Error(), false)
		}
		words = slices.DeleteFunc(words, func(word string) bool {
			return word == "" || !strings.HasPrefix(word, typed) || show.Text(word) != word
		})
		slices.Sort(words)
		return slices.Compact(words), cobra.ShellCompDirectiveNoFileComp
	}
}

func (t *Tool) firstArgument(list candidates) cobra.CompletionFunc {
	return func(command *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return t.completer(list)(command, args, typed)
	}
}

func completeFlag(command *cobra.Command, flag string, complete cobra.CompletionFunc) {
	if err := command.RegisterFlagCompletionFunc(flag, complete); err != nil {
		panic(err) // the flag's name is misspelt
	}
}

func ofNodes(word func(*pb.NodeStatus) string) candidates {
	return func(ctx context.Context, c call) (words []string, _ error) {
		fleet, err := c.listNodes(ctx, &pb.ListNodesRequest{})
		for _, node := range fleet.GetNodes() {
			words = append(words, word(node))
		}
		return words, err
	}
}

var (
	nodeNames = ofNodes((*pb.NodeStatus).GetName)
	zones     = ofNodes((*pb.NodeStatus).GetZone)
)

// services asks the replica, which needs no further permission and knows which Services are proxied.
func (c call) services(ctx context.Context, namespace string, word func(namespace, name string) string) (words []string, _ error) {
	const noNode = "-" // gets the cluster's view
	view, err := c.snapshot(ctx, &pb.GetSnapshotRequest{Node: noNode, Namespace: namespace})
	for _, service := range view.GetServices() {
		words = append(words, word(state.Name(service.GetName()).Split()))
	}
	return words, err
}

func namespaces(ctx context.Context, c call) ([]string, error) {
	return c.services(ctx, "", func(namespace, _ string) string { return namespace })
}

func bareServiceNames(ctx context.Context, c call) ([]string, error) {
	return c.services(ctx, c.namespace, func(_, name string) string { return name })
}

func serviceNames(ctx context.Context, c call) ([]string, error) {
	namespace, err := c.serviceNamespace()
	if err != nil {
		return nil, err
	}
	return c.services(ctx, namespace, func(_, name string) string { return "service/" + name })
}
