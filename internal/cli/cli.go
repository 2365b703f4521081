// Package cli is the verbs of the switchyard command: their arguments, the calls
// they make and their exit status. Package reach finds them a replica, and package
// show prints the answers. Only migrate changes anything in a cluster.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/switchyard-proxy/switchyard/internal/cli/reach"
	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	"github.com/switchyard-proxy/switchyard/internal/program"
	"github.com/switchyard-proxy/switchyard/internal/trust"
)

// BadNews is the exit status when a question was answered, and the answer is that
// something is wrong. A question that could not be asked is an error, and gives 1.
const BadNews = 2

// callTimeout bounds a call that has no deadline of its own.
const callTimeout = time.Minute

// Tool is one run of the command.
type Tool struct {
	Root *cobra.Command

	options   reach.Options
	namespace string
	format    show.Format
	badNews   bool
}

// New returns the tool for a command line, whose first word may name it as a kubectl plugin.
func New(commandLine []string) *Tool {
	t := &Tool{format: show.Table, Root: &cobra.Command{
		Use:   "switchyard",
		Short: "See what a Switchyard fleet is doing, and move a cluster to it",
		Long: `See what a Switchyard fleet is doing, and move a cluster to it from kube-proxy.

The replicas, their CA and a token are found through the kubeconfig. The exit
status is 0 if all is well, 2 if the answer is that something is wrong, and 1 if
there is no answer.`,
	}}
	// Windows ignores the case of a program's name, and adds .exe.
	name, args := strings.ToLower(filepath.Base(commandLine[0])), commandLine[1:]
	if strings.HasPrefix(name, "kubectl") {
		t.Root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl switchyard"}
	}
	if strings.HasPrefix(name, "kubectl_complete-") {
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	t.Root.SetArgs(args)

	flags := t.Root.PersistentFlags()
	flags.StringVar(&t.options.Kubeconfig, "kubeconfig", "", "The kubeconfig file. By default $KUBECONFIG, or ~/.kube/config.")
	flags.StringVar(&t.options.Context, "context", "", "The kubeconfig's context to use.")
	flags.StringVarP(&t.namespace, "namespace", "n", "", "The namespace of the Service in question.")
	flags.VarP(&t.format, "output", "o", "How to print the answer: table, json or yaml.")
	flags.StringSliceVar(&t.options.Addresses, "control-plane", nil, "Replicas to ask, as HOST:PORT. By default they are read from their Service.")
	flags.StringVar(&t.options.Service, "control-plane-service", trust.DefaultService, "The replicas' Service, as NAMESPACE/NAME.")
	flags.BoolVar(&t.options.PortForward, "port-forward", false, "Go through the API server without trying the replicas' addresses first.")
	flags.StringVar(&t.options.CAFile, "ca-file", "", "The replicas' CA. By default it is read from the cluster.")
	flags.StringVar(&t.options.Token, "token", "", "The bearer token to show to the replica. By default it comes through the kubeconfig.")
	flags.BoolVar(&t.options.Insecure, "insecure", false, "Use no TLS and no token, for replicas that run with --insecure.")
	completeFlag(t.Root, "output", cobra.FixedCompletions(show.Formats, cobra.ShellCompDirectiveNoFileComp))
	completeFlag(t.Root, "namespace", t.completer(namespaces))

	t.Root.AddCommand(t.statusCommand(), t.snapshotCommand(), t.waitCommand(), t.explainCommand(), t.historyCommand(), t.bundleCommand(),
		t.dashboardCommand(), t.checkCommand(), t.diffCommand(), t.migrateCommand(), &cobra.Command{
			Use: "version", Short: "Print the release", Args: cobra.NoArgs,
			RunE: func(command *cobra.Command, _ []string) error {
				_, err := fmt.Fprintln(command.OutOrStdout(), "switchyard", program.Version())
				return err
			},
		})
	return t
}

// ExitStatus returns the status to exit with after a run that gave no error.
func (t *Tool) ExitStatus() int {
	if t.badNews {
		return BadNews
	}
	return 0
}

// call is what a verb has to work with.
type call struct {
	*Tool
	*reach.Client
	args    []string
	printer show.Printer
	// notes is for what is not the answer.
	notes io.Writer
	input io.Reader
}

// verb runs f with a client, and makes its error fit to print.
func (t *Tool) verb(f func(context.Context, call) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		client, err := reach.New(t.options)
		if err != nil {
			return err
		}
		defer client.Close()
		out := command.OutOrStdout()
		printer := show.Printer{Out: out, Format: t.format, Colour: isTerminal(out) && os.Getenv("NO_COLOR") == ""}
		if err := f(command.Context(), call{t, client, args, printer, command.ErrOrStderr(), command.InOrStdin()}); err != nil {
			return errors.New(advise(err))
		}
		return nil
	}
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" && enableEscapes(file)
}

// advise returns an error's text, safe to print, with what to do about it.
func advise(err error) string {
	failure, fromReplica := status.FromError(err)
	if errors.Is(err, context.Canceled) || failure.Code() == codes.Canceled {
		return "interrupted"
	}
	if !fromReplica {
		lines := strings.Split(err.Error(), "\n")
		for i := range lines {
			lines[i] = show.Text(lines[i])
		}
		return strings.Join(lines, "\n")
	}
	return show.Text(failure.Message()) + map[codes.Code]string{
		codes.Unauthenticated:  "\nLog in to the cluster again, or pass a current token with --token.",
		codes.PermissionDenied: "\nAsk for a ClusterRole with that rule to be bound to you.",
		codes.Unavailable:      "\nTry again, or name another replica with --control-plane.",
		codes.DeadlineExceeded: "\nThe replica stopped answering. Try again, or name another with --control-plane.",
		codes.Unimplemented:    "\nThe replica is older than this tool, or is not one of Switchyard's.",
	}[failure.Code()]
}

// between accepts from least to most arguments, and otherwise shows the usage.
func between(least, most int) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("usage: %s", command.UseLine())
		}
		return nil
	}
}
