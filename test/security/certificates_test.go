//go:build integration

package security

import (
	"errors"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestCertificatesRotateAndOutlastBlockedRenewal(t *testing.T) {
	c := newCluster(t)
	everything := rbacv1.PolicyRule{APIGroups: []string{"*"}, Resources: []string{"*"}, Verbs: []string{"*"}}
	c.grant("switchyard", everything)
	kubeconfig, err := c.API.KubeconfigFor(c.token("switchyard", "", ""))
	harness.Must(t, err)
	setVerbs := func(verbs ...string) {
		rules := []rbacv1.PolicyRule{{APIGroups: []string{"authentication.k8s.io"}, Resources: []string{"*"}, Verbs: []string{"*"}}, everything}
		rules[1].Verbs = verbs
		_, err := c.API.Client.RbacV1().ClusterRoles().Update(t.Context(),
			&rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: "switchyard"}, Rules: rules}, metav1.UpdateOptions{})
		harness.Must(t, err)
	}
	replica, r := c.startReplica("replica", "--kubeconfig="+kubeconfig, "--ca-lifetime=16s", "--max-stream-age=1s"), c.newRoute()
	first := c.bundle()
	caFile := c.file("ca.crt", first)
	agent := c.startAgent(r.node, replica, "--ca-file="+caFile)
	r.swap()
	// This is the kubelet's part.
	keepMounted := func(until func(bundle string) error) {
		t.Helper()
		harness.Eventually(t, func() error {
			bundle := c.bundle()
			c.file("ca.crt", bundle)
			return until(bundle)
		})
	}
	original, _, _ := strings.Cut(first, "-----END")
	keepMounted(func(bundle string) error {
		if strings.Contains(bundle, original) {
			return errors.New("the first CA is still published")
		}
		return nil
	})
	connections := harness.AgentMetrics(t, r.node).Value("switchyard_agent_connections_total")
	keepMounted(func(string) error {
		if harness.AgentMetrics(t, r.node).Value("switchyard_agent_connections_total") < connections+2 {
			return errors.New("the agent has not connected under the new CA")
		}
		return nil
	})
	r.swap()

	setVerbs("get", "list", "watch")
	metrics, alerted := harness.ReplicaMetrics(t, replica), false
	keepMounted(func(string) error {
		left := metrics.Value("switchyard_certificate_expiry_timestamp_seconds", "certificate=ca") - float64(time.Now().UnixMilli())/1000
		alerted = alerted || (left > 0 && left < 0.2*metrics.Value("switchyard_certificate_lifetime_seconds", "certificate=ca"))
		if left > 0 || harness.AgentMetrics(t, r.node).Value("switchyard_agent_connected") == 1 {
			return errors.New("the CA has not expired, or the agent has not noticed")
		}
		return nil
	})
	if !alerted || !strings.Contains(replica.Log(), "Cannot renew certificates") {
		t.Errorf("before the CA expired, the metrics showed it coming: %t; the log is:\n%s", alerted, replica.LogTail(20))
	}
	r.expectUnchanged()

	setVerbs("*")
	keepMounted(func(string) error {
		if harness.AgentMetrics(t, r.node).Value("switchyard_agent_connected") != 1 {
			return errors.New("the agent has not come back")
		}
		return nil
	})
	if !agent.Running() || !replica.Running() {
		t.Error("a program has exited")
	}
}

func TestTheUsersOwnFilesAreFollowed(t *testing.T) {
	c := newCluster(t)
	// The chain is the certificate and then its CA.
	install := func(name string) (flags []string, chain string) {
		certificates, key, err := cert.GenerateSelfSignedCertKey(name, nil, nil)
		harness.Must(t, err)
		chain = string(certificates)
		return []string{
			"--ca-file=" + c.file("own-ca.crt", chain+string(key)), "--tls-cert-file=" + c.file("tls.crt", chain), "--tls-key-file=" + c.file("tls.key", string(key)),
		}, chain
	}
	flags, _ := install("some-other-name")
	wrong, err := proxy.StartControlPlane(c.AddHost("wrong"), append(flags, secure, "--kubeconfig="+c.API.Kubeconfig)...)
	harness.Must(t, err)
	if wrong.Wait(t.Context()) == nil || !strings.Contains(wrong.Log(), trust.ServerName) {
		t.Errorf("with a certificate for another name: %s", wrong.Log())
	}

	flags, first := install(trust.ServerName)
	replica, token := c.startReplica("replica", flags...), c.token(agentAccount, trust.Audience, "node-a")
	harness.Must(t, watchAs(t.Context(), c.dial(replica, first, token), "node-a"))
	_, second := install(trust.ServerName)
	harness.Eventually(t, func() error {
		if c.bundle() != second {
			return errors.New("the new CA, without the key beside it, has not been published")
		}
		return watchAs(t.Context(), c.dial(replica, second, token), "node-a")
	})
	if err := watchAs(t.Context(), c.dial(replica, first, token), "node-a"); err == nil || !strings.Contains(err.Error(), "unknown authority") {
		t.Errorf("a client that trusts only the old CA: %v", err)
	}
}
