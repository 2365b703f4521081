//go:build integration

package smoke

import (
	"debug/buildinfo"
	"os/exec"
	"regexp"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func findProgram(t *testing.T, name string) string {
	t.Helper()
	path, err := lab.FindSwitchyardProgram(name)
	harness.Must(t, err)
	return path
}

func TestProgramsPrintTheirVersion(t *testing.T) {
	for _, name := range []string{"switchyard", "switchyard-agent", "switchyard-controlplane"} {
		output, err := exec.Command(findProgram(t, name), "--version").Output()
		if err != nil || !regexp.MustCompile(`^`+name+` \S+\n$`).Match(output) {
			t.Errorf("%s --version: %q, %v", name, output, err)
		}
	}
}

// The control plane shows that the test would notice.
func TestOnlyTheControlPlaneLinksClientGo(t *testing.T) {
	for name, want := range map[string]bool{"switchyard-agent": false, "switchyard-controlplane": true} {
		info, err := buildinfo.ReadFile(findProgram(t, name))
		harness.Must(t, err)
		if got := slices.ContainsFunc(info.Deps, func(m *debug.Module) bool { return m.Path == "k8s.io/client-go" }); got != want {
			t.Errorf("%s links client-go: %t, want %t", name, got, want)
		}
	}
}

func TestSIGTERMEndsBothPlanesCleanlyAndLeavesTheRules(t *testing.T) {
	s := newStage(t, harness.Manifests)
	service := objects.NewService("web")
	s.Apply(service.BackedBy(s.b)...)
	replica, err := proxy.StartControlPlane(s.AddHost("replica"), s.Store.SourceFlag())
	s.must(err)
	agent := s.follow(replica)
	s.expect(service, harness.Reaches(s.b))

	for _, process := range []*lab.Process{replica.Process, agent} {
		s.must(process.Stop())
		s.expectNow(service, harness.Reaches(s.b))
	}
}
