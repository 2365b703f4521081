//go:build integration

package conformance

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// Switchyard decides a conflict by a rule. With kube-proxy, either claim may win.
func testConflicts(t *testing.T) {
	s := newStage(t)
	events := s.watchEvents()
	s.start(clusterCIDR)

	// The names sort against the ages, and the ClusterIP's owner is the younger.
	owner := objects.NewService("owner")
	older, squatter := objects.NewService("z-older").External().NodePort(), objects.NewService("squatter")
	squatter.Spec.ExternalIPs = owner.IP(objects.ClusterIP).Strings()
	s.put(older.BackedBy(s.a1)...)
	s.put(squatter.BackedBy(s.a2)...)
	s.sync()
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second))) // creation times are whole seconds

	younger := objects.NewService("a-younger", tcpPort, udpPort)
	younger.Spec.ExternalIPs = older.Spec.ExternalIPs
	if !hasAPIServer() { // which never gives a NodePort out twice
		younger.NodePort().Spec.Ports[0].NodePort = older.Spec.Ports[0].NodePort
		s.wantOutside("the older Service keeps its NodePort", older, objects.NodePort, harness.Reaches(s.a1))
	}
	s.put(younger.BackedBy(s.b1)...)
	s.put(owner.BackedBy(s.b2)...)
	s.sync()
	contested := s.targets(older, objects.ExternalIP)
	s.want("the older Service wins", s.client, onPurpose(harness.Reaches(s.a1), harness.ReachesAny(s.a1, s.b1)), contested...)
	s.wantInside("a ClusterIP beats an external IP", owner, onPurpose(harness.Reaches(s.b2), harness.ReachesAny(s.a2, s.b2)))
	s.wantInside("a loser keeps its ClusterIP", younger, harness.Reaches(s.b1))
	s.wantInside("a loser keeps its ClusterIP", squatter, harness.Reaches(s.a2))
	for _, ip := range older.IP(objects.ExternalIP) {
		s.want("another protocol is no conflict", s.client, harness.Reaches(s.b1), lab.UDP.To(ip, objects.ServicePort))
	}
	s.verify()
	for _, loser := range []string{younger.Name, squatter.Name} {
		onPurpose(events.want, events.wantNo)(warningOn(loser))
	}

	s.Delete(older)
	s.AwaitSync()
	s.want("the loser takes over", s.client, harness.Reaches(s.b1), contested...)
	s.verify()
}

// kube-proxy writes no translation for a Service without endpoints. In iptables mode
// that gives the address to the other Service, whatever the first one's source ranges.
func testConflictsWithoutEndpoints(t *testing.T) {
	s := newStage(t)
	// Among Services of one age, the first by name counts as the oldest.
	older, younger := objects.NewService("a-older").External(), objects.NewService("b-younger")
	younger.Spec.ExternalIPs = older.Spec.ExternalIPs
	guarded, open := objects.NewService("c-guarded").LoadBalancer(s.client.IP.Alone().Strings()...), objects.NewService("d-open")
	open.Spec.ExternalIPs = guarded.IP(objects.LoadBalancerIP).Strings()
	s.put(slices.Concat(older.BackedBy(s.a1), younger.BackedBy(s.b1), guarded.BackedBy(s.a1), open.BackedBy(s.b1))...)
	s.start(clusterCIDR)

	s.put(slices.Concat(older.Backed(unready(s.a1)), guarded.Backed())...)
	s.sync()
	s.wantOutside("the Service with endpoints serves", older, objects.ExternalIP, harness.Reaches(s.b1))
	s.wantOutside("an open Service does not replace one with source ranges", guarded, objects.LoadBalancerIP, onPurpose(harness.Refused, harness.Reaches(s.b1)))
	s.verify()

	s.put(older.BackedBy(s.a1)...)
	s.sync()
	s.wantOutside("the older Service takes it back", older, objects.ExternalIP, onPurpose(harness.Reaches(s.a1), harness.ReachesAny(s.a1, s.b1)))
	s.verify()
}

func testClaimOnTheAPIServer(t *testing.T) {
	s := newStage(t)
	events := s.watchEvents()
	s.start(clusterCIDR)
	address := s.API.Host.Addr(apiserver.Port)
	claim := objects.NewService("claim", objects.Port(lab.TCP, apiserver.Port, objects.PodPort))
	claim.Spec.ExternalIPs = []string{address.Addr().String()}
	s.Apply(claim.Slices("main", ready(s.a1))...)
	s.AwaitSync()
	s.Apply(claim)
	s.want("the ClusterIP works", s.caller.Host, harness.Reaches(s.a1), claim.Target(lab.IPv4))
	s.verify()

	onPurpose(func() {
		events.want(warningOn(claim.Name))
		// Only a TLS server answers plain HTTP like this.
		if response, err := s.node.Request(t.Context(), http.MethodGet, "http://"+address.String()); err != nil || response.Status != http.StatusBadRequest {
			t.Errorf("the API server, from the node: got %d, %v", response.Status, err)
		}
	}, func() {
		s.Expect(s.node.Host, lab.Target{Protocol: lab.TCP, Address: address}, harness.Reaches(s.a1))
	})()
}

// An agent whose own rules took its stream away could never be told otherwise.
func testClaimOnAReplica(t *testing.T) {
	s := newStage(t)
	replica := s.ControlPlanes[0].Host
	claim := objects.NewService("claim", objects.Port(lab.TCP, proxy.GRPCPort, objects.PodPort))
	claim.Spec.ExternalIPs = []string{replica.IP[lab.IPv4].String()}
	s.put(claim.BackedBy(s.a1)...)
	s.wantInside("the ClusterIP works", claim, harness.Reaches(s.a1))
	s.start(clusterCIDR)
	s.verify()

	s.must(s.proxy.Restart()) // so that it needs a new connection
	s.AwaitSync()
}
