//go:build integration

package node

import (
	"net/http"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestExternalIPsOnTheClustersOwnMachinesCutNobodyOff(t *testing.T) {
	const daemonPort = 2222
	s := newStageOn(t, options.Source)
	other, replica := s.AddNode("other"), s.ControlPlanes[0]
	s.must(other.Serve(daemonPort))
	greedy := objects.NewService("greedy", tcpPort,
		objects.Port(lab.TCP, proxy.GRPCPort, objects.PodPort), objects.Port(lab.TCP, apiserver.Port, objects.PodPort))
	machines := []*lab.Host{other.Host, replica.Host}
	if s.API != nil {
		machines = append(machines, s.API.Host)
	}
	for _, machine := range machines {
		greedy.Spec.ExternalIPs = append(greedy.Spec.ExternalIPs, machine.IP.Strings()...)
	}
	s.Apply(greedy.BackedBy(s.a)...)
	agents := []*lab.Process{s.launch(s.Mode, other), s.start()}

	checks := slices.Concat(
		tcpAt(s.client, other.IP, objects.ServicePort, harness.Reaches(s.a)),
		tcpAt(s.client, other.IP, daemonPort, harness.ReachesHost(other.Host)))
	for _, from := range []*lab.Host{s.node.Host, s.caller.Host, other.Host} {
		checks = append(checks, tcpAt(from, other.IP, daemonPort, harness.ReachesHost(other.Host))...)
		for _, machine := range machines {
			checks = append(checks, tcpAt(from, machine.IP, objects.ServicePort, harness.Reaches(s.a))...)
		}
	}
	s.ExpectAll(checks...)
	for _, agent := range agents {
		_, err := agent.Host.GetOK(t.Context(), replica.URL+"/readyz")
		s.must(err)
		if s.API != nil { // only a TLS server answers plain HTTP like this
			response, err := agent.Host.Request(t.Context(), http.MethodGet, "http://"+s.API.Host.Addr(apiserver.Port).String())
			if err != nil || response.Status != http.StatusBadRequest {
				t.Errorf("the API server, from %s: %d, %v", agent.Host, response.Status, err)
			}
		}
		s.must(agent.Restart()) // so that it needs a new connection, through its own rules
	}
	s.AwaitSync()
}

func TestEveryNodeAgreesOnAConflictWhateverItSawFirst(t *testing.T) {
	s := newStage(t)
	late := s.AddNode("late")
	first, second, owner := objects.NewService("first").External().NodePort(), objects.NewService("second"), objects.NewService("owner")
	second.Spec.ExternalIPs = slices.Concat(first.Spec.ExternalIPs, owner.IP(objects.ClusterIP).Strings())
	expect := func(address lab.Addrs, winner *lab.Pod) {
		t.Helper()
		s.ExpectAll(slices.Concat(
			tcpAt(s.caller.Host, address, objects.ServicePort, harness.Reaches(winner)),
			tcpAt(late.Host, address, objects.ServicePort, harness.Reaches(winner)))...)
	}
	external, cluster := first.IP(objects.ExternalIP), owner.IP(objects.ClusterIP)
	s.start()
	for _, step := range [][]objects.Object{first.BackedBy(s.a), second.BackedBy(s.b), owner.BackedBy(s.a)} {
		s.Apply(step...)
		s.AwaitSync()
	}
	s.launch(s.Mode, late)
	expect(external, s.a)
	expect(cluster, s.a)

	// A frontend passes from one Service to another with no gap.
	traffic := load{s, map[lab.Target]*lab.Traffic{}}
	for _, ip := range slices.Concat(external[:], cluster[:]) {
		target := lab.TCP.To(ip, objects.ServicePort)
		traffic.traffic[target] = s.caller.StartTraffic(target, loadInterval())
	}
	s.Delete(first, owner)
	expect(external, s.b)
	expect(cluster, s.b)
	s.Apply(owner)
	expect(cluster, s.a)
	traffic.finish()
}
