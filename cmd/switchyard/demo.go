package main

import "github.com/spf13/cobra"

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
