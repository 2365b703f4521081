//go:build integration

package fleet

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// wantInBundle wants the files that match each pattern to have a phrase.
func wantInBundle(t *testing.T, file string, phrases map[string]string) {
	t.Helper()
	for pattern, phrase := range phrases {
		run(t, exec.Command("tar", "-xOf", file, "--wildcards", "switchyard-bundle/"+pattern)).want(well, phrase)
	}
}

// The drills cover the logs and the kernels, which need a kubelet.
func TestABundleListsWhatItCannotGetAndHoldsNoToken(t *testing.T) {
	t.Parallel()
	g := newGuarded(t)
	token := g.account("switchyard-inspect", trust.Audience, may("switchyard-proxy.github.io", "fleet", "get"))
	file := filepath.Join(t.TempDir(), "fault.tar.gz")
	args := []string{"bundle", file, g.kubeconfig(nil), "--token=" + token}
	harness.Eventually(t, func() error { return run(t, command(t, append(args[2:], "status")...)).check(badNews, "node-a") })

	run(t, command(t, args...)).want(well, "Missing: settings/agent.json", "Missing: nodes/node-a/agent: there is no such pod")
	wantInBundle(t, file, map[string]string{
		"status.txt": "node-a no agent", "history.txt": "reaches back to", "kubernetes-version.txt": "v1.",
		"nodes/node-a/view.txt": "kube-system/switchyard:grpc", "missing.txt": "replicas: there is no such pod",
	})
	run(t, exec.Command("tar", "-xOf", file)).want(well).without(token, "PRIVATE KEY")
	run(t, command(t, args...)).want(noReply, "file exists")
	wantInBundle(t, file, map[string]string{"status.txt": "node-a"})

	harness.Must(t, os.Remove(file))
	run(t, command(t, "bundle", file)).want(noReply, "nothing could be gathered", "there is no kubeconfig")
	if _, err := os.Stat(file); err == nil {
		t.Error("an empty bundle has been left behind")
	}
}

func TestALocalBundleNeedsNoControlPlane(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 1)
	node, web := s.AddNode("node-a"), objects.NewService("web")
	s.Apply(web.BackedBy(s.AddPod(node, "pod"))...)
	s.join(node, options.Mode, 0)
	s.await(0, web)
	harness.Must(t, s.ControlPlanes[0].Kill())

	file, clusterIP := filepath.Join(t.TempDir(), "node.tar.gz"), web.Target(lab.IPv4).Address.Addr().String()
	output, err := node.Run(command(t).Path, "bundle", "--local", "--logs=false", file)
	if err != nil || strings.Contains(output, "Missing") {
		t.Fatalf("%v: %s", err, output)
	}
	wantInBundle(t, file, map[string]string{"kernel/*": clusterIP, "agent/view.jsonl": clusterIP, "agent/mode.txt": options.Mode.ProxyMode(), "agent/metrics.txt": "kubeproxy_"})
}

func TestTheDashboardNamesAWrongPort(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 1)
	for _, port := range []string{"1", "10280"} {
		s.ask(0, "dashboard", "--http-port="+port).want(noReply, "--http-port is "+port).without("http://")
	}
}
