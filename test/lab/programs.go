package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

// FindKubernetesProgram returns the path of etcd, kube-apiserver or kube-proxy:
// in $KUBEBUILDER_ASSETS, or else on PATH.
func FindKubernetesProgram(name string) (string, error) {
	if assets := os.Getenv("KUBEBUILDER_ASSETS"); assets != "" {
		if path, err := exec.LookPath(filepath.Join(assets, name)); err == nil {
			return filepath.Abs(path)
		}
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("%s is neither in $KUBEBUILDER_ASSETS nor on PATH: install it in one of them", name)
	}
	return path, nil
}

// FindSwitchyardProgram returns the path of one of this module's programs: in
// $SWITCHYARD_BIN, or else built from the module around the current folder, at
// most once.
func FindSwitchyardProgram(name string) (string, error) {
	if dir := os.Getenv("SWITCHYARD_BIN"); dir != "" {
		path, err := exec.LookPath(filepath.Join(dir, name))
		if err != nil {
			return "", fmt.Errorf("looking in $SWITCHYARD_BIN: %w", err)
		}
		return filepath.Abs(path)
	}
	once, _ := builds.LoadOrStore(name, sync.OnceValues(func() (string, error) { return build(name) }))
	return once.(func() (string, error))()
}

var builds sync.Map

func build(name string) (string, error) {
	if !netns.Isolated() {
		return "", fmt.Errorf("building %s needs a sandbox: call netns.Isolate or netns.Main first", name)
	}
	path := filepath.Join("/run/switchyard-bin", name)
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", path, "github.com/switchyard-proxy/switchyard/cmd/"+name)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOPROXY=off") // the sandbox has no network
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s (or set $SWITCHYARD_BIN to the folder that holds it): %w\n%s", name, err, strings.TrimSpace(string(output)))
	}
	return path, nil
}
