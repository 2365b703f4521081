//go:build integration

package deploy

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// helpLine is a flag in kube-proxy's --help, with its type if it takes a value.
var helpLine = regexp.MustCompile(`(?m)^  (?:-\w,|   ) --([\w-]+)(?: (\S+))?`)

// The values that flags are given: by name, or else by type. None is a default.
var (
	valuesByName = map[string]string{
		"bind-address": "192.0.2.7", "cluster-cidr": "10.1.0.0/16,fd00:1::/48", "detect-local-mode": "NodeCIDR", "proxy-mode": "iptables",
		"healthz-bind-address": "192.0.2.7:1256", "metrics-bind-address": "0.0.0.0:1249", "logging-format": "text", "v": "3", "vmodule": "proxier=4",
		"feature-gates": "LoggingAlphaOptions=true", "kube-api-content-type": "application/json", "master": "https://192.0.2.1",
		"show-hidden-metrics-for-version": "", "config": "", "cleanup": "false", "init-only": "false", "help": "false", "version": "false",
	}
	valuesByType = map[string]string{"": "true", "string": "word", "strings": "10.2.0.0/16,fd00:2::/48", "int32": "7", "float32": "7", "duration": "7s", "quantity": "0"}
)

func programs(t *testing.T) (kubeProxy, agent string) {
	kubeProxy, err := lab.FindKubernetesProgram("kube-proxy")
	harness.Must(t, err)
	agent, err = lab.FindSwitchyardProgram("switchyard-agent")
	harness.Must(t, err)
	return kubeProxy, agent
}

// written returns the file that a program writes for some flags.
func written(t *testing.T, program string, flags ...string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.yaml")
	mustRun(t, program, append(flags, "--write-config-to="+path)...)
	return path
}

// meaning returns the settings in a file that have an effect on the agent in its mode.
func meaning(t *testing.T, path string) (c kubeproxy.KubeProxyConfiguration) {
	harness.Must(t, yaml.UnmarshalStrict([]byte(read(t, path)), &c))
	var none kubeproxy.KubeProxyConfiguration
	none.ClientConnection.Kubeconfig, none.Logging.Format, none.Logging.Verbosity = c.ClientConnection.Kubeconfig, c.Logging.Format, c.Logging.Verbosity
	c.ClientConnection, c.Logging, c.FeatureGates, c.ConfigSyncPeriod = none.ClientConnection, none.Logging, nil, none.ConfigSyncPeriod
	if c.Mode != "ipvs" {
		c.IPVS.SyncPeriod, c.IPVS.MinSyncPeriod = none.IPVS.SyncPeriod, none.IPVS.MinSyncPeriod
	}
	if c.Mode != "iptables" {
		c.IPTables.SyncPeriod, c.IPTables.MinSyncPeriod = none.IPTables.SyncPeriod, none.IPTables.MinSyncPeriod
	}
	if c.Mode == "nftables" {
		c.IPTables.MasqueradeAll = false
	} else {
		c.NFTables = none.NFTables
	}
	return c
}

func TestEveryKubeProxyFlagMeansTheSame(t *testing.T) {
	kubeProxy, agent := programs(t)
	var flags []string
	for _, match := range helpLine.FindAllStringSubmatch(mustRun(t, kubeProxy, "--help"), -1) {
		name := match[1]
		value, known := valuesByName[name]
		if !known {
			if value, known = valuesByType[match[2]]; !known {
				t.Fatalf("no value is known for %s", match[0])
			}
		}
		flags = append(flags, "--"+name+"="+value)
	}
	if len(flags) < 50 {
		t.Fatalf("found only %v in kube-proxy's help", flags)
	}
	for _, mode := range []string{"iptables", "ipvs", "nftables"} {
		flags := append(flags, "--proxy-mode="+mode)
		theirs := written(t, kubeProxy, flags...)
		for how, ours := range map[string]string{"flags": written(t, agent, flags...), "file": written(t, agent, "--config="+theirs)} {
			if diff := cmp.Diff(meaning(t, theirs), meaning(t, ours)); diff != "" {
				t.Errorf("in %s mode, by %s (-kube-proxy +agent):\n%s", mode, how, diff)
			}
		}
	}
}

func TestKubeProxysOwnFileGivesNoWarning(t *testing.T) {
	kubeProxy, agent := programs(t)
	if output := mustRun(t, agent, "--config="+written(t, kubeProxy), "--write-config-to="+os.DevNull); output != "" {
		t.Error(output)
	}
}

func TestInitOnlySetsSysctlsAndNoRules(t *testing.T) {
	_, agent := programs(t)
	for addresses, routeLocalnet := range map[string]string{"": "1", "primary": "0", "primary,localhost": "1", "10.0.0.0/8": "0"} {
		host, err := netns.New()
		harness.Must(t, err)
		defer host.Close()
		_, err = host.Run(agent, "--init-only", "--nodeport-addresses="+addresses, "--conntrack-max-per-core=0", "--conntrack-udp-timeout=77s")
		harness.Must(t, err)
		got, err := host.Run("cat", "/proc/sys/net/ipv4/conf/all/route_localnet", "/proc/sys/net/netfilter/nf_conntrack_udp_timeout")
		harness.Must(t, err)
		rules, err := host.Run("iptables-save")
		harness.Must(t, err)
		if want := routeLocalnet + "\n77\n"; got != want || strings.Contains(rules, "SWY") {
			t.Errorf("with NodePorts on %q the sysctls are %q, want %q; the rules are %q", addresses, got, want, rules)
		}
	}
}

func TestAgentFollowsItsFile(t *testing.T) {
	c := harness.New(t, harness.Options{Source: harness.Manifests})
	node := c.AddNode("node")
	client, server, web := c.AddPod(node, "client"), c.AddPod(node, "server"), objects.NewService("web")
	c.Apply(web.BackedBy(server)...)
	path := filepath.Join(node.Dir, "config.conf")
	write := func(fields string) {
		const head = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\nconntrack: {maxPerCore: 0}\nenableProfiling: true\n"
		harness.Must(t, os.WriteFile(path+".new", []byte(head+fields), 0o644))
		harness.Must(t, os.Rename(path+".new", path))
	}
	write("oomScoreAdj: 123")
	agent := c.StartProxy(node, "--config="+path)
	c.Expect(client.Host, web.Target(lab.IPv4), harness.Reaches(server).Kept())
	for page, want := range map[string]string{"/configz": `"oomScoreAdj":123`, "/debug/pprof/": "goroutine", "/proxyMode": "iptables"} {
		if body, err := node.GetOK(t.Context(), "http://127.0.0.1:10249"+page); err != nil || !strings.Contains(body, want) {
			t.Errorf("%s lacks %s: %v %s", page, want, err, body)
		}
	}
	if score := read(t, filepath.Join("/proc", strconv.Itoa(agent.PID()), "oom_score_adj")); score != "123\n" {
		t.Errorf("the OOM score is %s", score)
	}

	awaitLog := func(text string) {
		harness.Eventually(t, func() error {
			if !strings.Contains(agent.Log(), text) {
				return fmt.Errorf("the agent has not logged %q", text)
			}
			return nil
		})
	}
	write("mode: userspace")
	awaitLog("carrying on with the old one")
	c.AwaitSync()
	write("iptables: {masqueradeAll: true}")
	awaitLog("exiting to be restarted")
	harness.Must(t, agent.Restart())
	c.Expect(client.Host, web.Target(lab.IPv4), harness.Reaches(server).MasqueradedBy(node))
}
