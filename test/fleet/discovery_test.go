//go:build integration

package fleet

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestReplicasAreFoundByTheirPods(t *testing.T) {
	i := newInstall(t)
	host := i.AddHost("one")
	const port = 20280
	i.node, i.replica = i.AddNode("node-a"), i.startReplica(host, "pod-1", "--listen=:20280")
	i.runKubelet()
	service := ownService()
	service.Spec.Selector = map[string]string{"app": "custom"}
	i.Apply(service)

	pods := i.API.Client.CoreV1().Pods(systemNamespace)
	pod, err := pods.Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "pod-1", Labels: service.Spec.Selector},
		Spec: corev1.PodSpec{NodeName: i.node.Name, ServiceAccountName: "replica", Containers: []corev1.Container{{
			Name: "main", Image: "none", Ports: []corev1.ContainerPort{{Name: "http", ContainerPort: proxy.HTTPPort}, {Name: "grpc", ContainerPort: port}},
		}}},
	}, metav1.CreateOptions{})
	harness.Must(t, err)
	const fleet = "node-a no agent"

	t.Log("A pod without an IP is reached through the API server")
	pod.Status.Phase = corev1.PodRunning
	pod, err = pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})
	harness.Must(t, err)
	i.switchyard("status").want(badNews, fleet)

	t.Log("A user who may not forward ports reaches its IP")
	pod.Status.PodIP = host.IP[lab.IPv4].String()
	pod, err = pods.UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})
	harness.Must(t, err)
	reader, err := i.API.KubeconfigFor(i.account("reader", "",
		may("discovery.k8s.io", "endpointslices", "list"), may("", "pods", "list"), named(may("", "services", "get"), "switchyard")))
	harness.Must(t, err)
	status := func() error {
		return run(t, command(t, "status", "--insecure", "--kubeconfig="+reader)).check(badNews, fleet)
	}
	harness.Eventually(t, status)

	t.Log("The slices list only a replica that is gone")
	i.Apply(listing(i.AddHost("gone")))
	harness.Must(t, status())

	t.Log("The Service is gone too")
	i.Delete(service, listing())
	i.switchyard("status").want(noReply, "has no pods", "pass --wait")
	pod.Labels = replicaLabels
	_, err = pods.Update(t.Context(), pod, metav1.UpdateOptions{})
	harness.Must(t, err)
	harness.Must(t, status())
	i.switchyard("status", "--port-forward").want(badNews, fleet)
}

func TestAgentsAndPeersOutlastTheDeletionOfTheSlices(t *testing.T) {
	i := newInstall(t)
	one, two, node := i.AddHost("one"), i.AddHost("two"), i.AddNode("node-a")
	i.Apply(ownService(), listing(one))
	first := i.startReplica(one, "pod-1")
	agent := i.startAgent(node)
	i.AwaitSync()
	second := i.startReplica(two, "pod-2")
	i.Apply(listing(one, two))
	i.AwaitSync()

	i.Delete(ownService(), listing())
	i.AwaitSync()
	harness.Eventually(t, func() error {
		return i.switchyard("status", "--control-plane="+second.Address).check(well, "Healthy: 1 node, 2 replicas")
	})
	harness.Must(t, agent.Stop())
	harness.Must(t, first.Kill())
	i.startAgent(node)
	i.AwaitSync()
}

func TestStatusWaitsThroughAFreshInstall(t *testing.T) {
	t.Parallel()
	i := install{guarded: guarded{stage: stage{harness.New(t, harness.Options{Mode: options.Mode, Replicas: harness.NoReplicas}), t}}}
	kubeconfig := "--kubeconfig=" + i.API.Kubeconfig
	i.replicaKubeconfig = i.API.Kubeconfig
	run(t, command(t, "status", kubeconfig, "--wait=3s")).want(noReply, "no answer in 3s", "has no pods")
	waiting, err := i.AddHost("desk").Start(command(t, "status", kubeconfig, "--wait", "--interval=200ms"))
	harness.Must(t, err)
	awaitPrinted(t, waiting, "Waiting: no replica runs")

	one, node := i.AddHost("one"), i.AddNode("node-a")
	i.addDeployment()
	i.Apply(ownService(), listing(one))
	awaitPrinted(t, waiting, "Waiting: reading the replicas' CA")
	_, err = i.API.Client.CoreV1().ConfigMaps(systemNamespace).Create(t.Context(),
		&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "switchyard-ca"}}, metav1.CreateOptions{})
	harness.Must(t, err)
	awaitPrinted(t, waiting, "Waiting: no replica has published its CA yet")

	i.account("switchyard-inspect", trust.Audience, may("switchyard-proxy.github.io", "fleet", "get"))
	own := i.account("switchyard-controlplane", trust.Audience, may("switchyard-proxy.github.io", "replicas", "get"))
	i.startReplica(one, "pod-1", "--insecure=false", "--token-file="+i.file("replica.token", own))
	awaitPrinted(t, waiting, "Waiting: replica missing-1 (missing), node node-a (no agent)\n")
	run(t, command(t, "status", kubeconfig, "--wait=5s")).want(badNews, "Not healthy after 5s", "1 of 1 node, 1 of 2 replicas")
	i.scale(1)
	awaitPrinted(t, waiting, "Waiting: node node-a (no agent)\n")
	i.startSecureAgent(node)
	harness.Must(t, waiting.Wait(t.Context()))
	awaitPrinted(t, waiting, "Healthy: 1 node, 1 replica")
	t.Log(waiting.Log())

	waiting, err = i.AddHost("laptop").Start(command(t, "status", "node-b", kubeconfig, "--wait", "--interval=200ms"))
	harness.Must(t, err)
	awaitPrinted(t, waiting, "Waiting: none of the fleet's 1 nodes matches")
	web, pod, late := objects.NewService("web"), i.AddPod(node, "a"), i.AddNode("node-b")
	i.Apply(web.BackedBy(pod)...)
	i.startSecureAgent(late)
	harness.Must(t, waiting.Wait(t.Context()))
	awaitPrinted(t, waiting, "Healthy: 1 selected node")
	i.Expect(late.Host, web.Target(lab.IPv4), harness.Reaches(pod))
}
