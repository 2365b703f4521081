//go:build integration

package fleet

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// TestExplainedPathsAreThoseOfPackets takes its expectations from explain, and
// sends packets down every path that it describes.
func TestExplainedPathsAreThoseOfPackets(t *testing.T) {
	t.Parallel()
	s := newStage(t, options.Source, 1)
	here, there := s.AddNode("here"), s.AddNode("there")
	near, far := s.AddPod(here, "near"), s.AddPod(there, "far")
	clients := map[pb.Path_Source]*lab.Host{
		pb.Path_SOURCE_POD: s.AddPod(here, "client").Host, pb.Path_SOURCE_NODE: here.Host, pb.Path_SOURCE_ELSEWHERE: s.AddClient("outsider", here),
	}
	// Replies to a source that was kept must come back this way for it to be seen.
	harness.Must(t, there.Route(clients[pb.Path_SOURCE_ELSEWHERE].IP.Alone(), here.Host))
	backends := map[*objects.Service][]*lab.Pod{}
	for name, pods := range map[string][]*lab.Pod{"both": {near, far}, "remote": {far}, "none": nil} {
		backends[objects.NewService("cluster-"+name).External().LoadBalancer()] = pods
		backends[objects.NewService("local-"+name).External().LoadBalancer().InternalLocal().ExternalLocal()] = pods
	}
	frontends := len(backends) * len(objects.Frontends)

	// What a node leaves alone is answered by the upstream, or by the machine whose address it is.
	upstream := s.AddUpstream("upstream", here)
	harness.Must(t, clients[pb.Path_SOURCE_ELSEWHERE].Route(there.IP.Alone(), here.Host))
	for i, pods := range [][]*lab.Pod{{near, far}, {near, far}, {near, far}, nil} {
		port := uint16(81 + i)
		service := objects.NewService(fmt.Sprint("on-machines-", port), objects.Port(lab.TCP, port, objects.PodPort)).External()
		service.Spec.ExternalIPs = append(here.IP.Strings(), there.IP.Strings()...)
		switch i {
		case 1:
			service.ExternalLocal()
		case 2:
			service.InternalLocal()
		}
		harness.Must(t, there.Serve(port))
		backends[service], frontends = pods, frontends+3
	}
	for service, pods := range backends {
		s.Apply(service.BackedBy(pods...)...)
	}

	for _, flags := range [][]string{{clusterCIDR}, nil, {clusterCIDR, "--masquerade-all"}} {
		agent := s.join(here, options.Mode, 0, flags...)
		var checks []harness.Check
		for service, pods := range backends {
			answer := decode(t, s.ask(0, "explain", "--node=here", "service/"+service.Name, "-o", "json").want(well).stdout, &pb.ExplainResponse{})
			for _, frontend := range answer.GetServices()[0].GetFrontends() {
				target := targetOf(frontend, here)
				owner := upstream
				if target.Address.Addr() == there.IP[target.Family()] {
					owner = there.Host
				}
				for _, path := range frontend.GetPaths() {
					checks = append(checks, harness.Check{
						Name: fmt.Sprint(flags, " ", service.Name, " ", frontend.GetKind()),
						From: clients[path.GetSource()], To: target, Want: wantOf(path, target, owner, near, pods),
					})
				}
			}
		}
		if want := frontends * len(lab.Families) * len(clients); len(checks) != want {
			t.Fatalf("%d paths are explained, want %d", len(checks), want)
		}
		if err := harness.Verify(t.Context(), checks...); err != nil {
			t.Error(err)
		}
		harness.Must(t, agent.Stop())
		s.awaitRoll(0, "here DISCONNECTED "+s.replicaName(0), "there NO_AGENT", "2 nodes")
	}
}

func targetOf(frontend *pb.FrontendExplanation, node *lab.Node) lab.Target {
	address := frontend.GetAddress()
	if strings.HasPrefix(address, ":") {
		address = map[string]string{"IPv4": node.IP[lab.IPv4].String(), "IPv6": "[" + node.IP[lab.IPv6].String() + "]"}[frontend.GetFamily()] + address
	}
	return lab.Target{Protocol: lab.TCP, Address: netip.MustParseAddrPort(address)}
}

func wantOf(path *pb.Path, target lab.Target, owner *lab.Host, local *lab.Pod, all []*lab.Pod) harness.Want {
	want := harness.Reaches(all...)
	switch path.GetOutcome() {
	case pb.Path_OUTCOME_DROPPED:
		return harness.Dropped
	case pb.Path_OUTCOME_UNTOUCHED:
		return harness.ReachesHost(owner)
	case pb.Path_OUTCOME_REJECTED:
		return harness.Refused
	case pb.Path_OUTCOME_LOCAL_ENDPOINTS:
		want = harness.Reaches(local)
	}
	switch {
	case path.GetSourceRewritten():
		return want.MasqueradedBy(local.Node)
	case options.Mode == proxy.IPVS && path.GetSource() == pb.Path_SOURCE_NODE && target.Address.Addr() != owner.IP[target.Family()]:
		return want.SeenAs(target.Address.Addr()) // the node holds that address, and so dials from it
	}
	return want.Kept()
}
