//go:build integration

package deploy

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
)

const felixConfigurations = `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
	"metadata": {"name": "felixconfigurations.crd.projectcalico.org"},
	"spec": {"group": "crd.projectcalico.org", "scope": "Cluster", "names": {"kind": "FelixConfiguration", "plural": "felixconfigurations"},
		"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]}}`

// tryInstall returns the agents' configuration and the notes that an installation would have.
func tryInstall(t *testing.T, api *apiserver.Server, values string) (config, notes string) {
	t.Helper()
	output := mustHelm(t, api, "install", chart, "--dry-run=server", "--disable-openapi-validation", "--set=image.registry=mirror,apiServer="+realServer, "--set="+values)
	_, output, _ = strings.Cut(output, "\nMANIFEST:\n")
	manifest, notes, _ := strings.Cut(output, "\nNOTES:\n")
	return configOf(workload(t, manifest, "switchyard-agent")), notes
}

func expectAChangeOfModeToNameWhatItDrops(t *testing.T, api *apiserver.Server) {
	var theirs corev1.ConfigMap
	harness.Must(t, yaml.Unmarshal([]byte(read(t, "testdata/configmap-masquerading-in-iptables-mode.yaml")), &theirs))
	kubeProxySetup{configMaps: map[string]files{theirs.Name: theirs.Data}}.install(t, api)
	_, agent := programs(t)
	const nftables = "agent.config.mode=nftables"
	for values, dropped := range map[string]bool{
		nftables:                 true,
		"agent.config.mode=ipvs": false,
		nftables + ",agent.config.nftables.masqueradeAll=true,agent.config.nftables.masqueradeBit=20": false,
	} {
		config, notes := tryInstall(t, api, values)
		path := filepath.Join(t.TempDir(), "config.conf")
		harness.Must(t, os.WriteFile(path, []byte(config), 0o644))
		for _, text := range []string{notes, mustRun(t, agent, "--config="+path, "--write-config-to="+os.DevNull)} {
			if strings.Contains(text, "iptables.masqueradeAll") != dropped || strings.Contains(text, "iptables.masqueradeBit") != dropped {
				t.Errorf("with %s the settings are dropped: %t, but the operator reads:\n%s", values, dropped, text)
			}
		}
	}
}

func expectFeatureGatesToBeInherited(t *testing.T, api *apiserver.Server) {
	kubeProxySetup{pods: onePod(podRunning("args: ['--feature-gates=One=1, AllowServiceExternalIPs=false', --feature-gates, Two=True]"))}.install(t, api)
	const want = "featureGates:\n  AllowServiceExternalIPs: false\n  One: true\n  Two: true\n"
	if config, _ := tryInstall(t, api, ""); !strings.Contains(config, want) {
		t.Errorf("the agents' configuration is:\n%s", config)
	}
}

func expectAWarningOfCalico(t *testing.T, api *apiserver.Server) {
	const advice = "nftablesMode: Enabled"
	kubeProxySetup{configMaps: map[string]files{"kube-proxy": {"config": configHead + "mode: nftables"}}}.install(t, api)
	if _, notes := tryInstall(t, api, ""); strings.Contains(notes, advice) {
		t.Errorf("without Calico the notes are:\n%s", notes)
	}
	request := api.Client.Discovery().RESTClient().Post().AbsPath("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
	harness.Must(t, request.SetHeader("Content-Type", "application/json").Body([]byte(felixConfigurations)).Do(t.Context()).Error())
	harness.Eventually(t, func() error {
		if _, notes := tryInstall(t, api, ""); !strings.Contains(notes, advice) {
			return fmt.Errorf("with Calico the notes are:\n%s", notes)
		}
		return nil
	})
}
