//go:build integration

package fleet

import (
	"fmt"
	"os"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	autoscalingv1 "k8s.io/api/autoscaling/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const deploymentName = "switchyard-controlplane"

var replicaLabels = map[string]string{"app.kubernetes.io/name": "switchyard", "app.kubernetes.io/component": "controlplane"}

// The rights of a replica: those that it needs, and those that it can do without.
var (
	basicRights = []rbacv1.PolicyRule{
		may("", "services", "list", "watch"), may("", "nodes", "list", "watch"), may("discovery.k8s.io", "endpointslices", "list", "watch"),
		may("networking.k8s.io", "servicecidrs", "list", "watch"), may("events.k8s.io", "events", "create"),
	}
	membershipRights = []rbacv1.PolicyRule{
		named(may("apps", "deployments/scale", "get"), deploymentName),
		named(may("discovery.k8s.io", "endpointslices", "get", "update"), "switchyard-bootstrap-ipv4", "switchyard-bootstrap-ipv6"),
	}
)

func named(rule rbacv1.PolicyRule, names ...string) rbacv1.PolicyRule {
	rule.ResourceNames = names
	return rule
}

// install is an API server with no controllers, so that a test plays their part.
type install struct {
	guarded
	replicaKubeconfig string
}

func newInstall(t *testing.T, rights ...rbacv1.PolicyRule) install {
	t.Parallel()
	i := install{guarded: guarded{stage: stage{harness.New(t, harness.Options{Mode: options.Mode, Replicas: harness.NoReplicas}), t}}}
	var err error
	i.replicaKubeconfig, err = i.API.KubeconfigFor(i.account("replica", "", append(rights, basicRights...)...))
	harness.Must(t, err)
	return i
}

// startReplica runs a replica as the chart does, in a pod of this name on the host.
func (i install) startReplica(host *lab.Host, pod string, flags ...string) *proxy.ControlPlane {
	i.t.Helper()
	program, err := lab.FindSwitchyardProgram("switchyard-controlplane")
	harness.Must(i.t, err)
	cmd := host.Command(program, append([]string{"--insecure", "--name=" + host.Name, "--kubeconfig=" + i.replicaKubeconfig}, flags...)...)
	cmd.Env = append(os.Environ(), "POD_NAME="+pod, "NODE_NAME="+host.Name)
	process, err := host.Start(cmd)
	harness.Must(i.t, err)
	replica := &proxy.ControlPlane{Process: process, Address: host.Addr(proxy.GRPCPort).String(), URL: "http://" + host.Addr(proxy.HTTPPort).String()}
	harness.Must(i.t, replica.AwaitReady(i.t.Context()))
	return replica
}

// switchyard runs the command as an administrator, who names no replica.
func (i install) switchyard(args ...string) outcome {
	i.t.Helper()
	return run(i.t, command(i.t, append(args, "--insecure", "--kubeconfig="+i.API.Kubeconfig)...))
}

func (i install) awaitStatus(status int, phrases ...string) {
	i.t.Helper()
	harness.Eventually(i.t, func() error { return i.switchyard("status").check(status, phrases...) })
}

// addDeployment asks for two replicas.
func (i install) addDeployment() {
	i.t.Helper()
	_, err := i.API.Client.AppsV1().Deployments(systemNamespace).Create(i.t.Context(), &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: deploymentName},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(2)), Selector: &metav1.LabelSelector{MatchLabels: replicaLabels},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: replicaLabels},
				Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "none"}}},
			},
		},
	}, metav1.CreateOptions{})
	harness.Must(i.t, err)
}

func (i install) scale(replicas int32) {
	i.t.Helper()
	_, err := i.API.Client.AppsV1().Deployments(systemNamespace).UpdateScale(i.t.Context(), deploymentName, &autoscalingv1.Scale{
		ObjectMeta: metav1.ObjectMeta{Name: deploymentName}, Spec: autoscalingv1.ScaleSpec{Replicas: replicas},
	}, metav1.UpdateOptions{})
	harness.Must(i.t, err)
}

func bootstrapSlice(family lab.Family) *discoveryv1.EndpointSlice {
	slice := ownService().Slice("bootstrap", family)
	slice.Ports, slice.Labels[discoveryv1.LabelManagedBy] = nil, "switchyard"
	return slice
}

func (i install) addBootstrapSlices() {
	i.t.Helper()
	i.Apply(ownService(), bootstrapSlice(lab.IPv4), bootstrapSlice(lab.IPv6))
}

// sliceRequests returns how often single slices have been read or replaced.
func (i install) sliceRequests() (total int) {
	i.t.Helper()
	page, err := i.API.Client.CoreV1().RESTClient().Get().AbsPath("/metrics").DoRaw(i.t.Context())
	harness.Must(i.t, err)
	for line := range strings.Lines(string(page)) {
		if strings.HasPrefix(line, "apiserver_request_total{") && strings.Contains(line, `resource="endpointslices",scope="resource"`) {
			var count int
			_, err := fmt.Sscan(line[strings.LastIndex(line, " "):], &count)
			harness.Must(i.t, err)
			total += count
		}
	}
	return total
}

// startSecureAgent starts an agent that gets the replicas and their CA from the API server.
func (i install) startSecureAgent(node *lab.Node) {
	i.t.Helper()
	token, err := i.API.Token(i.t.Context(), apiserver.TokenRequest{Namespace: systemNamespace, Account: "switchyard-agent", Audience: trust.Audience, Node: node.Name})
	harness.Must(i.t, err)
	i.StartProxy(node, "--kubeconfig="+i.API.Kubeconfig, "--insecure=false", "--token-file="+i.file(node.Name+".token", token))
}
