//go:build integration

package fleet

import (
	"fmt"
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/trust"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestExplainProbesNameTheStepThatFails(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 2)
	here, there := s.AddNode("here"), s.AddNode("there")
	pod := s.AddPod(there, "pod")
	web, empty := objects.NewService("web").Families(lab.IPv4).NodePort().External(), objects.NewService("empty")
	closed, dns := objects.NewService("closed", objects.Port(lab.TCP, 80, 9)), objects.NewService("dns", objects.Port(lab.UDP, 53, objects.PodPort))
	for _, service := range []*objects.Service{web, closed, dns} {
		s.Apply(service.BackedBy(pod)...)
	}
	s.Apply(empty.Backed(objects.Unready(s.AddPod(there, "unready")))...)
	s.join(here, options.Mode, 1, clusterCIDR, "--repair-drift=false")
	s.join(there, options.Mode, 0, clusterCIDR, "--feature-gates=AllowServiceExternalIPs=false")
	s.await(0, empty)
	// An agent allows only so many probes, so a refusal is tried again.
	probe := func(node, subject string, status int, phrases ...string) {
		t.Helper()
		harness.Eventually(t, func() error { return s.ask(0, "explain", "--probe", "--node="+node, subject).check(status, phrases...) })
	}
	frontend, endpoint := web.Target(lab.IPv4).Address, pod.Addr(objects.PodPort)
	nodePort := web.Targets(objects.NodePort, here.IP[lab.IPv4])[0].Address

	probe("", "service/web", well, "Probe from here: every step works", "Probe from there: every step works", "from the node itself")
	probe("here", fmt.Sprint(":", nodePort.Port()), well, fmt.Sprint("ok frontend ", nodePort))
	probe("here", "service/empty", badNews, "there is no endpoint to send to")
	probe("here", "service/closed", badNews, "endpoints refuse the connection")
	probe("there", "service/dns", badNews, "only TCP can be probed")
	probe("there", "pod/unready", badNews, "sends no TCP connection to that endpoint")
	probe("there", web.Targets(objects.ExternalIP, there.IP[lab.IPv4])[0].Address.String(), badNews, "sends no TCP connection")

	firewall := func(args ...string) {
		_, err := there.Run("iptables", args...)
		harness.Must(t, err)
	}
	firewall("-P", "FORWARD", "DROP")
	probe("there", "service/web", badNews, "-P FORWARD DROP")
	firewall("-I", "FORWARD", "-j", "DROP")
	probe("there", "service/web", badNews, "the node's firewall drops what it forwards", "-j DROP")
	probe("here", "service/web", badNews, "agrees", "endpoints cannot be reached even without the Service", fmt.Sprint("failed endpoint ", endpoint))
	firewall("-I", "FORWARD", "-j", "ACCEPT")
	probe("there", "service/web", well, "every step works")

	deleteByHand(t, here, frontend, endpoint)
	probe("here", "service/web", badNews, "the endpoints answer, and the frontend does not")
	probe("there", "service/dns", badNews, "its agent makes one probe in 2s")
}

func TestAProbeNeedsARightOfItsOwn(t *testing.T) {
	t.Parallel()
	g := newGuarded(t)
	const group = "switchyard-proxy.github.io"
	reader := g.account("switchyard-inspect", trust.Audience, may(group, "fleet", "get"))
	g.account("switchyard-probe", trust.Audience, may(group, "fleet", "get"), may(group, "probes", "get"))
	probe := []string{"explain", "--probe", "--node=node-a", "-n", systemNamespace, "service/switchyard", g.kubeconfig(nil)}
	harness.Eventually(t, func() error {
		return run(t, command(t, append(probe, "--token="+reader)...)).check(noReply, `may not get "probes"`)
	})
	harness.Eventually(t, func() error {
		return run(t, command(t, probe...)).check(badNews, "No probe from node-a: it has no agent")
	})
}
