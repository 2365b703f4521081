//go:build integration

package netns_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

const roleVariable = "NETNS_TEST_ROLE"

// The test binary doubles as the programs under test.
var roles = map[string]func() error{"greeter": greet, "parent": startChild, "ancestor": startOrphan}

func TestMain(m *testing.M) {
	role := roles[os.Getenv(roleVariable)]
	if role == nil {
		netns.Main(m)
	}
	if err := role(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// greet answers one connection from outside its sandbox, and exits with 7.
func greet() error {
	listeners, err := netns.Isolate("127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(listeners[0].Addr())
	c, err := listeners[0].Accept()
	if err != nil {
		return err
	}
	inside, _ := os.Readlink("/proc/self/ns/net")
	run, _ := os.ReadDir("/run")
	fmt.Fprint(c, inside, " ", len(run))
	os.Exit(7)
	return nil
}

func startChild() error { return holdOutput("echo started; exec sleep 600") }

func startOrphan() error {
	if _, err := netns.Isolate(); err != nil {
		return err
	}
	return holdOutput("setsid sleep 600 & echo started; exec sleep 600")
}

func holdOutput(script string) error {
	ns, err := netns.New()
	if err != nil {
		return err
	}
	cmd := exec.Command("sh", "-c", script)
	cmd.Stdout = os.Stdout
	if err := ns.Start(cmd); err != nil {
		return err
	}
	return cmd.Wait()
}

// play starts a role and returns its first line of output, and the rest.
func play(t *testing.T, role string) (*exec.Cmd, string, io.Reader) {
	t.Helper()
	r, w, err := os.Pipe()
	check(t, err)
	t.Cleanup(func() { r.Close() })
	check(t, r.SetDeadline(time.Now().Add(time.Minute)))
	cmd := exec.Command(os.Args[0])
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), roleVariable+"="+role), w, os.Stderr
	check(t, cmd.Start())
	w.Close()
	output := bufio.NewReader(r)
	line, err := output.ReadString('\n')
	check(t, err)
	return cmd, strings.TrimSpace(line), output
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newNamespace(t *testing.T) *netns.Namespace {
	t.Helper()
	ns, err := netns.New()
	check(t, err)
	t.Cleanup(func() { ns.Close() })
	return ns
}

func TestSocketsStayInTheirNamespace(t *testing.T) {
	a, b := newNamespace(t), newNamespace(t)
	l, err := a.Listen("tcp", "127.0.0.1:80")
	check(t, err)
	defer l.Close()

	c, err := a.Dial(t.Context(), "tcp", "127.0.0.1:80")
	check(t, err)
	c.Close()
	if _, err := b.Dial(t.Context(), "tcp", "127.0.0.1:80"); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("from another namespace: got %v, want a refusal", err)
	}
	if _, err := net.Dial("tcp", "127.0.0.1:80"); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("from the process's namespace: got %v, want a refusal", err)
	}
	if _, err := a.Dial(t.Context(), "tcp", "localhost:80"); err == nil {
		t.Error("a name was dialled")
	}
}

func TestRulesStayInTheirNamespace(t *testing.T) {
	a, b := newNamespace(t), newNamespace(t)
	_, err := a.Run("iptables-nft", "-N", "MINE")
	check(t, err)
	_, err = a.Run("iptables-nft", "-S", "MINE")
	check(t, err)
	if _, err := b.Run("iptables-nft", "-S", "MINE"); err == nil || !strings.Contains(err.Error(), "iptables") {
		t.Errorf("listing the chain elsewhere: got %v, want the program's complaint", err)
	}
}

func TestClosedNamespaceRunsNothing(t *testing.T) {
	ns := newNamespace(t)
	check(t, ns.Close())
	if err := ns.Do(func() error { return nil }); err == nil {
		t.Error("Do succeeded after Close")
	}
}

func TestIsolateHandsOverListenersAndStatus(t *testing.T) {
	check(t, os.WriteFile("/run/outside", nil, 0o600))
	cmd, address, _ := play(t, "greeter")
	c, err := net.Dial("tcp", address)
	check(t, err)
	defer c.Close()
	var inside string
	var filesInRun int
	_, err = fmt.Fscan(c, &inside, &filesInRun)
	check(t, err)

	if outside, _ := os.Readlink("/proc/thread-self/ns/net"); inside == outside {
		t.Errorf("the sandbox shares %s with its parent", inside)
	}
	if filesInRun != 0 {
		t.Errorf("the sandbox's /run holds %d files", filesInRun)
	}
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 7 {
		t.Errorf("got %v, want exit status 7", err)
	}
}

func TestDescendantsDieWithAKilledProcess(t *testing.T) {
	for _, role := range []string{"parent", "ancestor"} {
		t.Run(role, func(t *testing.T) {
			cmd, _, output := play(t, role)
			check(t, cmd.Process.Kill())
			_ = cmd.Wait()
			// Every descendant holds the pipe, so it ends only when all have.
			if _, err := io.ReadAll(output); err != nil {
				t.Errorf("a descendant lives on: %v", err)
			}
		})
	}
}
