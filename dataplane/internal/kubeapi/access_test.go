package kubeapi

import (
	"os"
	"path/filepath"
	"testing"
)

// kubeconfigWith returns a kubeconfig whose current context is the second of two.
func kubeconfigWith(cluster, user string) []byte {
	return []byte(`current-context: b
contexts: [{name: a, context: {cluster: a, user: a}}, {name: b, context: {cluster: c, user: u}}]
clusters: [{name: a, cluster: {server: "https://wrong.invalid"}}, {name: c, cluster: {` + cluster + `}}]
users: [{name: a, user: {token: wrong}}, {name: u, user: {` + user + `}}]
`)
}

func TestAKubeconfigGivesItsCurrentContextOrSaysWhatIsWrong(t *testing.T) {
	for _, c := range []struct{ name, master, cluster, user, server, err string }{
		{name: "a URL", cluster: `server: "https://api.invalid:6443/"`, user: "token: t", server: "https://api.invalid:6443"},
		{name: "no scheme", cluster: "server: api.invalid", user: "token: t", server: "https://api.invalid"},
		{name: "--master", master: "other.invalid:6443", cluster: "server: api.invalid", user: "token: t", server: "https://other.invalid:6443"},
		{name: "no server", user: "token: t", err: "reading the kubeconfig"},
		{name: "a missing CA file", cluster: "server: api.invalid, certificate-authority: gone", err: "gone"},
		{name: "a bad certificate", cluster: "server: api.invalid", user: "client-certificate-data: eA==, client-key-data: eA==", err: "certificate"},
		{name: "bad YAML", cluster: "[", err: "yaml"},
	} {
		path := filepath.Join(t.TempDir(), "kubeconfig")
		must(t, os.WriteFile(path, kubeconfigWith(c.cluster, c.user), 0o600))
		client := New(c.master, path, "system/switchyard")
		if c.err != "" {
			expectError(t, client.Check(), c.err)
		} else if got, err := client.restConfig(); err != nil || got.Host != c.server || got.BearerToken != "t" {
			t.Errorf("%s: got %+v, %v", c.name, got, err)
		}
	}
}

func TestAPodUsesItsServiceAccount(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "2001:db8::1")
	t.Setenv("KUBERNETES_SERVICE_PORT", "")
	for master, server := range map[string]string{"": "https://[2001:db8::1]:443", "api.invalid:6443": "https://api.invalid:6443"} {
		if got, err := podConfig(master, "/account"); err != nil || got.Host != server || got.BearerTokenFile != "/account/token" || got.CAFile != "/account/ca.crt" {
			t.Errorf("with --master=%s: got %+v, %v", master, got, err)
		}
	}
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	expectError(t, New("", "", "system/switchyard").Check(), "pass --master or --kubeconfig")
}
