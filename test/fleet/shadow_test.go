//go:build integration

package fleet

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// shadow starts a node's shadow agent on one replica, and returns once it has a view.
func (s stage) shadow(node *lab.Node, replica int) *lab.Process {
	s.t.Helper()
	agent, err := proxy.StartAgent(node, proxy.NFTables, s.ControlPlanes[replica:replica+1], "--shadow")
	harness.Must(s.t, err)
	harness.Inspect(s.t, s.ControlPlanes[replica].Address).AwaitState(node.Name, pb.NodeState_NODE_STATE_SHADOW)
	return agent
}

// startKubeProxy returns once it has its rules.
func (s stage) startKubeProxy(node *lab.Node, mode proxy.Mode) *lab.Process {
	s.t.Helper()
	kubeProxy := s.StartProxyAs(harness.KubeProxy, mode, node)
	s.AwaitSync(node)
	return kubeProxy
}

// awaitAnswer repeats a command on the first replica until it has this outcome.
func (s stage) awaitAnswer(args []string, status int, phrases ...string) (last outcome) {
	s.t.Helper()
	harness.Eventually(s.t, func() error {
		last = s.ask(0, args...)
		return last.check(status, phrases...)
	})
	return last
}

func TestDiffNamesASharedCauseOnceFromAnyReplica(t *testing.T) {
	t.Parallel()
	s, web := newStage(t, harness.APIServer, 2), objects.NewService("web").Families(lab.IPv4)
	s.ask(0, "diff").want(noReply, "no node has both an agent and kube-proxy")
	a, b := s.AddNode("node-a"), s.AddNode("node-b")
	one, two := s.AddPod(a, "one"), s.AddPod(b, "two")
	s.Apply(web.BackedBy(one)...)
	kubeProxies := []*lab.Process{s.startKubeProxy(a, proxy.NFTables), s.startKubeProxy(b, proxy.NFTables)}
	s.shadow(a, 0)
	farShadow := s.shadow(b, 1)
	s.awaitAnswer([]string{"diff"}, well, "No real difference: 2 nodes asked")
	s.ask(1, "diff", "--sample=1").want(well, "1 of 2 nodes asked")
	s.ask(0, "diff", "node-c").want(noReply, `there is no node "node-c"`)
	s.ask(0, "diff", "--max-lag=1h").want(noReply, "--max-lag is 1h0m0s")

	for _, kubeProxy := range kubeProxies {
		harness.Must(t, kubeProxy.Freeze())
	}
	s.Apply(web.BackedBy(one, two)...)
	line := fmt.Sprintf("differs default/web only Switchyard sends to %s (at %s:80/tcp)", two.Addr(objects.PodPort), web.Spec.ClusterIP)
	s.awaitAnswer([]string{"diff", "--max-lag=1s"}, badNews, "The proxies differ", line+" [node-a, node-b]")
	result := decode(t, s.ask(0, "diff", "--max-lag=1s", "-o", "json").want(badNews).stdout, &pb.Survey{})
	if len(result.GetFindings()) != 1 || result.GetFindings()[0].GetNodeCount() != 2 {
		t.Errorf("want one finding for both nodes, and got %v", result)
	}

	// A question that is lost with its stream is asked again, of the agent's next replica.
	asked := make(chan outcome)
	go func() { asked <- s.ask(0, "diff", "node-b", "--max-lag=8s") }()
	time.Sleep(2 * time.Second)
	harness.Must(t, farShadow.Kill())
	farShadow = s.shadow(b, 0)
	(<-asked).want(badNews, line+" [node-b]")

	harness.Must(t, farShadow.Kill())
	s.awaitAnswer([]string{"diff", "node-b"}, noReply, "Cannot tell", "no agent can be asked")
	s.ask(0, "diff", "node-a", "node-b", "--max-lag=1s").want(badNews, line+" [node-a]", "cannot tell")
	harness.Must(t, kubeProxies[0].Thaw())
	s.ask(0, "diff").want(noReply, "Cannot tell: 2 nodes asked", "[node-b]")
	s.ask(0, "diff", "--sample=1").want(well, "1 of 2 nodes asked")
}

func TestAShadowIsNeverInSyncAndHoldsUpNoWait(t *testing.T) {
	t.Parallel()
	s, web := newStage(t, harness.APIServer, 2), objects.NewService("web")
	a, b := s.AddNode("node-a"), s.AddNode("node-b")
	s.Apply(web.BackedBy(s.AddPod(a, "one"))...)
	kubeProxy := s.startKubeProxy(a, proxy.NFTables)
	s.startKubeProxy(b, proxy.NFTables)
	near, far := s.shadow(a, 0), s.shadow(b, 1)
	s.awaitAnswer([]string{"status", "--all"}, well, "0 in sync", "2 shadow", "Migration: 0 of 2 nodes moved, 0 moving, 2 on kube-proxy")
	s.ask(0, "status", "node-a", "--wait=1s").want(badNews)
	s.ask(0, "wait", "service/web").want(badNews, "all agents are shadows")
	s.awaitAnswer([]string{"explain", "service/web", "--node=node-b"}, badNews, "Served by: kube-proxy", "its agent is a shadow")

	harness.Must(t, near.Stop())
	s.join(a, proxy.NFTables, 0)
	s.awaitAnswer([]string{"status", "--all"}, well, "0 of 2 nodes moved, 1 moving, 1 on kube-proxy", "Switchyard, beside kube-proxy")
	harness.Must(t, kubeProxy.Kill())
	s.awaitAnswer([]string{"status"}, well, "1 in sync", "1 of 2 nodes moved, 0 moving, 1 on kube-proxy")

	harness.Must(t, far.Freeze())
	s.Apply(web.BackedBy(s.AddPod(b, "two"))...)
	s.ask(0, "wait", "service/web", "--timeout=5m").want(well, "is live on 1 node")
}

func TestCheckNamesWhatWouldGoWrongOnAHost(t *testing.T) {
	t.Parallel()
	s, web := newStage(t, harness.APIServer, 2), objects.NewService("web").LoadBalancer().ExternalLocal()
	node, root := s.AddNode("node-a"), t.TempDir()
	s.Apply(web.BackedBy(s.AddPod(node, "one"))...)
	node.Env = append(node.Env, "SWITCHYARD_HOST_ROOT="+root)
	write := func(path, content string) {
		path = filepath.Join(root, path)
		harness.Must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)))
	}
	onNode := func(script string) {
		_, err := node.Run("sh", "-ec", script)
		harness.Must(t, err)
	}
	check := []string{"check", "node-a"}

	harness.Must(t, os.MkdirAll(filepath.Join(root, "usr/sbin"), 0o755))
	onNode("cp $(command -v nft) " + root + "/usr/sbin/")
	printed, err := node.Run("nft", "--version")
	harness.Must(t, err)
	kubeProxy := s.startKubeProxy(node, proxy.IPTablesNFT)
	both := "--control-plane=" + s.ControlPlanes[0].Address + "," + s.ControlPlanes[1].Address
	shadow, err := proxy.StartAgent(node, proxy.NFTables, nil, "--shadow", both)
	harness.Must(t, err)
	s.awaitAnswer(check, well, "No problem found", "can run iptables", "the agent's mode is nftables", "the host has nft "+strings.Fields(printed)[1][1:]).without("problem  ")

	write("usr/sbin/nft", "\x7fELF\x000.9.8\x00")
	write("etc/cni/net.d/10-pods.conflist", `{"plugins": [{"type": "portmap", "externalSetMarkChain": "KUBE-MARK-MASQ"}]}`)
	onNode("iptables -P FORWARD DROP; nft add table ip calico; nft add table ip kube-proxy")
	t.Log(s.ask(0, check...).want(badNews, "Not ready to switch",
		"problem nft the host has nft 0.9.8", "problem mark-chain", "in /etc/cni/net.d/10-pods.conflist",
		"problem forward-policy the FORWARD policy is DROP", "problem calico with nftablesMode: Auto"))
	s.ask(0, append(check, "--ignore=nft,mark-chain,calico")...).want(badNews, "warning nft", "problem forward-policy")
	s.ask(0, append(check, "--ignore=nft,mark-chain,calico,forward-policy")...).want(well, "warning forward-policy")
	s.ask(0, append(check, "--ignore=weather")...).want(noReply, `--ignore has "weather"`)

	harness.Must(t, os.RemoveAll(filepath.Join(root, "etc")))
	onNode("iptables -t nat -N CNI-DN-1; iptables -t nat -A CNI-DN-1 -j KUBE-MARK-MASQ")
	s.ask(0, check...).want(badNews, "problem mark-chain", "in IPv4, iptables-nft").without("problem  ports", "problem  replicas", "problem  leftovers")

	// An agent that has run leaves its rules, and third programs take the ports.
	harness.Must(t, shadow.Stop())
	harness.Must(t, s.join(node, proxy.NFTables, 0).Stop())
	harness.Must(t, kubeProxy.Kill())
	for _, port := range []uint16{proxy.HealthPort, uint16(web.Spec.HealthCheckNodePort)} {
		harness.Must(t, node.ServeAt(lab.TCP, netip.AddrPortFrom(netip.IPv4Unspecified(), port)))
	}
	_, err = lab.Cut(node.Host, s.ControlPlanes[1].Host)
	harness.Must(t, errors.Join(err, shadow.Restart()))
	s.awaitAnswer(check, badNews, "problem leftovers", "another program has the health port",
		fmt.Sprintf("another program has port %d, the health-check node port of default/web", web.Spec.HealthCheckNodePort),
		"the replica at "+s.ControlPlanes[1].Address+" cannot be reached")
}
