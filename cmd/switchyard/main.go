// Command switchyard shows what a Switchyard fleet is doing. Under the name
// kubectl-switchyard it is a kubectl plugin.
package main

import (
	"os"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // for kubeconfigs that name this provider
	"k8s.io/klog/v2"

	"github.com/switchyard-proxy/switchyard/internal/cli"
	"github.com/switchyard-proxy/switchyard/internal/program"
)

func main() {
	klog.SetLogger(logr.Discard()) // client-go logs errors that it also returns
	tool := cli.New(os.Args)
	tool.Root.AddCommand(demoCommand())
	program.Main(tool.Root)
	os.Exit(tool.ExitStatus())
}

func demoCommand() *cobra.Command {
	var once bool
	command := &cobra.Command{
		Use:   "demo",
		Short: "Run a three-node cluster on this machine, and watch a change reach it",
		Long: `Run a control plane and three nodes in throwaway network namespaces, send real
connections to a Service, remove a pod, and show what that cost each node.

It needs Linux, and either root or unprivileged user namespaces. It does not
touch this machine's own rules, and leaves nothing behind.`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			return runDemo(command.Context(), command.OutOrStdout(), once)
		},
	}
	command.Flags().BoolVar(&once, "once", false, "Exit at the end, without waiting for Ctrl-C.")
	return command
}
