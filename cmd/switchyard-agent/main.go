// Command switchyard-agent keeps one node's kernel in step with the control
// plane. It takes kube-proxy's flags and configuration file as well as its own.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strconv"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/dataplane"
	"github.com/switchyard-proxy/switchyard/internal/program"
)

// gcPercent trades a little processor time for memory, which every node pays for.
// In iptables mode it would only slow the start: the peak there is iptables-restore's.
const gcPercent = 20

func main() {
	o := newOptions()
	command := &cobra.Command{
		Use:   "switchyard-agent",
		Short: "Forward this node's Service traffic, in place of kube-proxy",
		Args:  cobra.NoArgs,
		RunE:  func(command *cobra.Command, _ []string) error { return run(command.Context(), o) },
	}
	o.addTo(command.Flags())
	program.Main(command)
}

func run(ctx context.Context, o *options) error {
	file := o.readFileOrPipe(ctx)
	s, err := o.resolve(file)
	if err != nil {
		return err
	}
	log, level, err := program.Logging{Format: s.proxy.Logging.Format, Verbosity: uint32(s.proxy.Logging.Verbosity)}.Logger()
	if err != nil {
		return err
	}
	if os.Getenv("GOGC") == "" && s.agent.Mode != dataplane.IPTables {
		debug.SetGCPercent(gcPercent)
	}
	for _, warning := range s.warnings {
		log.Warn(warning)
	}
	if o.writeConfigTo != "" {
		return writeFile(o.writeConfigTo, s.proxy)
	}
	s.agent.Logger, s.agent.Pages = log, pages(s.proxy, level)
	if s.agent.Task != dataplane.Forward {
		return dataplane.Run(ctx, s.agent)
	}

	if err := os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(int(*s.proxy.OOMScoreAdj))), 0); err != nil {
		log.Info("Cannot set the OOM score; the pod's priority decides it", zap.Error(err))
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	if o.configFile != "" && !file.piped {
		go func() { end(o.awaitNewFile(ctx, file, s, log)) }()
	}
	if err := dataplane.Run(ctx, s.agent); err != nil {
		return err
	}
	if cause := context.Cause(ctx); errors.Is(cause, errFileChanged) {
		return cause
	}
	return nil
}

func writeFile(path string, c *kubeproxy.KubeProxyConfiguration) error {
	content, err := yaml.Marshal(c)
	if err == nil {
		err = os.WriteFile(path, content, 0o644)
	}
	if err != nil {
		return fmt.Errorf("--write-config-to: %w", err)
	}
	return nil
}
