//go:build integration

package fleet

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/moby/ipvs"
	"golang.org/x/sys/unix"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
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
	explain("10.96.99.99").want(noReply, "neither IP:PORT")
	s.ask(0, "explain", "--node=nowhere", "service/first").want(noReply, `no node "nowhere"`)
	s.ask(0, "explain", "--node=there", "service/first").want(badNews, used(near), "could not be checked: it has no agent")

	victim := objects.NewService("victim")
	s.Apply(victim.BackedBy(third)...)
	t.Log(explain("service/conditions").want(well))
	harness.Eventually(t, func() error { return explain("service/victim").check(well, used(third), "agrees") })
	deleteByHand(t, here, victim.Target(lab.IPv4).Address, third.Addr(objects.PodPort))
	t.Log(explain("service/victim").want(badNews, "differs: IPv4:").without("agrees", "IPv6:"))
	explain("service/conditions").want(well, "agrees")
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
