//go:build integration

package dashboard

import (
	"bufio"
	"context"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/security"
	"github.com/chromedp/chromedp"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// token returns one of an account that may inspect, or of one that may do nothing.
func token(t *testing.T, api *apiserver.Server, account string, mayInspect bool) string {
	issued, err := api.Token(t.Context(), apiserver.TokenRequest{Namespace: "kube-system", Account: account, Audience: trust.Audience})
	harness.Must(t, err)
	if mayInspect {
		meta, rbac := metav1.ObjectMeta{Name: account}, api.Client.RbacV1()
		rule := rbacv1.PolicyRule{APIGroups: []string{"switchyard-proxy.github.io"}, Resources: []string{"fleet"}, Verbs: []string{"get"}}
		_, err = rbac.ClusterRoles().Create(t.Context(), &rbacv1.ClusterRole{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{rule}}, metav1.CreateOptions{})
		harness.Must(t, err)
		_, err = rbac.ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
			ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: account},
			Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: "kube-system", Name: account}},
		}, metav1.CreateOptions{})
		harness.Must(t, err)
	}
	return issued
}

// relay runs `switchyard dashboard`, and returns the address that it prints.
func relay(t *testing.T, args ...string) (url string) {
	eventually(t, func() error {
		cmd := command(t, append(args, "dashboard")...)
		out, err := cmd.StdoutPipe()
		harness.Must(t, err)
		harness.Must(t, cmd.Start())
		stop := context.AfterFunc(t.Context(), func() { _ = cmd.Process.Kill() })
		t.Cleanup(func() { _ = cmd.Wait(); stop() })
		url, err = bufio.NewReader(out).ReadString('\n')
		return err
	})
	return strings.TrimSpace(url)
}

func TestThePageOfAReplicaWithTLSAndTokens(t *testing.T) {
	c, b := harness.New(t, harness.Options{Replicas: harness.NoReplicas}), newBrowser(t)
	c.AddNode("node-a")
	c.Apply(objects.NewService("web"))
	r, err := proxy.StartControlPlane(c.AddHost("replica"), "--insecure=false", "--kubeconfig="+c.API.Kubeconfig)
	harness.Must(t, err)
	harness.Must(t, r.AwaitReady(t.Context()))

	// The browser does not have the replicas' CA.
	_, err = chromedp.Call(b.ctx, security.SetIgnoreCertificateErrors, security.SetIgnoreCertificateErrorsParams{Ignore: true})
	harness.Must(t, err)
	for _, refused := range []struct{ token, link, heading string }{
		{"nonsense", "Not signed in", "This page needs your cluster credentials"},
		{token(t, c.API, "outsider", false), "Not allowed", "Your credentials may not inspect Switchyard"},
	} {
		_, err = chromedp.Call(b.ctx, network.SetExtraHTTPHeaders, network.SetExtraHTTPHeadersParams{Headers: network.Headers{"Authorization": "Bearer " + refused.token}})
		harness.Must(t, err)
		for _, path := range []string{"/", "/services", "/services/default/web", "/nodes/node-a"} {
			b.open(strings.Replace(r.URL, "http:", "https:", 1) + "/#" + path)
			b.shows("#link", refused.link)
			b.shows("#notice h2", refused.heading)
			b.shows(".in_sync")
		}
	}
	b.photograph("forbidden")

	url := relay(t, "--kubeconfig="+c.API.Kubeconfig, "--control-plane="+r.Address, "--token="+token(t, c.API, "reader", true))
	b.open(url)
	b.shows("#verdict h1", "Needs attention: 1 of 1 node")
	b.shows("#replicas .badge", "Serving")

	t.Log("the replica loses the API server")
	_, err = lab.Cut(r.Host, c.API.Host)
	harness.Must(t, err)
	b.shows("#replicas .badge", "No API server")
	b.shows("#verdict h1", "Needs attention: 1 of 1 node, 1 of 1 replica")
	b.photograph("stale")
	b.click("#nodes a")
	await(b, `document.querySelector("#view-summary").textContent.includes("this replica has lost the API server")`, true)
	b.open(url + "#/services/default/web")
	await(b, `document.querySelector("#service-heading").textContent.includes("this replica has lost the API server")`, true)
}
