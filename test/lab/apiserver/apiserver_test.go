//go:build integration

package apiserver_test

import (
	"slices"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestMain(m *testing.M) { netns.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestServer(t *testing.T) {
	ctx := t.Context()
	l, err := lab.New()
	check(t, err)
	defer l.Close()
	host, err := l.AddHost("api-server")
	check(t, err)
	node, err := l.AddNode("node")
	check(t, err)
	s, err := apiserver.Start(ctx, host)
	check(t, err)
	check(t, s.Apply(ctx, objects.Node(node, "east")))

	t.Run("keeps what the builders chose", func(t *testing.T) {
		web := objects.NewService("web")
		web.Namespace = "shop"
		check(t, s.Apply(ctx, web.Backed()...))
		check(t, s.Apply(ctx, web.LoadBalancer().ExternalLocal().Backed(objects.Endpoint{IP: node.IP})...))
		got, err := s.Client.CoreV1().Services("shop").Get(ctx, "web", metav1.GetOptions{})
		check(t, err)
		if !slices.Equal(got.Spec.ClusterIPs, web.IP(objects.ClusterIP).Strings()) || got.Spec.Ports[0].NodePort != web.Spec.Ports[0].NodePort ||
			got.Spec.HealthCheckNodePort != web.Spec.HealthCheckNodePort || len(got.Status.LoadBalancer.Ingress) != 2 {
			t.Errorf("stored %v, want %v", got, web)
		}
		for range 2 {
			check(t, s.Delete(ctx, web.Backed()...))
		}
		left, err := s.Client.DiscoveryV1().EndpointSlices("shop").List(ctx, metav1.ListOptions{})
		check(t, err)
		if len(left.Items) != 0 {
			t.Errorf("left %v", left.Items)
		}
	})

	t.Run("binds tokens to an audience and a node", func(t *testing.T) {
		token, err := s.Token(ctx, apiserver.TokenRequest{Namespace: "system", Account: "agent", Audience: "ours", Node: node.Name})
		check(t, err)
		for audience, want := range map[string]string{"ours": node.Name, "theirs": ""} {
			request := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: []string{audience}}}
			review, err := s.Client.AuthenticationV1().TokenReviews().Create(ctx, request, metav1.CreateOptions{})
			check(t, err)
			got := review.Status.User.Extra["authentication.kubernetes.io/node-name"]
			if review.Status.Authenticated != (want != "") || (want != "" && !slices.Contains(got, want)) {
				t.Errorf("for audience %s: %+v", audience, review.Status)
			}
		}
	})

	t.Run("enforces RBAC", func(t *testing.T) {
		token, err := s.Token(ctx, apiserver.TokenRequest{Namespace: "system", Account: "nobody"})
		check(t, err)
		kubeconfig, err := s.KubeconfigFor(token)
		check(t, err)
		config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
		check(t, err)
		if _, err := kubernetes.NewForConfigOrDie(config).CoreV1().Nodes().List(ctx, metav1.ListOptions{}); !apierrors.IsForbidden(err) {
			t.Errorf("got %v, want a refusal", err)
		}
	})

	t.Run("goes back to a backup", func(t *testing.T) {
		check(t, s.Apply(ctx, objects.NewService("before")))
		backup, err := s.Backup()
		check(t, err)
		check(t, s.Apply(ctx, objects.NewService("after")))
		check(t, s.Restore(ctx, backup))
		services := s.Client.CoreV1().Services(metav1.NamespaceDefault)
		_, err = services.Get(ctx, "before", metav1.GetOptions{})
		check(t, err)
		if _, err := services.Get(ctx, "after", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Errorf("the later Service: got %v, want it gone", err)
		}
	})
}
