//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// shell is the operator's terminal, in a folder that has a copy of deploy/.
type shell struct {
	t         *testing.T
	dir       string
	variables []string
}

// A node that is a namespace may not size the conntrack table, which belongs to the whole machine.
// That setting, and the answer to migrate's question, are all that the drills add to the commands in the docs.
const preamble = `helm() {
	if [[ $1 == install ]]; then set -- "$@" --set agent.config.conntrack.maxPerCore=0; fi
	command helm "$@"
}
switchyard() { command switchyard "$@" <<<y; }
`

func newShell(t *testing.T, checkout string) shell {
	s := shell{t: t, dir: t.TempDir()}
	must(t, os.CopyFS(filepath.Join(s.dir, "deploy"), os.DirFS(filepath.Join(checkout, "deploy"))))
	s.run(`sed -i 's/^\( *\)kind: KubeProxyConfiguration$/&\n\1conntrack: {maxPerCore: 0}/' deploy/switchyard.yaml`)
	return s
}

// with returns a shell that has further variables, each written NAME=value.
func (s shell) with(variables ...string) shell {
	s.variables = slices.Concat(s.variables, variables)
	return s
}

// try returns what a script prints. An error has its standard error too.
func (s shell) try(script string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	var stderr strings.Builder
	command := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", preamble+script)
	command.Dir, command.Env, command.Stderr = s.dir, append(os.Environ(), s.variables...), &stderr
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	command.Cancel = func() error { return syscall.Kill(-command.Process.Pid, syscall.SIGKILL) }
	output, err := command.Output()
	if err != nil {
		err = fmt.Errorf("%s\nwith %v: %w\n%s%s", script, s.variables, err, output, &stderr)
	}
	return strings.TrimSpace(string(output)), err
}

func (s shell) run(script string) string {
	s.t.Helper()
	output, err := s.try(script)
	must(s.t, err)
	return output
}

// follow runs the commands under one heading of a page in docs/, and returns what they print.
func (s shell) follow(page, heading string) string {
	s.t.Helper()
	began := time.Now()
	output := s.run(s.commands(page, heading))
	s.t.Logf("%s, %q: done at %s, in %.0f s", page, heading, time.Now().UTC().Format(time.TimeOnly), time.Since(began).Seconds())
	return output
}

func (s shell) commands(page, heading string) (script string) {
	s.t.Helper()
	text, err := os.ReadFile(filepath.Join("../../docs", page))
	must(s.t, err)
	for _, section := range regexp.MustCompile(`(?m)^##+ `).Split(string(text), -1) {
		if strings.HasPrefix(section, heading+"\n") {
			for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
				script += block[1]
			}
		}
	}
	if script == "" {
		s.t.Fatalf("docs/%s has no commands under %q", page, heading)
	}
	return script
}
