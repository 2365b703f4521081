//go:build integration && long

package node

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestAnUpgradeFromTheReleaseLosesNoConnectionAndKeepsAffinity(t *testing.T) {
	released := os.Getenv("SWITCHYARD_RELEASED_AGENT")
	if released == "" {
		t.Fatal("SWITCHYARD_RELEASED_AGENT must name the released agent; make test-full builds it")
	}
	s := newStage(t)
	pods := []*lab.Pod{s.a, s.b}
	for i := range 16 {
		pods = append(pods, s.AddPod(s.node, fmt.Sprint("pod-", i)))
	}
	// Each of these has a layout of its own in the release.
	large := objects.NewService("large", tcpPort, udpPort).NodePort()
	guarded := objects.NewService("guarded").LoadBalancer(s.client.IP.Alone().Strings()...)
	pinned := objects.NewService("pinned", tcpPort, udpPort).NodePort().Affinity(600)
	for _, service := range []*objects.Service{pinned, large, guarded} {
		s.Apply(service.BackedBy(pods...)...)
	}
	_, err := s.node.UseIPTables(map[bool]lab.Variant{false: lab.NFT, true: lab.Legacy}[s.Mode == proxy.IPTablesLegacy])
	s.must(err)
	command := s.agentCommand("--proxy-mode="+s.Mode.ProxyMode(), "--insecure", "--hostname-override="+s.node.Name,
		"--control-plane="+s.ControlPlanes[0].Address, "--cluster-cidr="+lab.PodRange.String())
	old, err := s.node.Start(s.node.Command(released, command.Args[1:]...))
	s.must(err)
	s.expect(large, harness.Reaches(pods...))
	s.expect(guarded, harness.Reaches(pods...))

	spread, kept := s.startLoad(large), s.startLoad(pinned)
	for _, check := range s.checks(s.client, guarded, objects.LoadBalancerIP, harness.Want{}) {
		spread.traffic[check.To] = check.From.StartTraffic(check.To, loadInterval())
	}
	answered := func(result lab.Result) bool { return result.Server != "" }
	kept.await(20, answered)
	s.must(old.Stop())
	s.start()
	kept.await(50, answered)
	spread.finish()
	kept.finish()
	for target, traffic := range kept.traffic {
		if tally := traffic.Tally(); len(tally.Reached) != 1 {
			t.Errorf("with affinity, %s reached %s", target, tally)
		}
	}
	for _, check := range s.checks(s.caller.Host, guarded, objects.LoadBalancerIP, harness.Want{}) {
		if result := check.From.Probe(check.To, time.Second); answered(result) {
			t.Errorf("a source outside the ranges %s", result)
		}
	}
}
