//go:build integration

package deploy

import (
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
)

const releasedChart = "testdata/switchyard-0.1.0.tgz"

func TestReleaseFromUpgradeToReinstall(t *testing.T) {
	api := startAPIServer(t)
	daemonSet := func(name string) *appsv1.DaemonSet {
		t.Helper()
		set, err := api.Client.AppsV1().DaemonSets(namespace).Get(t.Context(), name, metav1.GetOptions{})
		harness.Must(t, err)
		return set
	}
	expectConfig := func(want string) {
		t.Helper()
		if agent := daemonSet("switchyard-agent"); configOf(agent) != want || flagOf(t, agent, "--master") != realServer {
			t.Errorf("the agents have %s and\n%s\nwant\n%s", flagOf(t, agent, "--master"), configOf(agent), want)
		}
	}
	inConfigMap := kubeProxySetup{configMaps: map[string]files{"kube-proxy": {"config": configHead + "mode: ipvs", "kubeconfig": kubeconfigFor(realServer)}}}

	t.Run("install the released chart", func(t *testing.T) {
		inConfigMap.install(t, api)
		mustHelm(t, api, "install", releasedChart, "--set=agent.config.clusterCIDR=10.50.0.0/16")
	})
	released := configOf(daemonSet("switchyard-agent"))
	for _, reuse := range []string{"--reuse-values", "--reset-then-reuse-values"} {
		mustHelm(t, api, "upgrade", chart, reuse)
		expectConfig(released)
		if cleanup := daemonSet("switchyard-cleanup"); !awaitsKubeProxy(cleanup) || configOf(cleanup) != released {
			t.Errorf("after %s the clean-up is %v", reuse, cleanup.Spec.Template)
		}
		replicas, err := api.Client.AppsV1().Deployments(namespace).Get(t.Context(), "switchyard-controlplane", metav1.GetOptions{})
		harness.Must(t, err)
		expectEviction(t, replicas.Spec.Template.Spec, 60, 60)
		mustHelm(t, api, "rollback", "1")
		expectConfig(released)
	}

	// kube-proxy comes back with flags, and then leaves only a ConfigMap that it never used.
	inConfigMap.install(t, api)
	t.Run("follow the DaemonSet", func(t *testing.T) {
		kubeProxySetup{pods: onePod(podRunning("args: [--proxy-mode=nftables, '" + master + "']"))}.install(t, api)
		mustHelm(t, api, "upgrade", chart, "--reset-then-reuse-values")
	})
	bootstrap := api.Client.DiscoveryV1().EndpointSlices(namespace)
	slice, err := bootstrap.Get(t.Context(), "switchyard-bootstrap-ipv4", metav1.GetOptions{})
	harness.Must(t, err)
	slice.Endpoints, slice.Ports = []discoveryv1.Endpoint{{Addresses: []string{"192.0.2.20"}}}, []discoveryv1.EndpointPort{{Port: new(int32(10280))}}
	_, err = bootstrap.Update(t.Context(), slice, metav1.UpdateOptions{})
	harness.Must(t, err)
	for _, serverSide := range []string{"true", "false"} {
		mustHelm(t, api, "upgrade", chart, "--reuse-values", "--server-side="+serverSide)
		expectConfig(strings.Replace(released, "ipvs", "nftables", 1))
		slice, err = bootstrap.Get(t.Context(), slice.Name, metav1.GetOptions{})
		if err != nil || len(slice.Endpoints) != 1 || len(slice.Ports) != 1 {
			t.Errorf("with --server-side=%s an upgrade left a replica's entry as %v: %v", serverSide, slice, err)
		}
	}

	if output := mustHelm(t, api, "uninstall"); !strings.Contains(output, "rules-stay-on-nodes") {
		t.Errorf("the uninstall does not say that rules stay: %s", output)
	}
	kept := daemonSet("switchyard-cleanup")
	notes := mustHelm(t, api, "install", chart, "--set=cleanup.waitForKubeProxy=false")
	if adopted := daemonSet("switchyard-cleanup"); adopted.UID != kept.UID || awaitsKubeProxy(adopted) {
		t.Errorf("a new install left the clean-up as %v", adopted)
	}
	if want := []string{"switchyard status --wait", "traffic moves", "not Switchyard's"}; slices.ContainsFunc(want, func(s string) bool { return !strings.Contains(notes, s) }) {
		t.Errorf("the notes lack one of %q:\n%s", want, notes)
	}
}
