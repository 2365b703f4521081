//go:build integration

package takeover

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// startCleanup runs the clean-up as the chart does.
func (m *migration) startCleanup(flags ...string) *lab.Process {
	m.t.Helper()
	return m.startWithoutHostPID([]string{"SWITCHYARD_AWAIT_KUBE_PROXY=true"}, append(flags, "--cleanup")...)
}

func (m *migration) awaitSuccess(process *lab.Process) {
	m.t.Helper()
	harness.Eventually(m.t, func() error {
		if process.Running() {
			return fmt.Errorf("%s still runs: %s", process, process.LogTail(1))
		}
		return nil
	})
	m.must(process.Wait(m.t.Context()))
}

// expectWaiting wants a clean-up that gives a reason to wait, and removes nothing.
func (m *migration) expectWaiting(cleanup *lab.Process, ours []string, reason string) {
	m.t.Helper()
	harness.Eventually(m.t, func() error {
		if cleanup.Running() && !strings.Contains(cleanup.LogTail(1), reason) {
			return errors.New("the clean-up last said " + cleanup.LogTail(1))
		}
		return nil
	})
	m.expectKept(switchyardObject, ours, 2*time.Second)
}

func TestCleanupWaitsForARunningKubeProxyToSync(t *testing.T) {
	for _, r := range []route{{proxy.IPTablesLegacy, proxy.NFTables}, {proxy.NFTables, proxy.IPTablesNFT}} {
		t.Run(fmt.Sprint(r.from, " to ", r.to), func(t *testing.T) {
			m := newAgentFirst(t, r)
			m.must(m.agent.Stop())
			ours := m.objects(switchyardObject)
			m.startKubeProxy()
			m.must(m.kubeProxy.Kill())
			cleanup := m.startCleanup()
			m.expectWaiting(cleanup, ours, "no kube-proxy answers")
			if err := cleanup.Stop(); err == nil {
				t.Error("a clean-up that was stopped reported success")
			}
			m.expectKept(switchyardObject, ours, 0)

			// This one runs beside the dead one's rules, and may not list Services.
			cleanup = m.startCleanup()
			stuck := m.StartProxyAs(harness.KubeProxy, m.from, m.node, "--kubeconfig="+m.nodeOnlyKubeconfig())
			m.expectWaiting(cleanup, ours, "has not finished a sync")
			m.must(stuck.Kill())

			m.startKubeProxy()
			m.awaitSuccess(cleanup)
			m.awaitNone(switchyardObject)
			m.Expect(m.client.Host, m.busy.Targets(objects.ClusterIP, m.node.IP[lab.IPv4])[0], harness.Reaches(m.server))
		})
	}
}

func TestCleanupWaitsForDeletedRulesToComeBack(t *testing.T) {
	for mode, deletion := range map[proxy.Mode]string{
		proxy.IPTablesNFT: "ip6tables -t nat -F",
		proxy.NFTables:    "nft delete table ip6 kube-proxy",
	} {
		t.Run(string(mode), func(t *testing.T) {
			m := newAgentFirst(t, route{mode, proxy.NFTables})
			m.must(m.agent.Stop())
			ours := m.objects(switchyardObject)
			m.startKubeProxy()
			m.run(deletion)
			cleanup := m.startCleanup()
			m.expectWaiting(cleanup, ours, "its IPv6 rules are missing")
			m.must(m.kubeProxy.Restart())
			m.awaitSuccess(cleanup)
			m.Expect(m.client.Host, m.busy.Targets(objects.ClusterIP, m.node.IP[lab.IPv6])[0], harness.Reaches(m.server))
		})
	}
}

func TestCleanupCanBeToldNotToWait(t *testing.T) {
	m := newAgentFirst(t, route{proxy.NFTables, proxy.NFTables})
	m.must(m.agent.Stop())
	m.awaitSuccess(m.startCleanup("--await-kube-proxy=false"))
	m.awaitNone(switchyardObject)
}

// nodeOnlyKubeconfig lets kube-proxy start, and keeps it from ever syncing.
func (m *migration) nodeOnlyKubeconfig() string {
	m.t.Helper()
	ctx, name := m.t.Context(), metav1.ObjectMeta{Name: "node-reader"}
	token, err := m.API.Token(ctx, apiserver.TokenRequest{Namespace: metav1.NamespaceSystem, Account: name.Name})
	m.must(err)
	_, roleErr := m.API.Client.RbacV1().ClusterRoles().Update(ctx, &rbacv1.ClusterRole{
		ObjectMeta: name, Rules: []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{"nodes"}, Verbs: []string{"get", "list", "watch"}}},
	}, metav1.UpdateOptions{})
	_, bindingErr := m.API.Client.RbacV1().ClusterRoleBindings().Update(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: name, RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: name.Name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: metav1.NamespaceSystem, Name: name.Name}},
	}, metav1.UpdateOptions{})
	m.must(errors.Join(roleErr, bindingErr))
	path, err := m.API.KubeconfigFor(token)
	m.must(err)
	return path
}
