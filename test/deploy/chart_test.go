//go:build integration

package deploy

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
)

const chart = "../../deploy/chart"

func run(t *testing.T, program string, args ...string) (string, error) {
	output, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	return string(output), err
}

func mustRun(t *testing.T, program string, args ...string) string {
	t.Helper()
	output, err := run(t, program, args...)
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", program, args, err, output)
	}
	return output
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	harness.Must(t, err)
	return string(content)
}

func TestManifestMatchesChart(t *testing.T) { mustRun(t, "../../deploy/render", "--check") }

func render(t *testing.T, values string, flags ...string) (string, error) {
	return run(t, "helm", append([]string{
		"template", "switchyard", chart, "--namespace=net", "--kube-version=1.34.0", "--set=apiServer=https://192.0.2.1", "--set=" + values,
	}, flags...)...)
}

func TestValuesReachTheObjects(t *testing.T) {
	for values, wants := range map[string][]string{
		"agent.nodeSelector.pool=blue":     {"--agent-node-selector=kubernetes.io/os=linux,pool=blue,switchyard/cleanup!=true", "pool: blue"},
		"controlPlane.tlsSecret=mine":      {"--tls-cert-file=", `secretName: "mine"`},
		"agent.statusPort=20000":           {"--status-bind-address=127.0.0.1:20000", "--control-plane-service=net/switchyard", "--service=net/switchyard"},
		"drain.port=10283":                 {"--drain-port=10283", "--drain-timeout=15s"},
		"controlPlane.endpointGuard=hold":  {"--endpoint-guard=hold"},
		"controlPlane.endpointGuard=false": {"--endpoint-guard=off"},
		"monitoring.podMonitors=true":      {"kind: PodMonitor", "--status-bind-address=[$(NODE_IP)]:"},
		"monitoring.alerts=true":           {"kind: PrometheusRule", "{{ $labels.instance }}"},
		"monitoring.dashboard=true":        {`"grafana_dashboard":"1"`, `"title": "Switchyard"`},

		"apiServer=https://[2001:db8::1]:6443/path":   {"--master=https://[2001:db8::1]:6443/path"},
		"apiServer=https://kubernetes.corp.test":      {"--master=https://kubernetes.corp.test"},
		"agent.extraArgs={--bind-address=$(NODE_IP)}": {"name: NODE_IP"},

		"image.registry=mirror/,image.tag=v1,controlPlane.tag=v2": {`"mirror/switchyard-agent:v1"`, `"mirror/switchyard-controlplane:v2"`},
	} {
		output, err := render(t, values)
		for _, want := range wants {
			if err != nil || !strings.Contains(output, want) {
				t.Errorf("with %s there is no %s (%v): %.300s", values, want, err, output)
			}
		}
	}
}

func TestBadValuesAreNamed(t *testing.T) {
	const expression = "agent.nodeSelectorExpressions[0]."
	for values, want := range map[string]string{
		"apiServer=": "set apiServer",
		"apiServer=https://kubernetes.default.svc": "set apiServer",
		"apiServer=192.0.2.1:6443":                 "apiServer",
		"agent.mode=nftables":                      "mode",
		"agent.config.mode=userspace":              "mode",
		"controlPlane.endpointGuard=on":            "endpointGuard",
		"drain.timeout=15":                         "timeout",
		"drain.inject=true":                        "drain.port",
		"drain.inject=true,drain.port=10283":       "MutatingAdmissionPolicy",
		"controlPlane.replicas=0":                  "replicas",

		"apiServer=https://Kubernetes.Default.:443":    "kubernetes Service",
		"apiServer=https://API-SERVER-ADDRESS":         "placeholder",
		"apiServer=https://MASTER_IP:6443":             "placeholder",
		"apiServer=https://<address>:6443":             "placeholder",
		"agent.config.clusterCidr=10.0.0.0/8":          "clusterCidr",
		"agent.config.logging.options.json.split=true": "split",
		"agent.config.ipvs.syncPeriod=30":              "syncPeriod",
		`agent.nodeSelector.pool=a\,b`:                 "pool",
		"agent.nodeSelector.!pool=a":                   "!pool",

		expression + "key=a," + expression + "operator=In":                                  "values",
		expression + "key=a," + expression + "operator=Exists," + expression + "values={b}": "values",
		expression + "key=a," + expression + "operator=In," + expression + "values={b)}":    "b)",
	} {
		if output, err := render(t, values); err == nil || !strings.Contains(output, want) {
			t.Errorf("with %s, want a failure that names %q, and got %v: %.300s", values, want, err, output)
		}
	}
}
