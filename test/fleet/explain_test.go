//go:build integration

package fleet

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/moby/ipvs"
	"golang.org/x/sys/unix"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
	"github.com/switchyard-proxy/switchyard/test/lab/simulated"
)

func TestExplainGivesEachReason(t *testing.T) {
	t.Parallel()
	s := newStage(t, options.Source, 1)
	here, there := s.AddNode("here"), s.AddNode("there")
	s.Apply(objects.Node(here, "east"), objects.Node(there, "west"))
	near, far, third := s.AddPod(here, "near"), s.AddPod(there, "far"), s.AddPod(there, "third")
	used := func(pod *lab.Pod) string { return fmt.Sprintf("used %s %s", pod.Addr(objects.PodPort), pod.Node.Name) }
	out := func(pod *lab.Pod, why string) string {
		return fmt.Sprintf("left out %s %s %s", pod.Addr(objects.PodPort), pod.Node.Name, why)
	}
	ready, draining := objects.Ready, objects.Draining
	cases := []struct {
		service   *objects.Service
		endpoints []objects.Endpoint
		reached   *lab.Pod
		phrases   []string
	}{
		{objects.NewService("conditions"), []objects.Endpoint{ready(near), objects.Unready(far), draining(third)},
			near, []string{out(far, "not ready"), out(third, "terminating")}},
		{objects.NewService("draining"), []objects.Endpoint{objects.Unready(near), draining(far)},
			far, []string{out(near, "not ready"), used(far) + " terminating, but none is ready"}},
		{objects.NewService("zones"), []objects.Endpoint{ready(near).ForZones("west"), ready(far).ForZones("east")},
			far, []string{out(near, "hints give it to another zone")}},
		{objects.NewService("nodes"), []objects.Endpoint{ready(near).ForNodes("here"), ready(far).ForNodes("there")},
			near, []string{out(far, "hints give it to another node")}},
		{objects.NewService("local").InternalLocal(), []objects.Endpoint{ready(near), ready(far)},
			near, []string{out(far, "the policy is Local")}},
	}
	for _, c := range cases {
		s.Apply(c.service.Backed(c.endpoints...)...)
	}
	// The older Service wins, and among those of one age the first by name.
	first, second := objects.NewService("first").External(), objects.NewService("second")
	second.Spec.ExternalIPs = first.Spec.ExternalIPs
	s.Apply(first.BackedBy(near)...)
	s.Apply(second.BackedBy(far)...)
	s.join(here, options.Mode, 0, clusterCIDR, "--repair-drift=false")
	explain := func(subject string) outcome { return s.ask(0, "explain", "--node=here", subject) }

	for _, c := range cases {
		explain("service/"+c.service.Name).want(well, append(c.phrases, used(c.reached), "("+options.Mode.ProxyMode()+")", "agrees")...)
		s.Expect(here.Host, c.service.Target(lab.IPv4), harness.Reaches(c.reached))
	}
	contested := first.Targets(objects.ExternalIP, here.IP[lab.IPv4])[0]
	t.Log(explain(contested.Address.String()).want(well, "Service default/first", used(near),
		"Service default/second", "it belongs to Service default/first", out(far, "the Service lost this address")))
	s.Expect(here.Host, contested, harness.Reaches(near))
	s.Apply(first.Backed()...)
	s.Expect(here.Host, contested, harness.Reaches(far))
	harness.Eventually(t, func() error {
		return explain(contested.Address.String()).check(well, used(far), "it belongs to Service default/second")
	})
	s.Apply(first.BackedBy(near)...)
	s.Expect(here.Host, contested, harness.Reaches(near))

	explain("service/absent").want(noReply, "does not exist")
	explain("10.96.99.99:80").want(noReply, "is no Service's address")
	explain("10.96.99.99").want(noReply, "is no Service's address")
	explain("10.96.99").want(noReply, "neither IP:PORT")
	explain(first.Target(lab.IPv4).Address.Addr().String()).want(well, "Service default/first", used(near))
	s.ask(0, "explain", "--node=nowhere", "service/first").want(noReply, `no node "nowhere"`)
	s.ask(0, "explain", "--node=there", "service/first").want(badNews, "no confirmation from it is on record", "could not be checked: it has no agent").without("used")

	victim := objects.NewService("victim")
	s.Apply(victim.BackedBy(third)...)
	t.Log(explain("service/conditions").want(well))
	harness.Eventually(t, func() error { return explain("service/victim").check(well, used(third), "agrees") })
	deleteByHand(t, here, victim.Target(lab.IPv4).Address, third.Addr(objects.PodPort))
	t.Log(explain("service/victim").want(badNews, "differs: IPv4:").without("agrees", "IPv6:"))
	explain("service/conditions").want(well, "agrees")
}

func TestExplainForTheFleetAndForAPod(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 1)
	here, there := s.AddNode("here"), s.AddNode("there")
	s.Apply(objects.Node(here, "east"), objects.Node(there, "west"))
	near, far := s.AddPod(here, "near"), s.AddPod(there, "far")
	zoned, local, empty := objects.NewService("zoned"), objects.NewService("local").NodePort().ExternalLocal(), objects.NewService("empty")
	s.Apply(zoned.Backed(objects.Ready(near).ForZones("east"), objects.Ready(far).ForZones("west"))...)
	s.Apply(local.BackedBy(far)...)
	s.Apply(empty.Backed(objects.Unready(far))...)
	s.join(here, options.Mode, 0, clusterCIDR)
	other := s.simulate(0, simulated.Options{Node: there.Name})
	s.await(0, empty)
	row := fmt.Sprint(far.Addr(objects.PodPort), " there")

	s.ask(0, "explain", "service/zoned").want(well, "on 2 nodes", "used "+row+" hints give it to zone west", "1 node kept to the endpoints of zone east by hints: here")
	s.ask(0, "explain", "service/local").want(well, "from outside only through there", "1 node without an endpoint for the Local policy: here")
	s.ask(0, "explain", "service/empty").want(badNews, "no endpoint in use", "No node differs")
	for _, subject := range []string{far.IP[lab.IPv4].String(), far.Addr(objects.PodPort).String(), "pod/far"} {
		s.ask(0, "explain", subject).want(well, "Service default/empty", "left out "+row+" not ready", "Service default/zoned", "used "+row).without(near.IP[lab.IPv4].String())
	}
	s.ask(0, "explain", "pod/far", "-n", "other").want(noReply, `have the pod "other/far"`)
	nodePort := local.Targets(objects.NodePort, here.IP[lab.IPv4])[0]
	s.ask(0, "explain", nodePort.Address.String()).want(well, "Service default/local")

	// IPVS has one list of endpoints for all sources.
	if options.Mode != proxy.IPVS {
		s.ask(0, "explain", "--node=here", nodePort.Address.String()).want(well, "used "+row+" only from a pod and from the node; the policy is Local")
		s.Expect(here.Host, nodePort, harness.Reaches(far))
	}
	other.Set(simulated.Condition{Faults: []*pb.ServiceFault{{Service: "default/local", Kind: pb.ServiceFault_KIND_ISOLATED}}})
	s.says(badNews, []string{"explain", "service/local"}, "1 node unable to program this Service: there")
	s.ask(0, "explain", "service/zoned").want(well)
}

func TestExplainGivesWhatANodeThatIsCutOffLastConfirmed(t *testing.T) {
	t.Parallel()
	s := newStage(t, options.Source, 2)
	node, web := s.AddNode("node-a"), objects.NewService("web").Families(lab.IPv4)
	old, next := s.AddPod(node, "old"), s.AddPod(node, "next")
	s.Apply(web.BackedBy(old)...)
	s.join(node, options.Mode, 1)
	s.await(0, web)
	time.Sleep(time.Second) // replicas may disagree about a change that is closer to the cut
	for _, replica := range s.ControlPlanes {
		_, err := lab.Cut(node.Host, replica.Host)
		harness.Must(t, err)
	}
	s.Apply(web.Slices("main", objects.Ready(next))...)
	harness.Inspect(t, s.ControlPlanes[0].Address).AwaitState(node.Name, pb.NodeState_NODE_STATE_STALE)
	for replica := range s.ControlPlanes {
		s.ask(replica, "explain", "--node=node-a", "service/web").want(badNews, "It has confirmed nothing since", "has missed 1 change",
			fmt.Sprint(old.IP[lab.IPv4], " node-a ready absent"), fmt.Sprint("wanted ", next.Addr(objects.PodPort))).without("used")
	}
	s.Expect(node.Host, web.Target(lab.IPv4), harness.Reaches(old))
	s.ask(0, "explain", "service/web").want(badNews, "not known to have this view: node-a")
}

// deleteByHand removes what leads to an endpoint that only one frontend uses.
func deleteByHand(t *testing.T, node *lab.Node, frontend, endpoint netip.AddrPort) {
	t.Helper()
	tool := func(program string, args ...string) string {
		output, err := node.Run(program, args...)
		harness.Must(t, err)
		return output
	}
	find := func(listing, pattern string) []string {
		match := regexp.MustCompile(pattern).FindStringSubmatch(listing)
		if match == nil {
			t.Fatalf("nothing matches %s in:\n%s", pattern, listing)
		}
		return match
	}
	switch options.Mode {
	case proxy.IPVS:
		harness.Must(t, node.Net.Do(func() error {
			handle, err := ipvs.New("")
			if err != nil {
				return err
			}
			defer handle.Close()
			return handle.DelDestination(
				&ipvs.Service{AddressFamily: unix.AF_INET, Protocol: unix.IPPROTO_TCP, Address: frontend.Addr().AsSlice(), Port: frontend.Port()},
				&ipvs.Destination{Address: endpoint.Addr().AsSlice(), Port: endpoint.Port()})
		}))
	case proxy.NFTables:
		key := regexp.QuoteMeta(fmt.Sprintf("%s . tcp . %d . ", frontend.Addr(), frontend.Port()))
		match := find(tool("nft", "list", "table", "ip", "switchyard"), `map (\S+) \{[^}]*\b(`+key+`\d+) :`)
		tool("nft", "delete", "element", "ip", "switchyard", match[1], "{ "+match[2]+" }")
	default:
		match := find(tool("iptables-save", "-t", "nat"), `(?m)^-A (.*-j DNAT --to-destination `+regexp.QuoteMeta(endpoint.String())+`)$`)
		tool("sh", "-c", "iptables -t nat -D "+strings.TrimSpace(match[1]))
	}
}

// Two replicas with manifests of their own stand for one that lags.
func TestExplainDoesNotVouchForAViewThatTheNodeLacks(t *testing.T) {
	t.Parallel()
	s := newStage(t, harness.Manifests, 1)
	node, web := s.AddNode("node-a"), objects.NewService("web")
	s.Apply(web.BackedBy(s.AddPod(node, "old"))...)
	s.join(node, options.Mode, 0)
	s.await(0, web)

	ahead, err := objects.NewManifests(t.TempDir() + "/manifests")
	harness.Must(t, err)
	harness.Must(t, ahead.Apply(t.Context(), web.BackedBy(s.AddPod(node, "new"))...))
	replica, err := proxy.StartControlPlane(s.AddHost("ahead"), "--manifests="+ahead.Dir, "--peers="+s.ControlPlanes[0].Address)
	harness.Must(t, err)
	harness.Must(t, replica.AwaitReady(t.Context()))
	run(t, command(t, "explain", "--node=node-a", "svc/web", "--insecure", "--control-plane="+replica.Address)).
		want(badNews, "holds another version").without("agrees")
}
