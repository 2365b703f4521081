//go:build integration && fullkernel

package ipvs

import (
	"fmt"
	"regexp"
	"testing"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

func TestConnectionsOutlastAMoveToNFTablesUntilTheTimeIsUp(t *testing.T) {
	s := newStage(t)
	fleet, outsider := harness.Inspect(t, s.ControlPlanes[0].Address), s.AddClient("outsider", s.node)
	service := objects.NewService("web").External().LoadBalancer()
	s.Apply(service.BackedBy(s.a)...)
	agent := s.start()

	var fresh []harness.Check
	lasting := map[string]*lab.Conn{}
	for _, ip := range s.node.IP {
		for from, frontends := range map[*lab.Host][]objects.Frontend{
			s.caller.Host: {objects.ClusterIP}, s.node.Host: {objects.ClusterIP}, outsider: {objects.NodePort, objects.ExternalIP, objects.LoadBalancerIP},
		} {
			for _, frontend := range frontends {
				target := service.Targets(frontend, ip)[0]
				conn, err := from.Connect(target, lab.AnswerTimeout)
				harness.Must(t, err)
				defer conn.Close()
				lasting[fmt.Sprint(from, " to ", target)] = conn
				fresh = append(fresh, harness.Check{From: from, To: target, Want: harness.Reaches(s.b)})
			}
		}
	}
	expectLasting := func(when string) {
		t.Helper()
		for name, conn := range lasting {
			if err := answeredBy(conn.Ask(lab.AnswerTimeout), s.a); err != nil {
				t.Errorf("%s, the connection from %s: %v", when, name, err)
			}
		}
	}
	restartAs := func(serving pb.Proxy, flags ...string) {
		t.Helper()
		harness.Must(t, agent.Stop())
		fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_DISCONNECTED)
		agent = s.StartProxyAs(harness.Switchyard, proxy.NFTables, s.node, append(flags, clusterCIDR)...)
		fleet.AwaitNode(s.node.Name, func(n *pb.NodeStatus) bool {
			return n.GetState() == pb.NodeState_NODE_STATE_IN_SYNC && n.GetProxy() == serving
		})
	}
	expectLasting("in IPVS mode")

	restartAs(pb.Proxy_PROXY_DRAINING)
	s.Apply(service.Backed(objects.Draining(s.a), objects.Ready(s.b))...)
	s.ExpectAll(fresh...)
	expectLasting("after the move")
	restartAs(pb.Proxy_PROXY_DRAINING)
	expectLasting("after a restart")

	// This connection is made during the drain, and must not depend on anything that goes at its end.
	late, err := s.node.Connect(service.Target(lab.IPv4), lab.AnswerTimeout)
	harness.Must(t, err)
	defer late.Close()
	restartAs(pb.Proxy_PROXY_SWITCHYARD, "--ipvs-drain-timeout=2s")
	leftover := regexp.MustCompile(`(?m)^(TCP|UDP) .*|.*(SWY|ipvs0|proto 83).*`)
	harness.Eventually(t, func() error {
		listing := s.run(s.node.Host, "sh", "-ec", "cat /proc/net/ip_vs; ip link; ip route show table all; ipset list -n; iptables-save; ip6tables-save")
		if left := leftover.FindAllString(listing, -1); len(left) > 0 {
			return fmt.Errorf("the node still has %q", left)
		}
		return nil
	})
	harness.Must(t, answeredBy(late.Ask(lab.AnswerTimeout), s.b))
	s.ExpectAll(fresh...)
}

// In IPVS mode the node dials an IPv4 ClusterIP from that very address.
func TestTheNodesOwnUDPSocketKeepsItsSourceUntilItCloses(t *testing.T) {
	s := newStage(t)
	fleet := harness.Inspect(t, s.ControlPlanes[0].Address)
	service := objects.NewService("metrics", objects.Port(lab.UDP, 8125, objects.PodPort))
	s.Apply(service.BackedBy(s.a)...)
	agent := s.start()
	socket, err := s.node.Connect(service.Target(lab.IPv4), lab.AnswerTimeout)
	harness.Must(t, err)
	defer socket.Close()
	harness.Must(t, answeredBy(socket.Ask(lab.AnswerTimeout), s.a))

	harness.Must(t, agent.Stop())
	s.StartProxyAs(harness.Switchyard, proxy.NFTables, s.node, clusterCIDR)
	fleet.AwaitNode(s.node.Name, func(n *pb.NodeStatus) bool { return n.GetProxy() == pb.Proxy_PROXY_DRAINING })
	s.Apply(service.BackedBy(s.b)...)
	harness.Eventually(t, func() error { return answeredBy(socket.Ask(time.Second), s.b) })

	socket.Close()
	harness.Eventually(t, func() error {
		if route := s.run(s.node.Host, "ip", "route", "show", "table", "local", service.Spec.ClusterIP); route != "" {
			return fmt.Errorf("the node still has the route %s", route)
		}
		return nil
	})
}
