//go:build integration

package deploy

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
)

const (
	configHead = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"
	realServer = "https://192.0.2.10:6443"
	master     = "--master=" + realServer

	// settingsVolume mounts the ConfigMap named settings at /etc/proxy.
	settingsVolume = "volumes: [{name: files, configMap: {name: settings}}]"
	settingsMount  = "volumeMounts: [{name: files, mountPath: /etc/proxy}]"
)

// kubeProxySetup is an installation of kube-proxy.
type kubeProxySetup struct {
	// pods has the spec of each DaemonSet's pods, in YAML, by the DaemonSet's name.
	// Names that start with "proxy" get the label k8s-app=kube-proxy.
	pods       map[string]string
	configMaps map[string]files
}

type files = map[string]string

// podRunning is a pod spec whose container has the settings mounted, and some more fields.
func podRunning(fields string) string {
	return fmt.Sprintf("%s\ncontainers: [{name: kube-proxy, %s, %s}]\n", settingsVolume, settingsMount, fields)
}

func onePod(spec string) map[string]string { return map[string]string{"kube-proxy": spec} }

func kubeconfigFor(server string) string {
	return fmt.Sprintf("{kind: Config, clusters: [{name: only, cluster: {server: %q}}]}", server)
}

// install creates the objects, and removes them when the test ends.
func (k kubeProxySetup) install(t *testing.T, api *apiserver.Server) {
	t.Helper()
	sets, configMaps := api.Client.AppsV1().DaemonSets(namespace), api.Client.CoreV1().ConfigMaps(namespace)
	ctx := context.WithoutCancel(t.Context())
	for name, data := range k.configMaps {
		_, err := configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: data}, metav1.CreateOptions{})
		harness.Must(t, err)
		t.Cleanup(func() { harness.Must(t, configMaps.Delete(ctx, name, metav1.DeleteOptions{})) })
	}
	for name, spec := range k.pods {
		labels := map[string]string{"name": name}
		if strings.HasPrefix(name, "proxy") {
			labels["k8s-app"] = "kube-proxy"
		}
		set := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: name}}
		set.Spec.Selector, set.Spec.Template.Labels = &metav1.LabelSelector{MatchLabels: labels}, labels
		pod := &set.Spec.Template.Spec
		harness.Must(t, yaml.UnmarshalStrict([]byte(spec), pod))
		for i := range pod.Containers {
			pod.Containers[i].Image = "image"
		}
		_, err := sets.Create(ctx, set, metav1.CreateOptions{})
		harness.Must(t, err)
		t.Cleanup(func() { harness.Must(t, sets.Delete(ctx, name, metav1.DeleteOptions{})) })
	}
}

// renderIn renders the chart as an installation in the cluster would.
func renderIn(t *testing.T, api *apiserver.Server, flags ...string) (string, error) {
	return helm(t, api, "template", append([]string{chart, "--dry-run=server", "--disable-openapi-validation"}, flags...)...)
}

func TestChartInheritsFromKubeProxy(t *testing.T) {
	api := startAPIServer(t)
	t.Run("settings in use", func(t *testing.T) { expectSettingsInUse(t, api) })
	t.Run("unreadable settings", func(t *testing.T) { expectUnreadableSettingsToFail(t, api) })
	t.Run("unusable addresses", func(t *testing.T) { expectUnusableAddressesToFail(t, api) })
	t.Run("every flag", func(t *testing.T) { expectEveryFlagToMeanTheSame(t, api) })
	t.Run("feature gates", func(t *testing.T) { expectFeatureGatesToBeInherited(t, api) })
	t.Run("change of mode", func(t *testing.T) { expectAChangeOfModeToNameWhatItDrops(t, api) })
	t.Run("Calico", func(t *testing.T) { expectAWarningOfCalico(t, api) })
}

func expectSettingsInUse(t *testing.T, api *apiserver.Server) {
	const (
		nftables = "mode: nftables\nclusterCIDR: 10.50.0.0/16\n"
		file     = configHead + nftables + "clientConnection: {kubeconfig: /etc/proxy/kubeconfig}\n"
		byFile   = "command: [kube-proxy, --config=/etc/proxy/config]"
		byFlags  = "command: [kube-proxy, --proxy-mode=nftables, --cluster-cidr=10.50.0.0/16, " + `"` + master + `"]`
	)
	settings := files{"config": file, "kubeconfig": kubeconfigFor(realServer)}
	unused := files{"config": configHead + "mode: ipvs", "kubeconfig": kubeconfigFor("https://192.0.2.99")}
	windowsSaved := func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") }
	for name, c := range map[string]struct {
		pods       map[string]string
		configMaps map[string]files
		want       string
	}{
		"a ConfigMap of any name": {pods: onePod(podRunning(byFile))},
		"a file and the flags that override it": {
			pods: onePod(podRunning(`command: [/usr/local/bin/kube-proxy], args: [--config, /etc/proxy/../proxy/config, --proxy-mode=$(MODE), --kubeconfig=/other, --hostname-override=$(NODE), -v, "2"]`)),
			want: nftables + "logging: {verbosity: 2}",
		},
		"flags alone": {
			pods: onePod(podRunning(`args: [--proxy_mode, ipvs, --ipvs-strict-arp, --profiling=false, --kubeconfig, /etc/proxy/kubeconfig, -v3,
				"--nodeport-addresses=10.0.0.0/8,10.1.0.0/16", --nodeport-addresses=primary, --conntrack-min=1, --conntrack-min=1310720, --hostname-override=$(NODE)]`)),
			want: `{mode: ipvs, ipvs: {strictARP: true}, enableProfiling: false, logging: {verbosity: 3},
				nodePortAddresses: [10.0.0.0/8, 10.1.0.0/16, primary], conntrack: {min: 1310720}}`,
		},
		"a plain shell command": {pods: onePod(podRunning(`command: [/bin/sh, -ec], args:
			["exec kube-proxy --proxy-mode 'nftables' \\\n  --cluster-cidr=\"10.50.0.0/16\" --hostname-override=${NODE} --master=192.0.2.10:6443 1>>/var/log/proxy.log 2>&1\n"]`))},
		"items, subPath and projected volumes": {
			pods: onePod(`
volumes:
  - {name: host, hostPath: {path: /etc}}
  - {name: one, configMap: {name: settings, items: [{key: a, path: deep/file}]}}
  - {name: two, projected: {sources: [{configMap: {name: kube-proxy}}, {configMap: {name: settings, items: [{key: b, path: kubeconfig}]}}, {secret: {name: token}}]}}
containers:
  - {name: sidecar, command: [sleep]}
  - name: main
    command: [kube-proxy, --config=proxy.yaml]
    workingDir: /etc
    volumeMounts: [{name: one, mountPath: /etc/proxy.yaml, subPath: deep/file}, {name: two, mountPath: /etc/proxy/}, {name: host, mountPath: /etc}]`),
			configMaps: map[string]files{"kube-proxy": unused, "settings": {"a": file, "b": `
current-context: here
contexts: [{name: there, context: {cluster: first}}, {name: here, context: {cluster: second}}]
clusters: [{name: first, cluster: {server: "https://192.0.2.99"}}, {name: second, cluster: {server: "` + realServer + `"}}]`}},
		},
		"DaemonSets that agree, beside others": {pods: map[string]string{
			"proxy-arm": podRunning(byFile), "proxy-amd": podRunning(byFlags), "other": podRunning("command: [other]"),
			"proxy-windows": podRunning("command: [start.ps1]") + "nodeSelector: {kubernetes.io/os: windows}",
			"proxy-not-linux": podRunning("command: [start.ps1]") + `affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution:
				{nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/os, operator: NotIn, values: [linux]}]}]}}}`,
		}},
		"a byte-order mark, CRLF and JSON": {pods: onePod(podRunning(byFile)), configMaps: map[string]files{"settings": {
			"config":     windowsSaved("# A comment.\n---\n" + file),
			"kubeconfig": windowsSaved("{\n\t\"clusters\": [\n\t\t{\"cluster\": {\"server\": \"" + realServer + "\"}}\n\t]\n}\n"),
		}}},
		"only the usual ConfigMap": {configMaps: map[string]files{"kube-proxy": {"config": windowsSaved(file), "kubeconfig": settings["kubeconfig"]}}},
		"only the saved copy":      {configMaps: map[string]files{"switchyard-inherited": {"config": file, "apiServer": realServer}}},
		"the saved copy for a deleted ConfigMap": {
			pods: onePod(podRunning(byFile)), configMaps: map[string]files{"switchyard-inherited": {"config": file, "apiServer": realServer}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			if c.configMaps == nil {
				c.configMaps = map[string]files{"settings": settings, "kube-proxy": unused}
			}
			kubeProxySetup{c.pods, c.configMaps}.install(t, api)
			manifest, err := renderIn(t, api, "--take-ownership")
			if err != nil {
				t.Fatal(manifest)
			}
			agent := workload(t, manifest, "switchyard-agent")
			var got, want map[string]any
			harness.Must(t, yaml.Unmarshal([]byte(configOf(agent)), &got))
			harness.Must(t, yaml.Unmarshal([]byte(cmp.Or(c.want, nftables)), &want))
			harness.Must(t, yaml.Unmarshal([]byte(configHead), &want))
			if diff := gocmp.Diff(want, got); diff != "" || flagOf(t, agent, "--master") != realServer {
				t.Errorf("the API server is %s, and the configuration differs so (-want +got):\n%s", flagOf(t, agent, "--master"), diff)
			}
		})
	}
}

func expectUnreadableSettingsToFail(t *testing.T, api *apiserver.Server) {
	kubeProxySetup{configMaps: map[string]files{"settings": {"broken": "mode: [", "other": "kind: Config"}}}.install(t, api)
	inVolume := func(source string) map[string]string {
		return onePod(strings.Replace(podRunning("args: [--config=/etc/proxy/config]"), "configMap: {name: settings}", source, 1))
	}
	running := func(fields string) map[string]string { return onePod(podRunning(fields)) }
	for cause, pods := range map[string]map[string]string{
		"--cluster-cidr=$(PODS) refers to a variable":   running("args: [--cluster-cidr=$(PODS)]"),
		`"$(MORE)" is not a flag`:                       running("args: [--config=/etc/proxy/config, $(MORE)]"),
		"/etc/proxy/$(POOL) refers to a variable":       running("args: [--config=/etc/proxy/$(POOL)]"),
		"cannot translate its flag --novel":             running("args: [--novel=1]"),
		"cannot translate its flag --metrics-bind":      running("args: [--metrics-bind-address=]"),
		"cannot translate its flag --conntrack-min=010": running("args: [--conntrack-min=010]"),
		"has variables":                             running(`command: [sh, -c, "kube-proxy $MORE"]`),
		"more than one plain command":               running(`command: [sh, -c, "prepare\nkube-proxy"]`),
		"runs /start.sh":                            running("command: [/start.sh, --proxy-mode=ipvs]"),
		"/config is in no volume":                   running("args: [--config=/config]"),
		"broken in ConfigMap settings is not valid": running("args: [--config=/etc/proxy/broken]"),
		"is not a KubeProxyConfiguration":           running("args: [--config=/etc/proxy/other]"),
		"holds /etc/proxy/config":                   running("args: [--config=/etc/proxy/config]"),
		"ConfigMap gone does not exist":             inVolume("configMap: {name: gone}"),
		"type secret":                               inVolume("secret: {secretName: settings}"),
		"in the secret hidden":                      inVolume("projected: {sources: [{secret: {name: hidden}}]}"),
		"type hostPath":                             inVolume("hostPath: {path: /etc}"),
		"init container":                            inVolume("emptyDir: {}"),
		"kube-system/proxy-a, kube-system/proxy-b differ": {
			"proxy-a": podRunning("args: [--proxy-mode=ipvs]"), "proxy-b": podRunning("args: [--proxy-mode=nftables]"),
		},
	} {
		t.Run(cause, func(t *testing.T) {
			kubeProxySetup{pods: pods}.install(t, api)
			output, err := renderIn(t, api, "--set=apiServer="+realServer)
			if err == nil || !strings.Contains(output, cause) || !strings.Contains(output, "agent.inheritConfig=false") {
				t.Errorf("want a failure with the cause and the way out, and got %v: %.400s", err, output)
			}
		})
	}
	t.Run("the way out", func(t *testing.T) {
		kubeProxySetup{pods: running("args: [--cluster-cidr=$(PODS), '" + master + "']")}.install(t, api)
		if output, err := renderIn(t, api, "--set=agent.inheritConfig=false"); err != nil || !strings.Contains(output, master) {
			t.Errorf("%v: %.400s", err, output)
		}
	})
}

func expectUnusableAddressesToFail(t *testing.T, api *apiserver.Server) {
	clusterIP := netip.AddrPortFrom(lab.ServiceRange.Nth(1)[lab.IPv4], 443).String()
	// The API server gives its Service one family, so the other stands in for an IPv6 cluster's.
	services := api.Client.CoreV1().Services(metav1.NamespaceDefault)
	service, err := services.Patch(t.Context(), "kubernetes", types.MergePatchType, []byte(`{"spec": {"ipFamilyPolicy": "RequireDualStack"}}`), metav1.PatchOptions{})
	harness.Must(t, err)
	clusterIPv6 := netip.MustParseAddr(service.Spec.ClusterIPs[1])
	inConfigMap := func(server string) kubeProxySetup {
		return kubeProxySetup{configMaps: map[string]files{"kube-proxy": {"kubeconfig": kubeconfigFor(server)}}}
	}
	for name, c := range map[string]struct {
		kubeProxySetup
		given, cause string
	}{
		"a placeholder":          {kubeProxySetup: inConfigMap("https://${ADDRESS}:6443"), cause: "placeholder"},
		"a variable":             {kubeProxySetup: kubeProxySetup{pods: onePod(podRunning("args: [--master=$(SERVER)]"))}, cause: "placeholder"},
		"an inherited ClusterIP": {kubeProxySetup: inConfigMap("https://" + clusterIP), cause: "ClusterIP"},
		"a given ClusterIP":      {given: "https://" + clusterIP + "/", cause: "ClusterIP"},
		"an IPv6 ClusterIP":      {given: "https://[" + strings.ToUpper(clusterIPv6.StringExpanded()) + "]", cause: "ClusterIP"},
		"a kubeconfig elsewhere": {kubeProxySetup: kubeProxySetup{pods: onePod(podRunning("args: [--kubeconfig=/kubeconfig]"))}, cause: "/kubeconfig is in no volume"},
		"two addresses": {cause: "differ", kubeProxySetup: kubeProxySetup{pods: map[string]string{
			"proxy-a": podRunning("args: [--master=a.test]"), "proxy-b": podRunning("args: [--master=b.test]"),
		}}},
	} {
		t.Run(name, func(t *testing.T) {
			c.install(t, api)
			output, err := renderIn(t, api, "--set=apiServer="+c.given)
			if err == nil || !strings.Contains(output, "set apiServer") || !strings.Contains(output, c.cause) {
				t.Errorf("want a failure that names %q, and got %v: %.400s", c.cause, err, output)
			}
		})
	}
}

// expectEveryFlagToMeanTheSame compares the chart's reading of flags with the real kube-proxy's.
func expectEveryFlagToMeanTheSame(t *testing.T, api *apiserver.Server) {
	program, agent := programs(t)
	var flags []string
	for _, match := range helpLine.FindAllStringSubmatch(mustRun(t, program, "--help"), -1) {
		value, known := valuesByName[match[1]]
		if !known {
			value = valuesByType[match[2]]
		}
		// The first five end the program, and the agent has its own name and credentials.
		if !slices.Contains([]string{"cleanup", "init-only", "help", "version", "write-config-to", "hostname-override", "kubeconfig"}, match[1]) {
			flags = append(flags, "--"+match[1]+"="+value)
		}
	}
	for _, mode := range []string{"iptables", "ipvs", "nftables"} {
		t.Run(mode, func(t *testing.T) {
			flags := append(slices.Clone(flags), "--proxy-mode="+mode)
			kubeProxySetup{pods: onePod(podRunning("args: ['" + strings.Join(flags, "', '") + "']"))}.install(t, api)
			manifest, err := renderIn(t, api)
			if err != nil {
				t.Fatal(manifest)
			}
			path := filepath.Join(t.TempDir(), "config.conf")
			harness.Must(t, os.WriteFile(path, []byte(configOf(workload(t, manifest, "switchyard-agent"))), 0o644))
			theirs, ours := meaning(t, written(t, program, flags...)), meaning(t, written(t, agent, "--config="+path))
			if diff := gocmp.Diff(theirs, ours); diff != "" {
				t.Errorf("(-kube-proxy +agent):\n%s", diff)
			}
		})
	}
}
