//go:build integration

package deploy

import (
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/switchyard-proxy/switchyard/test/harness"
)

func mustRender(t *testing.T, values string) string {
	t.Helper()
	manifest, err := render(t, values)
	if err != nil {
		t.Fatalf("with %s: %v: %s", values, err, manifest)
	}
	return manifest
}

const forever = -1

// toleration returns the first one that matches a taint, which is the one that counts.
func toleration(pod corev1.PodSpec, key string, effect corev1.TaintEffect) *corev1.Toleration {
	for _, candidate := range pod.Tolerations {
		if candidate.ToleratesTaint(klog.Background(), &corev1.Taint{Key: key, Effect: effect}, false) {
			return &candidate
		}
	}
	return nil
}

// expectEviction checks how many seconds a pod stays on a node that has failed.
func expectEviction(t *testing.T, pod corev1.PodSpec, notReady, unreachable int64) {
	t.Helper()
	for key, want := range map[string]int64{corev1.TaintNodeNotReady: notReady, corev1.TaintNodeUnreachable: unreachable} {
		if got := toleration(pod, key, corev1.TaintEffectNoExecute); got == nil || ptr.Deref(got.TolerationSeconds, forever) != want {
			t.Errorf("%s is tolerated by %v, want for %d s", key, got, want)
		}
	}
}

func TestReplicasStartOnNewNodesAndLeaveDeadOnes(t *testing.T) {
	replica := func(values string) corev1.PodSpec {
		return workload(t, mustRender(t, values), "switchyard-controlplane").Spec.Template.Spec
	}
	pod := replica("")
	expectEviction(t, pod, 60, 60)
	if toleration(pod, corev1.TaintNodeNotReady, corev1.TaintEffectNoSchedule) == nil || toleration(pod, corev1.TaintNodeUnreachable, corev1.TaintEffectNoSchedule) != nil {
		t.Errorf("a replica must start on a node that is not ready, and not on an unreachable one: %v", pod.Tolerations)
	}
	const first = "controlPlane.tolerations[0]."
	expectEviction(t, replica(first+"operator=Exists"), 60, 60)
	expectEviction(t, replica("controlPlane.tolerations=null"), 60, 60)
	expectEviction(t, replica(first+"operator=Exists,"+first+"effect=NoExecute,"+first+"key="+corev1.TaintNodeNotReady), forever, 60)
	expectEviction(t, replica(first+"operator=Exists,"+first+"effect=NoExecute,"+first+"tolerationSeconds=5,"+first+"key="+corev1.TaintNodeUnreachable), 60, 5)
}

func awaitsKubeProxy(cleanup *appsv1.DaemonSet) bool {
	return slices.Contains(cleanup.Spec.Template.Spec.InitContainers[0].Env, corev1.EnvVar{Name: "SWITCHYARD_AWAIT_KUBE_PROXY", Value: "true"})
}

func TestCleanupExcludesTheAgentByItsPort(t *testing.T) {
	manifest := mustRender(t, "agent.statusPort=20000")
	for _, name := range []string{"switchyard-agent", "switchyard-cleanup"} {
		pod := workload(t, manifest, name).Spec.Template.Spec
		if ports := pod.Containers[0].Ports; len(ports) != 1 || ports[0].HostPort != 20000 || pod.Affinity != nil && pod.Affinity.PodAntiAffinity != nil {
			t.Errorf("%s has the ports %v and the affinity %v", name, ports, pod.Affinity)
		}
	}
}

func selectorOf(t *testing.T, set *appsv1.DaemonSet) labels.Selector {
	pod := set.Spec.Template.Spec
	selector := metav1.LabelSelector{MatchLabels: pod.NodeSelector}
	for _, e := range pod.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0].MatchExpressions {
		selector.MatchExpressions = append(selector.MatchExpressions, metav1.LabelSelectorRequirement{Key: e.Key, Operator: metav1.LabelSelectorOperator(e.Operator), Values: e.Values})
	}
	parsed, err := metav1.LabelSelectorAsSelector(&selector)
	harness.Must(t, err)
	return parsed
}

func TestShadowsRunOnlyWhereAnAgentCouldAndDoesNot(t *testing.T) {
	if strings.Contains(mustRender(t, ""), "switchyard-shadow") {
		t.Error("there are shadows by default")
	}
	for _, values := range []string{"", ",agent.nodeSelector.switchyard/agent=on"} {
		manifest := mustRender(t, "agent.shadow=true,agent.nodeSelector.pool=blue"+values)
		ofReplicas, err := labels.Parse(flagOf(t, workload(t, manifest, "switchyard-controlplane"), "--agent-node-selector"))
		harness.Must(t, err)
		ofAgents, ofShadows := selectorOf(t, workload(t, manifest, "switchyard-agent")), selectorOf(t, workload(t, manifest, "switchyard-shadow"))
		for text, want := range map[string]struct{ agent, shadow bool }{
			"pool=blue": {shadow: true}, "pool=blue,switchyard/agent=off": {shadow: true}, "pool=blue,switchyard/agent=on": {agent: true},
			"pool=red": {}, "pool=blue,switchyard/cleanup=true": {}, "pool=blue,type=virtual-kubelet": {},
		} {
			node, err := labels.ConvertSelectorToLabelsMap(text + ",kubernetes.io/os=linux")
			harness.Must(t, err)
			if ofAgents.Matches(node) != want.agent || ofReplicas.Matches(node) != want.agent || ofShadows.Matches(node) != want.shadow {
				t.Errorf("a node with %s should have %+v, by %q, %q and %q", text, want, ofAgents, ofReplicas, ofShadows)
			}
		}
	}
}

func TestAShadowsPodCanWriteNoFileOfTheHost(t *testing.T) {
	pod := workload(t, mustRender(t, "agent.shadow=true"), "switchyard-shadow").Spec.Template.Spec
	container := pod.Containers[0]
	if len(pod.InitContainers) > 0 || pod.HostPID || container.SecurityContext.Privileged != nil || !slices.Contains(container.Args, "--shadow") ||
		slices.ContainsFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool { return !mount.ReadOnly }) {
		t.Errorf("the pod is %v", &pod)
	}
}

func TestTheStartupTaintBringsItsRightAndTolerations(t *testing.T) {
	const key, right = "example.com/new", "verbs: [patch]"
	manifest := mustRender(t, "controlPlane.startupTaint="+key+",agent.shadow=true,agent.tolerations=null,controlPlane.tolerations=null")
	if strings.Contains(mustRender(t, ""), right) || !strings.Contains(manifest, right) {
		t.Error("the replicas should have the right to patch Nodes with a startup taint, and only then")
	}
	if got := flagOf(t, workload(t, manifest, "switchyard-controlplane"), "--startup-taint"); got != key {
		t.Errorf("the replicas remove the taint %q", got)
	}
	for _, name := range []string{"switchyard-controlplane", "switchyard-agent", "switchyard-shadow"} {
		if toleration(workload(t, manifest, name).Spec.Template.Spec, key, corev1.TaintEffectNoSchedule) == nil {
			t.Errorf("%s does not tolerate the taint", name)
		}
	}
	if _, err := render(t, "controlPlane.startupTaint="+key+":NoSchedule"); err == nil {
		t.Error("a taint with an effect passes for a key")
	}
}

func TestAgentsAndReplicasSelectTheSameNodes(t *testing.T) {
	const expressions = `[{"key": "pool", "operator": "In", "values": ["", "in", "notin"]}, {"key": "a.test/b", "operator": "NotIn", "values": ["x", ""]},
		{"key": "in", "operator": "Exists"}, {"key": "spot", "operator": "DoesNotExist", "values": []}]`
	for flag, nodes := range map[string]map[string]bool{
		"--set=agent.nodeSelector.pool=": {
			"pool=": true, "pool=blue": false, "pool=,eks.amazonaws.com/compute-type=fargate": false, "pool=,type=virtual-kubelet": false, "pool=,switchyard/cleanup=true": false,
		},
		"--set-json=agent.nodeSelectorExpressions=" + expressions: {
			"pool=,in=1": true, "pool=notin,in=,a.test/b=y": true, "pool=in": false, "pool=blue,in=1": false, "pool=in,in=1,a.test/b=": false, "pool=in,in=1,spot=": false,
		},
	} {
		manifest, err := render(t, "", flag)
		if err != nil {
			t.Fatal(manifest)
		}
		ofReplicas, err := labels.Parse(flagOf(t, workload(t, manifest, "switchyard-controlplane"), "--agent-node-selector"))
		harness.Must(t, err)
		ofAgents := selectorOf(t, workload(t, manifest, "switchyard-agent"))
		for text, want := range nodes {
			node, err := labels.ConvertSelectorToLabelsMap(text + ",kubernetes.io/os=linux")
			harness.Must(t, err)
			if ofAgents.Matches(node) != want || ofReplicas.Matches(node) != want {
				t.Errorf("%q and %q must both give %t for a node with %s", ofAgents, ofReplicas, want, text)
			}
		}
	}
}

func TestShadowsDoNotReplaceAgentsThatServe(t *testing.T) {
	api, node := startAPIServer(t), &corev1.Node{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Node"}, ObjectMeta: metav1.ObjectMeta{Name: "node-a"}}
	harness.Must(t, api.Apply(t.Context(), node))
	values := []string{chart, "--set=apiServer=" + api.URL}
	mustHelm(t, api, "install", values...)
	if output, err := helm(t, api, "upgrade", append(values, "--set=agent.shadow=true")...); err == nil || !strings.Contains(output, "would stop the agents on nodes such as node-a") {
		t.Fatalf("the upgrade gave %v: %s", err, output)
	}
	node.Labels = map[string]string{"switchyard/agent": "on"}
	harness.Must(t, api.Apply(t.Context(), node))
	mustHelm(t, api, "upgrade", append(values, "--set=agent.shadow=true")...)
}
