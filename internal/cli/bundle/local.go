package bundle

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// podLogs is where the kubelet keeps the logs of agents.
const podLogs = "/var/log/pods/*_switchyard-agent-*/*/*.log"

// Local adds what this machine's agent, at its metrics address, and its kernel say. It needs no cluster.
func (a *Archive) Local(ctx context.Context, agent string) {
	transport := &http.Transport{}
	defer transport.CloseIdleConnections()
	for _, page := range [][2]string{{"mode.txt", "/proxyMode"}, {"settings.json", "/configz"}, {"metrics.txt", "/metrics"}, {"view.jsonl", "/view"}} {
		a.Add(ctx, "agent/"+page[0], func(ctx context.Context, out io.Writer) error {
			return Get(ctx, transport, "http://"+agent+page[1], out)
		})
	}
	// Other programs' rules are taken too, since they are the usual cause.
	commands := [][]string{
		{"nft", "list", "ruleset"}, {"iptables-nft-save", "-c"}, {"ip6tables-nft-save", "-c"}, {"iptables-legacy-save", "-c"}, {"ip6tables-legacy-save", "-c"},
		{"ip", "address"}, {"ip", "-4", "route"}, {"ip", "-6", "route"},
	}
	a.addFile(ctx, "kernel/version.txt", "/proc/version")
	// Listing sets would have the kernel load a module that only IPVS mode needs.
	if _, err := os.Stat("/proc/net/ip_vs"); err == nil {
		a.addFile(ctx, "kernel/ip_vs.txt", "/proc/net/ip_vs")
		commands = append(commands, []string{"ipset", "list"})
	}
	for _, command := range commands {
		a.Add(ctx, "kernel/"+strings.ReplaceAll(strings.Join(command, "-"), "--", "-")+".txt", func(ctx context.Context, out io.Writer) error {
			var complaint strings.Builder
			cmd := exec.CommandContext(ctx, command[0], command[1:]...)
			cmd.Stdout, cmd.Stderr = out, &complaint
			if err := cmd.Run(); err != nil {
				return fmt.Errorf("%w %.300s", err, complaint.String())
			}
			return nil
		})
	}
}

// LocalLogs adds the logs that the kubelet keeps of agents on this machine.
func (a *Archive) LocalLogs(ctx context.Context) {
	logs, _ := filepath.Glob(podLogs) // the pattern is valid
	if len(logs) == 0 {
		a.Miss("logs", errors.New("nothing matches "+podLogs+", which only root on the host can read"))
	}
	for _, log := range logs {
		a.addFile(ctx, "logs/"+strings.TrimPrefix(log, "/var/log/pods/"), log)
	}
}

func (a *Archive) addFile(ctx context.Context, name, path string) {
	a.Add(ctx, name, func(_ context.Context, out io.Writer) error {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.Copy(out, file)
		return err
	})
}
