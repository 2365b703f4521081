//go:build integration

package fleet

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const systemNamespace = "kube-system"

// guarded is an API server, one replica with TLS and tokens, and a Node without an agent.
type guarded struct {
	stage
	replica *proxy.ControlPlane
	node    *lab.Node
	caFile  string
}

func newGuarded(t *testing.T) guarded {
	// Naming kube-proxy keeps the harness from starting replicas of its own.
	g := guarded{stage: stage{harness.New(t, harness.Options{Replicas: harness.NoReplicas}), t}}
	g.node = g.AddNode("node-a")
	own := g.account("switchyard-controlplane", trust.Audience, may("switchyard-proxy.github.io", "replicas", "get"))
	var err error
	g.replica, err = proxy.StartControlPlane(g.AddHost("replica"), "--insecure=false", "--kubeconfig="+g.API.Kubeconfig, "--token-file="+g.file("token", own))
	harness.Must(t, err)
	g.Apply(ownService().Backed(objects.Endpoint{IP: g.replica.Host.IP})...)
	harness.Must(t, g.replica.AwaitReady(t.Context()))
	harness.Eventually(t, func() error {
		published, err := g.API.Client.CoreV1().ConfigMaps(systemNamespace).Get(t.Context(), "switchyard-ca", metav1.GetOptions{})
		g.caFile = g.file("ca.crt", published.Data[trust.CAKey])
		return err
	})
	return g
}

func may(group, resource string, verbs ...string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: []string{resource}, Verbs: verbs}
}

// account makes a service account that has these rights, and returns a token of its.
func (g guarded) account(name, audience string, rules ...rbacv1.PolicyRule) string {
	ctx, meta, rbac := g.t.Context(), metav1.ObjectMeta{Name: name}, g.API.Client.RbacV1()
	_, err := rbac.ClusterRoles().Create(ctx, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: rules}, metav1.CreateOptions{})
	harness.Must(g.t, err)
	_, err = rbac.ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: name},
		Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: systemNamespace, Name: name}},
	}, metav1.CreateOptions{})
	harness.Must(g.t, err)
	token, err := g.API.Token(ctx, apiserver.TokenRequest{Namespace: systemNamespace, Account: name, Audience: audience})
	harness.Must(g.t, err)
	return token
}

func (g guarded) file(name, content string) string {
	path := filepath.Join(g.Lab.Dir, name)
	harness.Must(g.t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// kubeconfig returns the flag for the administrator's kubeconfig, with one more
// context for each of these users. Those contexts have the namespace kube-system.
func (g guarded) kubeconfig(users map[string]*clientcmdapi.AuthInfo) string {
	config, err := clientcmd.LoadFromFile(g.API.Kubeconfig)
	harness.Must(g.t, err)
	for name, user := range users {
		config.AuthInfos[name] = user
		config.Contexts[name] = &clientcmdapi.Context{Cluster: config.Contexts[config.CurrentContext].Cluster, AuthInfo: name, Namespace: systemNamespace}
	}
	document, err := clientcmd.Write(*config)
	harness.Must(g.t, err)
	return "--kubeconfig=" + g.file("kubeconfig", string(document))
}

func TestCredentialsAndRoutesComeThroughTheKubeconfig(t *testing.T) {
	t.Parallel()
	g := newGuarded(t)
	find := []rbacv1.PolicyRule{may("", "configmaps", "get"), may("discovery.k8s.io", "endpointslices", "list")}
	inspect := may("switchyard-proxy.github.io", "fleet", "get")
	reader := g.account("reader", "", append(find, inspect)...)
	credential := fmt.Sprintf(`{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": %q}}`, reader)
	kubeconfig := g.kubeconfig(map[string]*clientcmdapi.AuthInfo{
		"bearer":   {Token: reader},
		"outsider": {Token: g.account("outsider", "", find...)},
		"plugin": {Exec: &clientcmdapi.ExecConfig{
			APIVersion: "client.authentication.k8s.io/v1", InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
			Command: "/bin/cat", Args: []string{g.file("credential", credential)},
		}},
	})
	switchyard := func(args ...string) outcome { return run(t, command(t, args...)) }
	const fleet = "node-a no agent"

	// The account for TokenRequest does not exist yet, so these use their own tokens.
	harness.Eventually(t, func() error {
		return switchyard("status", kubeconfig, "--context=bearer").check(badNews, fleet, "1 of 1 node Fleet")
	})
	switchyard("status", kubeconfig, "--context=plugin").want(badNews, fleet)
	switchyard("explain", "--node=node-a", "svc/switchyard", kubeconfig, "--context=bearer").want(badNews, "Service kube-system/switchyard")
	switchyard("status", kubeconfig, "--context=outsider").want(noReply, `outsider may not get "fleet"`, "ClusterRole")
	switchyard("status", kubeconfig).want(noReply, "kube-system/switchyard-inspect", "--token")
	// With another CA, the replica may be another cluster's, and must not see that token.
	switchyard("status", kubeconfig, "--context=bearer", "--ca-file="+g.caFile).want(noReply, "no token that may be shown")
	lent := g.account("switchyard-inspect", trust.Audience, inspect)
	harness.Eventually(t, func() error { return switchyard("status", kubeconfig).check(badNews, fleet) })

	direct, ca := "--control-plane="+g.replica.Address, "--ca-file="+g.caFile
	switchyard("status", direct, ca, "--token="+lent).want(badNews, fleet)
	switchyard("status", direct, ca, "--token=nonsense").want(noReply, "rejects the token", "Log in")
	switchyard("status", direct, "--ca-file="+g.file("other.crt", string(g.API.CA)), "--token="+lent).want(noReply, "another CA")
	switchyard("status", direct, "--insecure").want(noReply, "leave out --insecure")
	switchyard("status", direct).want(noReply, "there is no kubeconfig")
	switchyard("status", kubeconfig, "--context=absent").want(noReply, "absent")
	grpcurl(t, "-cacert", g.caFile, "-authority", trust.ServerName, "-H", "authorization: Bearer "+lent,
		g.replica.Address, "switchyard.v1.Inspect/ListNodes").want(well, "NODE_STATE_NO_AGENT")
	g.expectDashboard("desk", kubeconfig)

	// The replica's address now leads nowhere, as it does from outside a cluster.
	hidden := g.AddHost("hidden")
	slice := ownService().Slice("main", lab.IPv4, objects.Endpoint{IP: hidden.IP})
	slice.Endpoints[0].TargetRef = &corev1.ObjectReference{Kind: "Pod", Namespace: systemNamespace, Name: g.runKubelet()}
	harness.Must(t, hidden.Remove())
	g.Apply(slice)
	switchyard("snapshot", "node-a", kubeconfig).want(well, "kube-system/switchyard:grpc")
	switchyard("status", kubeconfig, "--port-forward", "--context=bearer").want(noReply, "port-forward to pod", "forbidden")
	g.expectDashboard("laptop", kubeconfig, "--port-forward")
}

// expectDashboard runs the dashboard verb on a new host, and reads through it.
func (g guarded) expectDashboard(name string, flags ...string) {
	t, host := g.t, g.AddHost(name)
	t.Helper()
	process, err := host.Start(command(t, append(flags, "dashboard")...))
	harness.Must(t, err)
	awaitPrinted(t, process, "Ctrl-C")
	address := regexp.MustCompile(`http://\S+`).FindString(process.Log())
	for path, phrase := range map[string]string{"": "<title>", "api/v1/nodes": "NODE_STATE_NO_AGENT"} {
		page, err := host.GetOK(t.Context(), address+path)
		if err != nil || !strings.Contains(page, phrase) {
			t.Fatalf("want %q at /%s, got %v: %s", phrase, path, err, page)
		}
	}
	if bare, err := host.Request(t.Context(), http.MethodGet, g.replica.URL+"/api/v1/nodes"); err != nil || bare.Status != http.StatusUnauthorized {
		t.Fatalf("without the command, want a refusal; got %v, %v", bare, err)
	}
	harness.Must(t, process.Stop())
}
