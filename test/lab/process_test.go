//go:build integration

package lab_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestProcessCanBeFrozenStoppedAndRestarted(t *testing.T) {
	host := must(newLab(t).AddHost("host"))
	p := must(host.Start(host.Command("sh", "-c", `trap 'echo bye; exit 0' TERM; echo hello; while :; do echo tick; sleep 0.01; done`)))
	count := func(word string) int { return strings.Count(p.Log(), word) }
	eventually(t, "it ticks", func() bool { return count("tick") > 0 })

	check(t, p.Freeze())
	frozenAt := count("tick")
	time.Sleep(silence)
	if count("tick") != frozenAt || !p.Running() {
		t.Errorf("frozen at tick %d, it is at %d; running: %t", frozenAt, count("tick"), p.Running())
	}
	check(t, p.Thaw())
	eventually(t, "it ticks again", func() bool { return count("tick") > frozenAt })

	check(t, p.Restart())
	eventually(t, "it starts again", func() bool { return count("hello") == 2 })
	check(t, p.Freeze())
	check(t, p.Stop())
	if count("bye") != 1 || p.Running() {
		t.Errorf("want one kill and one clean stop, got the log:\n%s", p.Log())
	}
}

func TestAwaitQuotesAProcessThatEnded(t *testing.T) {
	host := must(newLab(t).AddHost("host"))
	p := must(host.Start(host.Command("sh", "-c", "echo bad flag >&2; exit 3")))
	err := p.Await(t.Context(), func() error { return io.EOF })
	if err == nil || !strings.Contains(err.Error(), "bad flag") || !strings.Contains(err.Error(), "status 3") {
		t.Errorf("got %v", err)
	}
}

func TestMissingProgramsAreNamed(t *testing.T) {
	for _, variable := range []string{"PATH", "KUBEBUILDER_ASSETS", "SWITCHYARD_BIN"} {
		t.Setenv(variable, t.TempDir())
	}
	if _, err := lab.FindKubernetesProgram("etcd"); err == nil || !strings.Contains(err.Error(), "KUBEBUILDER_ASSETS") {
		t.Errorf("got %v", err)
	}
	if _, err := lab.FindSwitchyardProgram("switchyard"); err == nil || !strings.Contains(err.Error(), "SWITCHYARD_BIN") {
		t.Errorf("got %v", err)
	}
	want := filepath.Join(os.Getenv("KUBEBUILDER_ASSETS"), "etcd")
	check(t, os.WriteFile(want, nil, 0o755))
	if got, err := lab.FindKubernetesProgram("etcd"); got != want {
		t.Errorf("got %q, %v; want %s", got, err, want)
	}
}

func TestHostsChooseTheirIPTables(t *testing.T) {
	host := must(newLab(t).AddHost("host"))
	for variant, want := range map[lab.Variant]string{lab.NFT: "nf_tables", lab.Legacy: "legacy"} {
		must(host.UseIPTables(variant))
		if got := must(host.Run("sh", "-c", "ip6tables --version")); !strings.Contains(got, want) {
			t.Errorf("%s: got %q", variant, got)
		}
	}
}

func TestRestoreFaults(t *testing.T) {
	host := must(newLab(t).AddHost("host"))
	iptables := must(host.UseIPTables(lab.NFT))
	addChain := func(name string) *lab.Process {
		return must(host.Start(host.Command("sh", "-c", `printf '*filter\n:%s -\nCOMMIT\n' "$0" | iptables-restore --noflush`, name)))
	}
	exists := func(name string) bool { return strings.Contains(must(host.Run("iptables-save")), name) }

	check(t, iptables.FailRestore())
	if err := addChain("FAILED").Wait(t.Context()); err == nil || exists("FAILED") {
		t.Errorf("a restore that should fail returned %v", err)
	}

	check(t, iptables.SlowRestore(silence))
	start := time.Now()
	check(t, addChain("SLOW").Wait(t.Context()))
	if time.Since(start) < silence {
		t.Error("a slow restore was not delayed")
	}

	check(t, iptables.Heal())
	check(t, addChain("HEALED").Wait(t.Context()))
	if !exists("SLOW") || !exists("HEALED") {
		t.Errorf("the rules are:\n%s", must(host.Run("iptables-save")))
	}
}

const doomedVariable = "LAB_TEST_DOOMED"

// runDoomedLabIfAsked builds a lab with a frozen process and one that has left
// its group, prints its folder, and waits to be killed.
func runDoomedLabIfAsked() {
	if os.Getenv(doomedVariable) == "" {
		return
	}
	must(netns.Isolate())
	l := must(lab.New())
	pod := must(must(l.AddNode("node")).AddPod("pod", port))
	must(pod.Run("sh", "-c", "setsid sleep 600 >/dev/null 2>&1 &"))
	if err := must(pod.Start(pod.Command("sleep", "600"))).Freeze(); err != nil {
		panic(err)
	}
	fmt.Println(l.Dir)
	time.Sleep(10 * time.Minute)
}

func TestNothingSurvivesSIGKILL(t *testing.T) {
	// Namespaces are held only by processes, so none left means none of those.
	doomed := func() (n int) {
		for _, path := range must(filepath.Glob("/proc/[0-9]*/environ")) {
			if environment, _ := os.ReadFile(path); strings.Contains(string(environment), doomedVariable) {
				n++
			}
		}
		return n
	}
	links := len(must(net.Interfaces()))
	cmd := exec.Command(os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), doomedVariable+"=1"), os.Stderr
	output := must(cmd.StdoutPipe())
	check(t, cmd.Start())
	dir := strings.TrimSpace(must(bufio.NewReader(output).ReadString('\n')))
	eventually(t, "both runs and both sleeps are there", func() bool { return doomed() == 4 })

	check(t, cmd.Process.Kill())
	_ = cmd.Wait()
	eventually(t, "every process is gone", func() bool { return doomed() == 0 })
	if _, err := os.Stat(dir); err == nil {
		t.Errorf("%s is left", dir)
	}
	if now := must(net.Interfaces()); len(now) != links {
		t.Errorf("links are left: %v", now)
	}
}
