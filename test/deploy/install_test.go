//go:build integration

package deploy

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

const (
	namespace = metav1.NamespaceSystem
	kubeadm   = "../../cmd/switchyard-agent/testdata/kubeadm.yaml"
)

// installation is the chart, installed in a cluster that has no proxy and no DNS.
type installation struct {
	*harness.Cluster
	t                *testing.T
	nodes            []*lab.Node
	replicas, agents []*pod
	client, server   *lab.Pod
}

func TestInstalledChart(t *testing.T) {
	// With kube-proxy as its proxy, a cluster starts nothing but an API server.
	in := &installation{Cluster: harness.New(t, harness.Options{Proxy: harness.KubeProxy}), t: t}
	in.nodes = []*lab.Node{in.addNode("nft"), in.addNode("legacy"), in.addNode("nftables")}
	in.client, in.server = in.AddPod(in.nodes[0], "client"), in.AddPod(in.nodes[1], "server")
	_, err := in.nodes[1].Run("iptables-legacy", "-t", "mangle", "-N", "KUBE-IPTABLES-HINT")
	harness.Must(t, err)

	configMaps := in.API.Client.CoreV1().ConfigMaps(namespace)
	_, err = configMaps.Create(t.Context(), in.kubeProxyConfigMap(), metav1.CreateOptions{})
	harness.Must(t, err)
	in.helm("install", "--set=agent.nodeSelector.switchyard/agent=on,agent.exposeMetrics=true,inspect.subjects[0].kind=User,inspect.subjects[0].name=alex")
	// Agents come first, so that they start with no replica and no CA.
	in.agents = []*pod{in.startDaemon("switchyard-agent", in.nodes[0]), in.startDaemon("switchyard-agent", in.nodes[1])}
	in.startReplicas(in.nodes[:2])

	// An upgrade changes some settings, and keeps the others though their source has gone.
	harness.Must(t, configMaps.Delete(t.Context(), "kube-proxy", metav1.DeleteOptions{}))
	ca := in.ca()
	in.helm("upgrade", "--reset-then-reuse-values", "--set=agent.nodeSelector.switchyard/agent=null,agent.hostPID=false,cleanup.waitForKubeProxy=false",
		"--set=agent.config.mode=nftables,agent.config.enableProfiling=false,agent.exposeMetrics=false")
	if in.ca() != ca {
		t.Error("the upgrade changed the CA")
	}
	in.agents = append(in.agents, in.startDaemon("switchyard-agent", in.nodes[2]))
	if before, after := in.agents[0], in.agents[2]; before.Spec.NodeSelector["switchyard/agent"] != "on" || len(after.Spec.NodeSelector) != 1 ||
		!strings.Contains(after.Annotations["switchyard/config"], "enableProfiling: false") {
		t.Errorf("the upgrade took the node selector from %v to %v, and gave %v", before.Spec.NodeSelector, after.Spec.NodeSelector, after.Annotations)
	}
	for _, agent := range in.agents {
		agent.awaitProbes()
	}

	in.expectTraffic()
	in.expectFleetInSync()
	in.expectLeastPrivilege()
	in.expectMonitoring()
	in.expectCleanup()
}

func (in *installation) addNode(name string) *lab.Node {
	node := in.AddNode(name)
	object := objects.Node(node, "")
	metav1.SetMetaDataLabel(&object.ObjectMeta, "switchyard/agent", "on")
	metav1.SetMetaDataLabel(&object.ObjectMeta, corev1.LabelOSStable, "linux")
	if name == "legacy" { // as under an external cloud provider that has not run yet
		object.Status.Addresses = nil
	}
	in.Apply(object)
	return node
}

// kubeProxyConfigMap is kubeadm's, for a cluster with a pod range.
func (in *installation) kubeProxyConfigMap() *corev1.ConfigMap {
	config, err := os.ReadFile(kubeadm)
	harness.Must(in.t, err)
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "kube-proxy"}, Data: map[string]string{
		"kubeconfig.conf": "{kind: Config, clusters: [{name: default, cluster: {server: '" + in.API.URL + "'}}]}",
		"config.conf": strings.NewReplacer(
			`clusterCIDR: ""`, "clusterCIDR: "+lab.PodRange.String(),
			"enableProfiling: false", "enableProfiling: true",
			"maxPerCore: null", "maxPerCore: 0", // the table's size is the whole machine's, not a namespace's
		).Replace(string(config)),
	}}
}

func (in *installation) helm(verb string, flags ...string) {
	in.t.Helper()
	mustHelm(in.t, in.API, verb, append([]string{chart}, flags...)...)
}

func (in *installation) startDaemon(name string, node *lab.Node) *pod {
	in.t.Helper()
	set, err := in.API.Client.AppsV1().DaemonSets(namespace).Get(in.t.Context(), name, metav1.GetOptions{})
	harness.Must(in.t, err)
	return startPod(in.t, in.API, node, namespace, set.Spec.Template)
}

// startReplicas also writes the slice that a controller would for their Service.
func (in *installation) startReplicas(nodes []*lab.Node) {
	in.t.Helper()
	deployment, err := in.API.Client.AppsV1().Deployments(namespace).Get(in.t.Context(), "switchyard-controlplane", metav1.GetOptions{})
	harness.Must(in.t, err)
	service, err := in.API.Client.CoreV1().Services(namespace).Get(in.t.Context(), "switchyard", metav1.GetOptions{})
	harness.Must(in.t, err)
	if !labels.SelectorFromSet(service.Spec.Selector).Matches(labels.Set(deployment.Spec.Template.Labels)) ||
		!service.Spec.PublishNotReadyAddresses || service.Spec.ClusterIP == corev1.ClusterIPNone {
		in.t.Fatalf("the Service would not lead to the replicas: %v", service.Spec)
	}
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: service.Name, Labels: map[string]string{discoveryv1.LabelServiceName: service.Name}},
		AddressType: discoveryv1.AddressTypeIPv4,
	}
	for _, port := range service.Spec.Ports {
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &port.Name, Port: &port.TargetPort.IntVal})
	}
	for _, node := range nodes {
		in.replicas = append(in.replicas, startPod(in.t, in.API, node, namespace, deployment.Spec.Template))
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{node.IP[lab.IPv4].String()}, NodeName: &node.Name})
	}
	_, err = in.API.Client.DiscoveryV1().EndpointSlices(namespace).Create(in.t.Context(), slice, metav1.CreateOptions{})
	harness.Must(in.t, err)
	for _, replica := range in.replicas {
		replica.awaitProbes()
	}
}

func (in *installation) ca() string {
	configMap, err := in.API.Client.CoreV1().ConfigMaps(namespace).Get(in.t.Context(), "switchyard-ca", metav1.GetOptions{})
	harness.Must(in.t, err)
	return configMap.Data[trust.CAKey]
}

func (in *installation) expectTraffic() {
	web := objects.NewService("web").NodePort()
	in.Apply(web.BackedBy()...)
	in.Expect(in.client.Host, web.Target(lab.IPv4), harness.Refused)
	all := web.BackedBy(in.server)
	for _, slice := range all[1:] {
		slice.SetAnnotations(map[string]string{corev1.EndpointsLastChangeTriggerTime: time.Now().Format(time.RFC3339Nano)})
	}
	in.Apply(all...)
	// Only the inherited pod range makes the first and last nodes masquerade for an outsider.
	for _, node := range []*lab.Node{in.nodes[0], in.nodes[2]} {
		in.Expect(in.AddClient("via-"+node.Name, node), web.Target(lab.IPv4), harness.Reaches(in.server).MasqueradedBy(node))
	}
	for _, family := range lab.Families {
		in.Expect(in.client.Host, web.Target(family), harness.Reaches(in.server).Kept())
		in.Expect(in.nodes[1].Host, web.Target(family), harness.Reaches(in.server))
	}
	// This needs a sysctl that only the init container can set.
	in.Expect(in.nodes[0].Host, web.Targets(objects.NodePort, loopback)[0], harness.Reaches(in.server))

	for _, node := range in.nodes {
		if got := in.rulesOn(node); !slices.Equal(got, []string{node.Name}) {
			in.t.Errorf("the node %s has rules in %v", node, got)
		}
	}
	harness.Eventually(in.t, func() error {
		events, err := in.API.Client.EventsV1().Events(metav1.NamespaceDefault).List(in.t.Context(), metav1.ListOptions{FieldSelector: "reason=Starting"})
		if err == nil && len(events.Items) < len(in.nodes) {
			err = fmt.Errorf("%d nodes have an Event for their agent's start", len(events.Items))
		}
		return err
	})
}

// rulesOn says where Switchyard has rules, in the words that the nodes are named by.
func (in *installation) rulesOn(node *lab.Node) (places []string) {
	for place, command := range map[string][]string{"nft": {"iptables-nft-save"}, "legacy": {"iptables-legacy-save"}, "nftables": {"nft", "list", "tables"}} {
		listing, err := node.Run(command[0], command[1:]...)
		harness.Must(in.t, err)
		if strings.Contains(listing, "SWY-") || strings.Contains(listing, "switchyard") {
			places = append(places, place)
		}
	}
	return places
}

// expectFleetInSync asks each replica as a person with the inspecting role would.
func (in *installation) expectFleetInSync() {
	config := rest.CopyConfig(in.API.Config)
	config.Impersonate.UserName = "alex"
	issued, err := kubernetes.NewForConfigOrDie(config).CoreV1().ServiceAccounts(namespace).CreateToken(in.t.Context(), "switchyard-inspect",
		&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: []string{trust.Audience}}}, metav1.CreateOptions{})
	harness.Must(in.t, err)
	options, err := trust.DialOptions([]byte(in.ca()), func() (string, error) { return issued.Status.Token, nil })
	harness.Must(in.t, err)
	for _, replica := range in.replicas {
		conn, err := grpc.NewClient("passthrough:///"+replica.port("grpc"), append(options, grpc.WithNoProxy())...)
		harness.Must(in.t, err)
		harness.Eventually(in.t, func() error {
			page, err := pb.NewInspectClient(conn).ListNodes(in.t.Context(), &pb.ListNodesRequest{})
			inSync := slices.DeleteFunc(slices.Clone(page.GetNodes()), func(n *pb.NodeStatus) bool { return n.GetState() != pb.NodeState_NODE_STATE_IN_SYNC })
			if err == nil && len(inSync) != len(in.nodes) {
				err = fmt.Errorf("%s lists %v", replica.process, page.GetNodes())
			}
			return err
		})
		harness.Must(in.t, conn.Close())
	}
}

func (in *installation) expectLeastPrivilege() {
	type request = authorizationv1.ResourceAttributes
	const account = "system:serviceaccount:" + namespace + ":switchyard-"
	probes := request{Verb: "get", Group: "switchyard-proxy.github.io", Resource: "probes"}
	for user, forbidden := range map[string][]request{
		account + "controlplane": {
			{Verb: "create", Resource: "secrets"}, {Verb: "get", Resource: "secrets", Name: "other"}, {Verb: "update", Resource: "services"},
			{Verb: "update", Group: "discovery.k8s.io", Resource: "endpointslices", Name: "other"}, {Verb: "update", Group: "apps", Resource: "deployments", Subresource: "scale", Name: "switchyard-controlplane"},
		},
		account + "agent":   {{Verb: "get", Resource: "secrets", Name: "switchyard-ca"}, {Verb: "list", Resource: "services"}},
		account + "inspect": {{Verb: "create", Resource: "serviceaccounts", Subresource: "token", Name: "switchyard-inspect"}, probes},
		"alex": {
			{Verb: "get", Resource: "secrets", Name: "switchyard-ca"}, {Verb: "create", Resource: "serviceaccounts", Subresource: "token", Name: "switchyard-agent"},
			{Verb: "create", Resource: "serviceaccounts", Subresource: "token", Name: "switchyard-probe"}, probes,
		},
	} {
		for _, r := range forbidden {
			r.Namespace = namespace
			answer, err := in.API.Client.AuthorizationV1().SubjectAccessReviews().Create(in.t.Context(),
				&authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{User: user, ResourceAttributes: &r}}, metav1.CreateOptions{})
			harness.Must(in.t, err)
			if answer.Status.Allowed {
				in.t.Errorf("%s may %s %s %s", user, r.Verb, r.Resource, r.Name)
			}
		}
	}
	for _, p := range slices.Concat(in.replicas, in.agents) {
		for line := range strings.Lines(p.process.Log()) {
			if slices.ContainsFunc([]string{"forbidden", "may not", "not permitted", "read-only"}, func(s string) bool { return strings.Contains(line, s) }) {
				in.t.Errorf("%s lacks a right: %s", p.process, line)
			}
		}
	}
}

// expectCleanup runs the clean-up pods with the control plane dead.
func (in *installation) expectCleanup() {
	for _, replica := range in.replicas {
		harness.Must(in.t, replica.process.Kill())
	}
	for _, agent := range in.agents {
		harness.Must(in.t, agent.process.Stop())
		state := hostPath(agent.node, "/var/lib/switchyard")
		if files, _ := os.ReadDir(state); len(files) == 0 {
			in.t.Errorf("%s has saved nothing on its host", agent.process)
		}
		in.startDaemon("switchyard-cleanup", agent.node)
		if files, _ := os.ReadDir(state); len(files) > 0 || len(in.rulesOn(agent.node)) > 0 {
			in.t.Errorf("%s still has the files %v, and rules in %v", agent.node, files, in.rulesOn(agent.node))
		}
	}
}
