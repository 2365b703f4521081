package kubeapi

import (
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"
)

// files stands in for the disk, so that a fuzzed path opens nothing.
var files = fstest.MapFS{"token": {Data: []byte("from-file\n")}, "ca.crt": {Data: []byte("no certificate")}}

// kubeconfigWith returns a kubeconfig whose current context is the second of two.
func kubeconfigWith(cluster, user string) []byte {
	return []byte(`current-context: b
contexts: [{name: a, context: {cluster: a, user: a}}, {name: b, context: {cluster: c, user: u}}]
clusters: [{name: a, cluster: {server: "https://wrong.invalid"}}, {name: c, cluster: {` + cluster + `}}]
users: [{name: a, user: {token: wrong}}, {name: u, user: {` + user + `}}]
`)
}

var kubeconfigs = []struct {
	name, master, cluster, user string
	server, token, err          string
}{
	{name: "a token", cluster: `server: "https://api.invalid:6443/"`, user: "token: t", server: "https://api.invalid:6443", token: "t"},
	{name: "a token file", cluster: "server: api.invalid", user: "tokenFile: token", server: "https://api.invalid", token: "from-file"},
	{name: "--master", master: "http://other.invalid", cluster: "server: api.invalid", user: "token: t", server: "http://other.invalid", token: "t"},
	{name: "a plugin and a token", cluster: "server: api.invalid", user: "token: t, exec: {command: x}", server: "https://api.invalid", token: "t"},
	{name: "only a plugin", cluster: "server: api.invalid", user: "exec: {command: x}", err: "no credential plugins"},
	{name: "no server", user: "token: t", err: "has no server"},
	{name: "a missing CA file", cluster: "server: api.invalid, certificate-authority: gone", err: "gone"},
	{name: "a bad certificate", cluster: "server: api.invalid", user: "client-certificate-data: eA==", err: "certificate"},
	{name: "bad YAML", cluster: "[", err: "yaml"},
}

func TestAKubeconfigGivesItsCurrentContextOrSaysWhatIsWrong(t *testing.T) {
	for _, c := range kubeconfigs {
		got, err := parseKubeconfig(kubeconfigWith(c.cluster, c.user), c.master, files.ReadFile)
		if c.err != "" {
			expectError(t, err, c.err)
		} else if err != nil || got.server != c.server || got.token != c.token {
			t.Errorf("%s: got %+v, %v", c.name, got, err)
		}
	}
}

func TestAPodUsesItsServiceAccount(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "2001:db8::1")
	t.Setenv("KUBERNETES_SERVICE_PORT", "")
	for master, server := range map[string]string{"": "https://[2001:db8::1]:443", "api.invalid:6443": "https://api.invalid:6443"} {
		if got, err := podAccess(master, files.ReadFile); err != nil || got.server != server || got.token != "from-file" || got.tls.RootCAs == nil {
			t.Errorf("with --master=%s: got %+v, %v", master, got, err)
		}
	}
	_, err := podAccess("", fstest.MapFS{}.ReadFile)
	expectError(t, err, fs.ErrNotExist.Error())
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	_, err = podAccess("", files.ReadFile)
	expectError(t, err, "pass --master or --kubeconfig")
}

// Whatever a kubeconfig holds, --master decides where the credentials are sent.
func FuzzKubeconfig(f *testing.F) {
	for _, c := range kubeconfigs {
		f.Add(kubeconfigWith(c.cluster, c.user))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		own, err := parseKubeconfig(content, "", files.ReadFile)
		if err == nil && !strings.Contains(own.server, "://") {
			t.Errorf("the server %q has no scheme", own.server)
		}
		const master = "https://master.invalid"
		got, masterErr := parseKubeconfig(content, master, files.ReadFile)
		if masterErr == nil && got.server != master || err == nil && masterErr != nil {
			t.Errorf("with --master: got %+v, %v", got, masterErr)
		}
	})
}
