//go:build integration

package fleet

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// These tests have no kubelet, so they cover what goes wrong. test/e2e has migrations that succeed.

func (s stage) addDaemonSet(name string, pod corev1.PodSpec) {
	s.t.Helper()
	labels := map[string]string{"k8s-app": name}
	if len(pod.Containers) == 0 {
		pod.Containers = []corev1.Container{{Name: "main", Image: "none"}}
	}
	_, err := s.API.Client.AppsV1().DaemonSets(systemNamespace).Create(s.t.Context(), &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: appsv1.DaemonSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod},
		},
	}, metav1.CreateOptions{})
	harness.Must(s.t, err)
}

func ready(node *corev1.Node) *corev1.Node {
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	return node
}

// paperNode has no machine. Its labels are pairs of a key and a value.
func paperNode(name string, labels ...string) *corev1.Node {
	node := &corev1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelOSStable: "linux"}},
	}
	for pair := range slices.Chunk(labels, 2) {
		node.Labels[pair[0]] = pair[1]
	}
	return ready(node)
}

func TestCheckNeedsOnlyAKubeconfig(t *testing.T) {
	i := newInstall(t)
	i.switchyard("check").want(well, "No problem found: 0 hosts checked", "Kubernetes is v1.", "no DaemonSet of kube-proxy", "there are no agents")

	_, err := i.API.Client.CoreV1().ConfigMaps(systemNamespace).Create(t.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "kube-proxy"},
		Data: map[string]string{"config.conf": "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n" +
			"mode: ipvs\nipvs: {scheduler: lc}\n"},
	}, metav1.CreateOptions{})
	harness.Must(t, err)
	i.addDaemonSet("kube-proxy", corev1.PodSpec{
		Containers: []corev1.Container{{
			Name: "kube-proxy", Image: "none", Command: []string{"/usr/local/bin/kube-proxy", "--config=/var/lib/kube-proxy/config.conf"},
			VolumeMounts: []corev1.VolumeMount{{Name: "config", MountPath: "/var/lib/kube-proxy"}},
		}},
		Volumes: []corev1.Volume{{Name: "config", VolumeSource: corev1.VolumeSource{
			ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "kube-proxy"}},
		}}},
	})
	old := paperNode("old")
	old.Status.NodeInfo.KernelVersion = "5.4.0-200-generic"
	first, second := objects.NewService("first").External(), objects.NewService("second")
	second.Spec.ExternalIPs = first.Spec.ExternalIPs
	i.Apply(old, paperNode("windows-1", corev1.LabelOSStable, "windows"), paperNode("windows-2", corev1.LabelOSStable, "windows"), first, second)
	i.switchyard("check").want(well, "kube-proxy's mode is ipvs, and the agents' would be ipvs", "Switchyard's stays supported",
		"an agent cannot run on windows [windows-1, windows-2]", "kube-proxy may choose the other Service").without("scheduler")
	i.switchyard("check", "--mode=nftables").want(badNews, "problem nodes nftables mode needs Linux", "5.4.0-200-generic", "ipvs.scheduler")

	_, err = i.API.Client.CoreV1().ConfigMaps(systemNamespace).Update(t.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "kube-proxy"},
		Data:       map[string]string{"config.conf": "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"},
	}, metav1.UpdateOptions{})
	harness.Must(t, err)
	i.switchyard("check", "--mode=ipvs").want(badNews, "kube-proxy's mode is iptables", "can break open connections")

	var ports []corev1.ServicePort
	for port := range uint16(1100) {
		ports = append(ports, objects.Port(lab.TCP, port+1, objects.PodPort))
	}
	var endpoints []objects.Endpoint
	for n := range uint16(1000) {
		endpoints = append(endpoints, objects.Endpoint{IP: lab.PodRange.Nth(n + 1)})
	}
	i.Apply(objects.NewService("huge", ports...).Families(lab.IPv4).Backed(endpoints...)...)
	i.switchyard("check").want(badNews, "problem services default/huge")
}

// newMigration is a cluster with the DaemonSets of kube-proxy and of the chart. kube-proxy's has an affinity of its own.
func newMigration(t *testing.T) stage {
	t.Parallel()
	s := newStage(t, harness.APIServer, 1)
	s.migrate("").want(noReply, "has no DaemonSets switchyard-agent and switchyard-cleanup")
	s.addDaemonSet("switchyard-agent", corev1.PodSpec{NodeSelector: map[string]string{"switchyard/agent": "on", corev1.LabelOSStable: "linux"}})
	s.addDaemonSet("switchyard-cleanup", corev1.PodSpec{})
	s.addDaemonSet("kube-proxy", corev1.PodSpec{Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "exempt", Operator: corev1.NodeSelectorOpDoesNotExist}},
		}}},
	}}})
	return s
}

func (s stage) migrate(input string, args ...string) outcome {
	s.t.Helper()
	cmd := command(s.t, slices.Concat([]string{"migrate", "--kubeconfig=" + s.API.Kubeconfig, "--pause=0s"}, s.flags(0), args)...)
	cmd.Stdin = strings.NewReader(input)
	return run(s.t, cmd)
}

// expectWritten fails unless these are all the labels of a migration, and the keys that keep kube-proxy off a node.
func (s stage) expectWritten(want ...string) {
	s.t.Helper()
	nodes, err := s.API.Client.CoreV1().Nodes().List(s.t.Context(), metav1.ListOptions{})
	harness.Must(s.t, err)
	set, err := s.API.Client.AppsV1().DaemonSets(systemNamespace).Get(s.t.Context(), "kube-proxy", metav1.GetOptions{})
	harness.Must(s.t, err)
	var got []string
	for _, expression := range set.Spec.Template.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0].MatchExpressions {
		got = append(got, "!"+expression.Key)
	}
	for _, node := range nodes.Items {
		for _, key := range slices.Sorted(maps.Keys(node.Labels)) {
			if name, ours := strings.CutPrefix(key, "switchyard/"); ours {
				got = append(got, fmt.Sprintf("%s %s=%s", node.Name, name, node.Labels[key]))
			}
		}
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("the cluster has %q, want %q", got, want)
	}
}

func TestMigratePlansGrowingBatchesAndAsksFirst(t *testing.T) {
	s := newMigration(t)
	s.Apply(paperNode("a-control", "node-role.kubernetes.io/control-plane", ""), paperNode("windows", corev1.LabelOSStable, "windows"))
	for n := range 8 {
		s.Apply(paperNode(fmt.Sprint("n", n), "pool", fmt.Sprint(n%2)))
	}
	s.migrate("", "--dry-run").want(well, "batch 1: n0 batch 2: n1, n2 batch 3: n3, n4, n5 and 1 more batch 4: n7, a-control Before the first node moves")
	s.migrate("", "--dry-run", "-l", "pool=1", "--max-batch=2").want(well, "batch 1: n1 batch 2: n3, n5 batch 3: n7 Before")
	s.migrate("", "-l", "pool=2").want(noReply, "no Node is selected")
	s.migrate("", "windows").want(noReply, `there is no Node "windows" that is selected and can run an agent`)
	for _, answer := range []string{"", "n\n", "yes please\n"} {
		s.migrate(answer).want(noReply, "Go ahead?", "nothing was changed")
	}
	s.migrate("y\n", "--timeout=1s").want(badNews, "there is no agent to check those nodes", "switchyard migrate --rollback")
	s.expectWritten("!exempt")
}

func TestMigrateStopsAtTheFirstFailureAndGoesOnFromThere(t *testing.T) {
	s, web := newMigration(t), objects.NewService("web")
	node, asleep := s.AddNode("node-a"), paperNode("node-b")
	asleep.Status.Conditions = nil
	s.Apply(ready(objects.Node(node, "")), asleep)
	kubeProxy, shadow := s.startKubeProxy(node, proxy.NFTables), s.shadow(node, 0)
	patched := []string{"!exempt", "!switchyard/kube-proxy"}

	harness.Must(t, kubeProxy.Freeze())
	s.Apply(web.BackedBy(s.AddPod(node, "one"))...)
	s.awaitAnswer([]string{"diff", "--max-lag=1s"}, badNews)
	s.migrate("", "--yes", "--max-lag=1s", "--ignore=ports").want(badNews, "differs default/web", "`switchyard diff` does not pass")
	harness.Must(t, kubeProxy.Thaw())
	_, err := node.Run("nft", "add table ip calico")
	harness.Must(t, err)
	s.migrate("", "--yes").want(badNews, "problem calico", "`switchyard check` does not pass")
	s.expectWritten("!exempt")

	// No kubelet starts the agent.
	migrate := func(timeout string) outcome { return s.migrate("", "--yes", "--ignore=calico", "--timeout="+timeout) }
	migrate("2s").want(badNews, "check and diff pass", "kube-proxy still runs beside them", "switchyard migrate --rollback node-a")
	s.expectWritten(append(patched, "node-a agent=on")...)

	// None stops kube-proxy.
	harness.Must(t, shadow.Stop())
	s.join(node, proxy.NFTables, 0)
	migrate("5s").want(badNews, "the agents have started", "not in sync, healthy and rid of kube-proxy")
	s.expectWritten(append(patched, "node-a agent=on", "node-a kube-proxy=off")...)

	harness.Must(t, kubeProxy.Kill())
	migrate("3m").want(badNews, "1 of 1 moved", "Left out, because they are not ready: node-b")
	s.Delete(asleep)
	migrate("3m").want(well, "Done.")

	// A rollback leaves the agent alone for as long as kube-proxy has no ready pod.
	s.migrate("", "--rollback", "--dry-run").want(well, "back to kube-proxy: batch 1: node-a")
	s.migrate("", "--rollback", "--yes", "--timeout=1s").want(badNews, "no ready pod of kube-system/kube-proxy", "The agents still serve those nodes")
	s.expectWritten(append(patched, "node-a agent=on")...)
}

func TestCheckMissesAShadowThatHasReachedNoReplica(t *testing.T) {
	i := newInstall(t)
	replica := i.startReplica(i.AddHost("replica"), "", "--agent-node-selector=switchyard/agent=on")
	i.ControlPlanes = append(i.ControlPlanes, replica)
	i.addDaemonSet("switchyard-shadow", corev1.PodSpec{NodeSelector: map[string]string{corev1.LabelOSStable: "linux"}})
	node := i.AddNode("node-a")
	i.Apply(ready(objects.Node(node, "")), paperNode("cut-off"), paperNode("windows", corev1.LabelOSStable, "windows"))
	i.shadow(node, 0)
	i.ask(0, "check", "--kubeconfig="+i.API.Kubeconfig).want(noReply, "Cannot tell", "the node's shadow has reached no replica [cut-off]")
}

func TestMigrateStopsForAnAgentThatFailsDuringThePause(t *testing.T) {
	s := newMigration(t)
	node := s.AddNode("node-a")
	halfWay := ready(objects.Node(node, ""))
	halfWay.Labels["switchyard/agent"] = "on"
	s.Apply(halfWay, paperNode("node-b"))
	agent := s.join(node, proxy.NFTables, 0)
	s.awaitAnswer([]string{"status", "node-a", "-o", "json"}, well, "PROXY_SWITCHYARD")
	ended := make(chan outcome)
	go func() { ended <- s.migrate("", "--yes", "--pause=5m") }()
	harness.Eventually(t, func() error {
		object, err := s.API.Client.CoreV1().Nodes().Get(t.Context(), node.Name, metav1.GetOptions{})
		if err == nil && object.Labels["switchyard/kube-proxy"] == "" {
			err = errors.New("the node has not moved")
		}
		return err
	})
	time.Sleep(5 * time.Second) // for the command to see the node healthy
	harness.Must(t, agent.Kill())
	(<-ended).want(badNews, "node-a has not stayed healthy: disconnected", "--rollback node-a").without("Batch 2")
}
