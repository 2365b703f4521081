//go:build integration

package demo_test

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// The tests' own sandbox plays the user's machine.
func TestMain(m *testing.M) { netns.Main(m) }

var planes = []string{"switchyard-agent", "switchyard-controlplane"}

// install copies programs to a folder that any user can read, and that the
// demo's sandbox does not hide.
func install(t *testing.T, programs ...string) string {
	t.Helper()
	dir, err := os.MkdirTemp("/tmp", "switchyard-demo")
	harness.Must(t, err)
	t.Cleanup(func() { harness.Must(t, os.RemoveAll(dir)) })
	harness.Must(t, os.Chmod(dir, 0o755))
	for _, name := range programs {
		path, err := lab.FindSwitchyardProgram(name)
		harness.Must(t, err)
		harness.Must(t, exec.Command("install", path, dir).Run())
	}
	return dir
}

// demo returns the command, with the other programs beside it.
func demo(t *testing.T, flags ...string) *exec.Cmd {
	command := exec.Command(filepath.Join(install(t, append(planes, "switchyard")...), "switchyard"), append([]string{"demo"}, flags...)...)
	command.Dir, command.Env = "/", []string{"PATH=/usr/bin:/bin"}
	return command
}

// machine describes what the demo could leave behind.
func machine(t *testing.T) string {
	t.Helper()
	description, err := exec.Command("sh", "-ec", `iptables-nft-save; ip6tables-nft-save; iptables-legacy-save; ls -A /run
		cut -d : -f 1 /proc/net/dev; grep ' 0A ' /proc/net/tcp || true; cat /proc/self/mounts /proc/sys/net/ipv4/conf/all/route_localnet`).Output()
	harness.Must(t, err)
	processes, err := filepath.Glob("/proc/[0-9]*")
	harness.Must(t, err)
	return fmt.Sprint(string(description), processes)
}

// wantTour returns what the command printed.
func wantTour(t *testing.T, command *exec.Cmd) []byte {
	t.Helper()
	before := machine(t)
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	if after := machine(t); after != before {
		t.Errorf("before the demo there was\n%s\nand after it\n%s", before, after)
	}

	numbers := func(pattern string) (all []int) {
		for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(output, -1) {
			n, _ := strconv.Atoi(string(match[1]))
			all = append(all, n)
		}
		return all
	}
	counts, sizes := numbers(`web-\d on node-[abc] +(\d+)`), numbers(`node-[abc] +(\d+) bytes, in its kernel \d+ ms`)
	if len(counts) != 12 || len(sizes) != 3 {
		t.Fatalf("want two rounds over six pods, and a line for each of three nodes:\n%s", output)
	}
	total := 0
	for i, count := range counts {
		if removed := i == 6+3; (count == 0) != removed {
			t.Errorf("want every pod to answer, but for web-4 once it has gone:\n%s", output)
		}
		total += count
	}
	if total != 600 || min(sizes[0], sizes[1], sizes[2]) < 20 || max(sizes[0], sizes[1], sizes[2]) > 150 {
		t.Errorf("want 600 answers, and about 100 bytes for each node:\n%s", output)
	}
	return output
}

func TestTheTourRunsOnceAndLeavesNothingBehind(t *testing.T) { wantTour(t, demo(t, "--once")) }

func TestTheOtherProgramsAreFoundOnThePath(t *testing.T) {
	command := exec.Command(filepath.Join(install(t, "switchyard"), "switchyard"), "demo", "--once")
	command.Env = []string{"PATH=" + install(t, planes...)}
	wantTour(t, command)
}

// ordinaryUser is a user with no capabilities, in a user namespace of the test's own.
func ordinaryUser() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: 1000, Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: 1000, Size: 1}},
	}
}

// hideSystemPrograms leaves a command from [demo] no program to find but
// Switchyard's own. Its PATH is not enough, as the sandbox adds the sbin folders.
func hideSystemPrograms(command *exec.Cmd, runAs ...string) *exec.Cmd {
	const script = `for dir in /usr/sbin /sbin; do mount -n -t tmpfs tmpfs $dir; done; exec "$@"`
	hidden := exec.Command("sh", slices.Concat([]string{"-ec", script, "sh"}, runAs, []string{"env", "PATH=/nowhere"}, command.Args)...)
	hidden.Dir, hidden.Env = command.Dir, command.Env
	hidden.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	return hidden
}

func TestTheTourNeedsNoOtherProgramAndNoRoot(t *testing.T) {
	user := []string{"unshare", "--map-user=1000", "--map-group=1000"}
	// Where the tests run as the real root there is a real other user, which is stricter.
	if users, _ := os.ReadFile("/proc/self/uid_map"); bytes.Contains(users, []byte("4294967295")) {
		user = []string{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"}
	}
	for name, runAs := range map[string][]string{"root": nil, "an ordinary user": user} {
		t.Run(name, func(t *testing.T) {
			output := wantTour(t, hideSystemPrograms(demo(t, "--once"), runAs...))
			if complaint := regexp.MustCompile(`(?i)warn|error|fail|cannot|missing|iptables`).Find(output); complaint != nil {
				t.Errorf("the tour says %q:\n%s", complaint, output)
			}
		})
	}
}

// withoutNFTables gives a command from [demo] an agent that ends in nftables
// mode, as the real one does on an old kernel.
func withoutNFTables(t *testing.T, command *exec.Cmd) *exec.Cmd {
	t.Helper()
	agent := filepath.Join(filepath.Dir(command.Path), "switchyard-agent")
	harness.Must(t, os.Rename(agent, agent+".real"))
	harness.Must(t, os.WriteFile(agent, []byte(`#!/bin/sh
		case "$*" in *--proxy-mode=nftables*) echo this kernel is too old; exit 1; esac
		exec "$0.real" "$@"`), 0o755))
	return command
}

func TestTheTourFallsBackToIPTables(t *testing.T) {
	output := wantTour(t, withoutNFTables(t, demo(t, "--once")))
	if !regexp.MustCompile(`(?s)this kernel is too old.*Starting again with iptables`).Match(output) {
		t.Errorf("want the reason for the change of mode:\n%s", output)
	}
}

func TestWhatIsLackingIsNamed(t *testing.T) {
	program := demo(t).Path
	// after runs the demo once a script has altered namespaces that are its alone.
	after := func(script string, attributes *syscall.SysProcAttr) *exec.Cmd {
		command := exec.Command("sh", "-ec", script+`; exec "$0" demo --once`, program)
		command.SysProcAttr = attributes
		return command
	}
	limited := ordinaryUser()
	limited.AmbientCaps = []uintptr{unix.CAP_SYS_RESOURCE}
	alone := exec.Command(filepath.Join(install(t, "switchyard"), "switchyard"), "demo", "--once")
	alone.Env = []string{}

	for want, command := range map[string]*exec.Cmd{
		"needs switchyard-controlplane and switchyard-agent": alone,
		"this host does not let you make namespaces":         after("echo 0 >/proc/sys/user/max_user_namespaces", limited),
		"On Linux before 5.13, install iptables":             hideSystemPrograms(withoutNFTables(t, demo(t, "--once"))),
	} {
		if output, err := command.CombinedOutput(); err == nil || !strings.Contains(string(output), want) {
			t.Errorf("want a failure that says %q, got %v:\n%s", want, err, output)
		}
	}
}

func TestThePrintedLinesWorkUntilCtrlC(t *testing.T) {
	// Something else has the usual gRPC port.
	squatter, err := net.Listen("tcp", "127.0.0.1:10280")
	harness.Must(t, err)
	defer squatter.Close()
	command := demo(t)
	terminal, err := os.Create(filepath.Join(t.TempDir(), "terminal"))
	harness.Must(t, err)
	defer terminal.Close()
	command.Stdout, command.Stderr, command.SysProcAttr = terminal, terminal, &syscall.SysProcAttr{Setpgid: true}
	before := machine(t)
	harness.Must(t, command.Start())
	defer func() { _ = command.Process.Kill() }()

	var output []byte
	ctx, cancel := context.WithTimeout(t.Context(), lab.WaitTimeout)
	defer cancel()
	harness.Must(t, lab.Poll(ctx, func() error {
		if output, _ = os.ReadFile(terminal.Name()); !bytes.Contains(output, []byte("Ctrl-C")) {
			return fmt.Errorf("the tour has not ended:\n%s", output)
		}
		return nil
	}))

	for method, want := range map[string]string{"GetSnapshot": `"10.96.0.80:80"`, "ListNodes": "NODE_STATE_IN_SYNC"} {
		line := regexp.MustCompile(`grpcurl .*` + method).Find(output)
		shell := exec.Command("sh", "-c", string(line))
		shell.Env = []string{"PATH=" + os.Getenv("PATH")}
		if answer, err := shell.CombinedOutput(); err != nil || !strings.Contains(string(answer), want) {
			t.Errorf("%q: %v, want %s in:\n%s", line, err, want, answer)
		}
	}
	response, err := http.Get(string(regexp.MustCompile(`http://\S+`).Find(output)) + "readyz")
	harness.Must(t, err)
	if response.Body.Close(); response.StatusCode != http.StatusOK {
		t.Errorf("the replica's HTTP port answers %s", response.Status)
	}

	harness.Must(t, unix.Kill(-command.Process.Pid, unix.SIGINT)) // as a terminal does
	if err := command.Wait(); err != nil {
		t.Errorf("after Ctrl-C: %v", err)
	}
	if after := machine(t); after != before {
		t.Errorf("before the demo there was\n%s\nand after it\n%s", before, after)
	}
}
