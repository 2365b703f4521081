//go:build integration

package conformance

import (
	"testing"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// The real bridge and portmap plugins share the node, and write their rules before or after the proxy.
func testCNIPlugins(t *testing.T) {
	t.Run("PluginsFirst", func(t *testing.T) { besidePlugins(t, false) })
	t.Run("ProxyFirst", func(t *testing.T) { besidePlugins(t, true) })
}

func besidePlugins(t *testing.T, proxyFirst bool) {
	t.Parallel()
	s := &stage{Cluster: harness.Shared(t, *options), t: t}
	s.node, s.remote = s.AddNode("node-a"), s.AddNode("node-b")
	s.b1 = s.AddPod(s.remote, "b1")
	s.client, s.upstream = s.AddClient("client", s.node), s.AddUpstream("upstream", s.node)
	s.returnThroughNode(s.client.IP.Alone())
	friend := s.spareAddress(s.client)
	if proxyFirst {
		s.start(clusterCIDR)
	} else {
		_, err := s.node.UseIPTables(when(options.Mode == proxy.IPTablesLegacy, lab.Legacy, lab.NFT))
		s.must(err)
	}
	server, err := s.node.AddCNIPod("server", objects.PodPort)
	s.must(err)
	ingress, err := s.node.AddCNIPod("ingress", objects.PodPort)
	s.must(err)

	near, far, local := s.service(), s.service(), s.service().ExternalLocal()
	contested, guarded := s.service(), s.service().LoadBalancer(friend.Alone().Strings()...)
	elsewhere, empty := s.service().ExternalLocal(), s.service()
	s.put(far.BackedBy(s.b1)...)
	s.put(elsewhere.BackedBy(s.b1)...)
	s.put(empty.Backed()...)
	for _, service := range []*objects.Service{near, local, contested, guarded} {
		s.put(service.BackedBy(server)...)
	}
	// portmap takes only packets for the node's own addresses.
	ports := []lab.HostPort{{Protocol: "tcp", HostPort: otherPort, ContainerPort: objects.PodPort}}
	for _, service := range []*objects.Service{contested, guarded, elsewhere, empty} {
		s.must(s.node.Hold(service.IP(objects.LoadBalancerIP).Alone()))
		for _, ip := range service.IP(objects.LoadBalancerIP).Strings() {
			ports = append(ports, lab.HostPort{Protocol: "tcp", HostIP: ip, HostPort: objects.ServicePort, ContainerPort: objects.PodPort})
		}
	}
	s.must(ingress.MapPorts(ports...))
	if proxyFirst {
		s.sync()
	} else {
		s.start(clusterCIDR)
	}

	s.want("across the bridge", ingress.Host, harness.Reaches(server).Kept(), s.targets(near, objects.ClusterIP)...)
	s.want("back to the same pod", server.Host, harness.Reaches(server), s.targets(near, objects.ClusterIP)...)
	s.want("to another node", ingress.Host, harness.Reaches(s.b1), s.targets(far, objects.ClusterIP)...)
	s.wantOutside("a NodePort", far, objects.NodePort, harness.Reaches(s.b1).MasqueradedBy(s.node))
	s.wantOutside("the Local policy", local, objects.NodePort, harness.Reaches(server).Kept())
	s.want("a host port that no Service wants", s.client, harness.Reaches(ingress).Kept(), tcpAt(s.node.IP, otherPort)...)

	// kube-proxy's nftables chains have the priority of portmap's, so the newer ones win.
	captured := nftables() && proxyFirst
	served := when(captured, onPurpose(harness.Reaches(server), harness.Reaches(ingress)), harness.Reaches(server))
	s.wantOutside("a Service comes before a host port", contested, objects.LoadBalancerIP, served)
	guardedTargets := s.targets(guarded, objects.LoadBalancerIP)
	s.want("an admitted source", s.client, served, dialledFrom(friend, guardedTargets)...)
	s.want("a host port lifts no source range", s.client, when(iptables(), onPurpose(harness.Dropped, harness.Reaches(ingress)), harness.Dropped), guardedTargets...)
	s.wantOutside("a host port serves where the policy finds no pod", elsewhere, objects.LoadBalancerIP,
		when(ipvs(), harness.Reaches(s.b1), harness.Reaches(ingress).Kept()))
	s.wantOutside("a host port serves where there is no pod at all", empty, objects.LoadBalancerIP,
		when(ipvs(), harness.Refused, harness.Reaches(ingress).Kept()))
	s.verify()
}
