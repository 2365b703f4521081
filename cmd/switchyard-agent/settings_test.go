package main

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/switchyard-proxy/switchyard/dataplane"
)

const head = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"

// resolve reads a command line, and a file unless that is empty.
func resolve(t *testing.T, line, file string) (settings, error) {
	t.Helper()
	args := strings.Fields("--hostname-override=Node-1 " + line)
	if file != "" {
		path := filepath.Join(t.TempDir(), "config.conf")
		if err := os.WriteFile(path, []byte(file), 0o644); err != nil {
			t.Fatal(err)
		}
		args = append(args, "--config="+path)
	}
	o, flags := newOptions(), pflag.NewFlagSet("", pflag.ContinueOnError)
	o.addTo(flags)
	if err := flags.Parse(args); err != nil {
		return settings{}, err
	}
	return o.resolve(o.readFileOrPipe(t.Context()))
}

func mustResolve(t *testing.T, line, file string) settings {
	t.Helper()
	s, err := resolve(t, line, file)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestTheCommandHasTheDefaultsOfTheLibrary(t *testing.T) {
	got, want := mustResolve(t, "", "").agent, dataplane.DefaultConfig()
	want.Node, want.NodeIP = got.Node, got.NodeIP
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestKubeadmsFileMeansTheDefaults(t *testing.T) {
	content, err := os.ReadFile("testdata/kubeadm.yaml")
	if err != nil {
		t.Fatal(err)
	}
	file, want := string(content), mustResolve(t, "--kubeconfig=/var/lib/kube-proxy/kubeconfig.conf", "").agent
	for form, text := range map[string]string{
		"as written":        file,
		"saved on Windows":  "\ufeff" + strings.ReplaceAll(file, "\n", "\r\n"),
		"among other kinds": "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n---\n" + file + "---\n",
	} {
		if s := mustResolve(t, "", text); !reflect.DeepEqual(s.agent, want) || len(s.warnings) > 0 {
			t.Errorf("%s: got %+v with warnings %q, want %+v", form, s.agent, s.warnings, want)
		}
	}
}

func TestSettingsReachTheAgent(t *testing.T) {
	for _, c := range []struct {
		line, file string
		holds      func(dataplane.Config) bool
	}{
		{"", head + "hostnameOverride: other", func(a dataplane.Config) bool { return a.Node == "node-1" }},
		{"--masquerade-all", head, func(a dataplane.Config) bool { return !a.MasqueradeAll }},
		{"--proxy-mode=nftables --masquerade-all", "", func(a dataplane.Config) bool { return a.MasqueradeAll }},
		{"", head + "mode: nftables\niptables: {masqueradeAll: true}\nnftables: {masqueradeBit: 0}", func(a dataplane.Config) bool { return !a.MasqueradeAll && a.MasqueradeBit == 0 }},
		{"", head + "bindAddress: '::'", func(a dataplane.Config) bool {
			return a.HealthzAddress == "[::]:10256" && a.MetricsAddress == "[::1]:10249"
		}},
		{"--metrics-bind-address=0.0.0.0 --healthz-port=0", "", func(a dataplane.Config) bool { return a.MetricsAddress == "0.0.0.0:10249" && a.HealthzAddress == "" }},
		{"--cluster-cidr=010.1.2.3/16", "", func(a dataplane.Config) bool { return a.ClusterCIDRs[0].String() == "10.1.0.0/16" }},
		{"--nodeport-addresses=localhost", "", func(a dataplane.Config) bool { return fmt.Sprint(a.NodePortCIDRs) == "[127.0.0.0/8 ::1/128]" }},
		{"--nodeport-addresses=primary", "", func(a dataplane.Config) bool { return a.NodePortsOnPrimary && len(a.NodePortCIDRs) == 0 }},
		{"--cleanup-iptables", "", func(a dataplane.Config) bool { return a.Task == dataplane.Cleanup }},
		{"--init_only", "", func(a dataplane.Config) bool { return a.Task == dataplane.InitOnly }},
	} {
		if s := mustResolve(t, c.line, c.file); !c.holds(s.agent) {
			t.Errorf("%q with the file %q gives %+v", c.line, c.file, s.agent)
		}
	}
}

func TestTheVariableIsTheDefaultOfAwaitKubeProxy(t *testing.T) {
	for _, c := range []struct {
		variable, line string
		want           bool
	}{
		{"", "--cleanup", false},
		{"", "--cleanup --await-kube-proxy", true},
		{"true", "--cleanup", true},
		{"true", "--cleanup --await-kube-proxy=false", false},
		{"true", "", false},
	} {
		t.Setenv(awaitVariable, c.variable)
		if got := mustResolve(t, c.line, head).agent.AwaitKubeProxy; got != c.want {
			t.Errorf("%q with the variable %q gives %t", c.line, c.variable, got)
		}
	}
	t.Setenv(awaitVariable, "please")
	if _, err := resolve(t, "--cleanup", ""); err == nil || !strings.Contains(err.Error(), awaitVariable) {
		t.Errorf("got %v, want an error that names the variable", err)
	}
}

func TestABadFileDoesNotStopTheCleanup(t *testing.T) {
	for _, file := range []string{head + "clusterCIDR: 10.244.0.0", head + "mode: userspace", "{"} {
		s := mustResolve(t, "--cleanup --await-kube-proxy", file)
		if s.agent.Task != dataplane.Cleanup || !s.agent.AwaitKubeProxy || len(s.warnings) != 1 || !strings.Contains(s.warnings[0], "config.conf") {
			t.Errorf("the file %q gives the task %v and the warnings %q", file, s.agent.Task, s.warnings)
		}
	}
}

func TestWhatIsIgnoredGetsOneWarning(t *testing.T) {
	for _, c := range []struct{ line, file, want string }{
		{"--kube-api-qps=9 --feature-gates=Some=true", "", "--kube-api-qps, the feature gate Some=true"},
		{"", head + "portRange: 1-2", "portRange"},
		{"", head + "clusterCidr: 10.0.0.0/8", `unknown field "clusterCidr"`},
		{"", head + "mode: ipvs\nmode: nftables", `"mode" already set`},
		{"--proxy-mode=ipvs", head, "--proxy-mode=ipvs is ignored"},
		{"--master=https://192.0.2.1", head + "clientConnection: {kubeconfig: /nowhere}", "There is no /nowhere"},
	} {
		if s := mustResolve(t, c.line, c.file); len(s.warnings) != 1 || !strings.Contains(s.warnings[0], c.want) {
			t.Errorf("%q with the file %q warns %q, want one with %q", c.line, c.file, s.warnings, c.want)
		}
	}
}

func TestWhatIsInvalidIsNamed(t *testing.T) {
	for _, c := range []struct{ line, file, want string }{
		{"--proxy-mode=userspace", "", "--proxy-mode"},
		{"--cluster-cidr=10.0.0.0", "", "--cluster-cidr"},
		{"--cluster-cidr=10.0.0.0/8,11.0.0.0/8", "", "--cluster-cidr"},
		{"--bind-address=node", "", "--bind-address"},
		{"--metrics-bind-address=0.0.0.0:99999", "", "--metrics-bind-address"},
		{"--status-bind-address=10282", "", "--status-bind-address"},
		{"--oom-score-adj=1001", "", "--oom-score-adj"},
		{"--kube-api-qps=fast", "", "--kube-api-qps"},
		{"--cleanup --init-only", "", "cannot go together"},
		{"--await-kube-proxy", "", "needs --cleanup"},
		{"", head + "iptables: {masqueradeBit: 32}", "masquerade-bit"},
		{"", head + "iptables: {masqueradeAll: maybe}", "masqueradeAll"},
		{"", head + "iptables: {syncPeriod: soon}", "iptables.syncPeriod: "},
		{"", "kind: KubeletConfiguration", "KubeProxyConfiguration"},
		{"", head + "---\n" + head, "holds 2"},
	} {
		if _, err := resolve(t, c.line, c.file); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q with the file %q gives %v, want an error with %q", c.line, c.file, err, c.want)
		}
	}
}
