//go:build integration

package differential

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// nodeState prints all that an agent could change, less counters and times. The handles
// would show a rule that was written again, and the names a table that was only opened.
const nodeState = `
	nft --handle --stateless list ruleset 2>&1
	cat /proc/net/ip_tables_names /proc/net/ip6_tables_names
	for save in iptables-legacy-save ip6tables-legacy-save; do $save | sed -e '/^#/d' -e 's/ \[[0-9:]*\]$//'; done
	ipset save
	[ ! -e /proc/net/ip_vs ] || awk '{ print $1, $2, $3, $4 }' /proc/net/ip_vs
	grep -rs . /proc/sys/net | grep -v -e nf_conntrack_count -e fastopen_key
	ip -oneline address; ip route show table all; ip -6 route show table all
	ss --listening --numeric --tcp --udp --no-header | awk '{ print $1, $5 }' | sort
	conntrack -L -p udp 2>/dev/null | cut -d ' ' -f 9-`

func (s *shadowed) readNode() string {
	s.t.Helper()
	state, err := s.node.Run("sh", "-ec", nodeState)
	harness.Must(s.t, err)
	return state
}

func (s *shadowed) expectNode(when, before string) {
	s.t.Helper()
	if changes := cmp.Diff(before, s.readNode()); changes != "" {
		s.t.Fatalf("%s, the node has changed:\n%s", when, changes)
	}
	if _, err := os.Stat(proxy.StateDir(s.node)); !os.IsNotExist(err) {
		s.t.Fatalf("%s, there is a state folder: %v", when, err)
	}
}

// askEverything has the shadow do all that it can be asked to.
func (s *shadowed) askEverything(service *objects.Service) {
	s.t.Helper()
	check, err := s.fleet.Check(s.t.Context(), &pb.CheckRequest{Nodes: []string{s.node.Name}})
	harness.Must(s.t, err)
	for _, f := range check.GetSurvey().GetFindings() {
		if f.GetKind() < pb.Finding_KIND_WARNING {
			s.t.Errorf("the check of a sound host has found %v", f)
		}
	}
	_, err = s.tryDiff(briefLag)
	harness.Must(s.t, err)
	_, err = s.fleet.Explain(s.t.Context(), &pb.ExplainRequest{Node: s.node.Name, Subject: &pb.ExplainRequest_Service{Service: "default/" + service.Name}})
	harness.Must(s.t, err)
}

func TestShadowChangesNothingOnANodeWithNoProxy(t *testing.T) {
	s, service := newShadowed(t), objects.NewService("web").LoadBalancer().ExternalLocal()
	s.node = s.AddNode("node")
	s.Apply(service.BackedBy(s.AddPod(s.node, "a"))...)
	before := s.readNode()
	s.startShadow(s.Mode, clusterCIDR)
	s.askEverything(service)
	s.awaitDiff(briefLag, "UNKNOWN : the node has no rules of kube-proxy's")
	s.expectNode("beside the shadow", before)
}

func TestShadowChangesNothingBesideKubeProxyOrAfterIt(t *testing.T) {
	s := newShadowed(t)
	service := objects.NewService("dns", objects.Port(lab.UDP, 53, objects.PodPort)).LoadBalancer(lab.PodRange.Strings()...).ExternalLocal()
	s.node = s.AddNode("node")
	a, b := s.AddPod(s.node, "a"), s.AddPod(s.node, "b")
	s.Apply(service.BackedBy(a)...)
	_, err := s.node.Run("sh", "-c", "echo 3600 | tee /proc/sys/net/netfilter/nf_conntrack_udp_timeout*")
	harness.Must(t, err)
	s.kubeProxy = s.StartProxyAs(harness.KubeProxy, s.Mode, s.node, clusterCIDR, "--iptables-sync-period=1h", "--ipvs-sync-period=1h")
	s.AwaitSync(s.node)
	s.Expect(b.Host, service.Target(lab.IPv4), harness.Reaches(a))
	var before string
	harness.Eventually(t, func() error {
		time.Sleep(time.Second)
		earlier := before
		if before = s.readNode(); before != earlier {
			return fmt.Errorf("kube-proxy is still writing:\n%s", cmp.Diff(earlier, before))
		}
		return nil
	})

	awaitProxy := func(want pb.Proxy) {
		s.fleet.AwaitNode(s.node.Name, func(status *pb.NodeStatus) bool { return status.GetProxy() == want })
	}
	// A live agent would set these two.
	s.startShadow(s.Mode, clusterCIDR, "--conntrack-udp-timeout=7s", "--conntrack-tcp-be-liberal")
	awaitProxy(pb.Proxy_PROXY_KUBE_PROXY)
	s.askEverything(service)
	s.expectNode("beside kube-proxy", before)

	// A live agent would now take the ports, remove the rules, and delete the flows to the old endpoint.
	harness.Must(t, s.shadow.Freeze())
	harness.Must(t, s.kubeProxy.Kill())
	before = s.readNode()
	harness.Must(t, s.shadow.Thaw())
	s.Apply(service.BackedBy(b)...)
	awaitProxy(pb.Proxy_PROXY_NONE)
	s.awaitDiff(5*time.Second, "DIFFERENCE default/dns: only kube-proxy sends to", "DIFFERENCE default/dns: only Switchyard sends to")
	s.askEverything(service)
	harness.Must(t, s.shadow.Stop())
	s.expectNode("after kube-proxy and the shadow have stopped", before)
}
