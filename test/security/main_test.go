//go:build integration

package security

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestMain(m *testing.M) { netns.Main(m) }

const (
	namespace    = "kube-system"
	caName       = "switchyard-ca"
	agentAccount = "switchyard-agent"
	secure       = "--insecure=false"
)

// cluster is an API server, to which a test adds replicas with security on.
type cluster struct {
	*harness.Cluster
	t *testing.T
}

func newCluster(t *testing.T) cluster {
	t.Parallel()
	return cluster{harness.New(t, harness.Options{Replicas: harness.NoReplicas}), t}
}

func (c cluster) startReplica(name string, flags ...string) *proxy.ControlPlane {
	replica, err := proxy.StartControlPlane(c.AddHost(name), append([]string{secure, "--kubeconfig=" + c.API.Kubeconfig}, flags...)...)
	harness.Must(c.t, err)
	harness.Must(c.t, replica.AwaitReady(c.t.Context()))
	return replica
}

// startAgent leaves the agent to fetch the CA, unless the flags give it a file.
func (c cluster) startAgent(node *lab.Node, replica *proxy.ControlPlane, flags ...string) *lab.Process {
	token := c.file(node.Name+".token", c.token(agentAccount, trust.Audience, node.Name))
	agent, err := proxy.StartAgent(node, proxy.NFTables, []*proxy.ControlPlane{replica},
		append([]string{secure, "--token-file=" + token, "--kubeconfig=" + c.API.Kubeconfig}, flags...)...)
	harness.Must(c.t, err)
	return agent
}

func (c cluster) token(account, audience, node string) string {
	token, err := c.API.Token(c.t.Context(), apiserver.TokenRequest{Namespace: namespace, Account: account, Audience: audience, Node: node})
	harness.Must(c.t, err)
	return token
}

// file replaces a file in one step, as the kubelet does.
func (c cluster) file(name, content string) string {
	path := filepath.Join(c.Lab.Dir, name)
	harness.Must(c.t, os.WriteFile(path+".new", []byte(content), 0o600))
	harness.Must(c.t, os.Rename(path+".new", path))
	return path
}

func (c cluster) grant(account string, rules ...rbacv1.PolicyRule) {
	meta, rbac := metav1.ObjectMeta{Name: account}, c.API.Client.RbacV1()
	_, err := rbac.ClusterRoles().Create(c.t.Context(), &rbacv1.ClusterRole{ObjectMeta: meta, Rules: rules}, metav1.CreateOptions{})
	harness.Must(c.t, err)
	_, err = rbac.ClusterRoleBindings().Create(c.t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: account},
		Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: namespace, Name: account}},
	}, metav1.CreateOptions{})
	harness.Must(c.t, err)
}

func permission(resource string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{"switchyard-proxy.github.io"}, Resources: []string{resource}, Verbs: []string{"get"}}
}

// bundle returns the CAs that are published now.
func (c cluster) bundle() (bundle string) {
	harness.Eventually(c.t, func() error {
		published, err := c.API.Client.CoreV1().ConfigMaps(namespace).Get(c.t.Context(), caName, metav1.GetOptions{})
		bundle = published.Data[trust.CAKey]
		return err
	})
	return bundle
}

func (c cluster) dial(replica *proxy.ControlPlane, bundle, token string) *grpc.ClientConn {
	options, err := trust.DialOptions([]byte(bundle), func() (string, error) { return token, nil })
	harness.Must(c.t, err)
	conn, err := grpc.NewClient("passthrough:///"+replica.Address, append(options, grpc.WithNoProxy())...)
	harness.Must(c.t, err)
	c.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// watchAs returns nil if the replica gives the caller that node's view.
func watchAs(ctx context.Context, conn *grpc.ClientConn, node string) error {
	ctx, cancel := context.WithTimeout(ctx, lab.AnswerTimeout)
	defer cancel()
	stream, err := pb.NewFeedClient(conn).Watch(ctx)
	if err != nil {
		return err
	}
	// A refusal shows in Recv.
	_ = stream.Send(&pb.WatchRequest{Kind: &pb.WatchRequest_Hello{Hello: &pb.Hello{Node: node}}})
	for {
		if response, err := stream.Recv(); err != nil || response.GetCommit() != nil {
			return err
		}
	}
}

// route is a Service whose one endpoint can be swapped, and a node that forwards it.
type route struct {
	cluster
	node    *lab.Node
	service *objects.Service
	pod     *lab.Pod
	swaps   int
}

func (c cluster) newRoute() *route {
	return &route{cluster: c, node: c.AddNode("node-a"), service: objects.NewService("web")}
}

// swap shows that changes still reach the node.
func (r *route) swap() {
	r.t.Helper()
	r.swaps++
	r.pod = r.AddPod(r.node, fmt.Sprint("pod-", r.swaps))
	r.Apply(r.service.BackedBy(r.pod)...)
	r.expectUnchanged()
}

func (r *route) expectUnchanged() {
	r.t.Helper()
	r.Expect(r.node.Host, r.service.Target(lab.IPv4), harness.Reaches(r.pod))
}
