//go:build integration

package differential

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// A sound kube-proxy gets ample time, which costs nothing once it has caught up. A frozen one gets little.
const (
	ampleLag = 2 * time.Minute
	briefLag = time.Second
)

var clusterCIDR = "--cluster-cidr=" + lab.PodRange.String()

// shadowed is a node with kube-proxy and a shadow agent.
type shadowed struct {
	*harness.Cluster
	t                 *testing.T
	fleet             *harness.Inspector
	node              *lab.Node
	kubeProxy, shadow *lab.Process
}

func newShadowed(t *testing.T) *shadowed {
	c := harness.Shared(t, harness.Options{Mode: options.Mode})
	return &shadowed{Cluster: c, t: t, fleet: harness.Inspect(t, c.ControlPlanes[0].Address)}
}

// start gives both programs the same flags.
func (s *shadowed) start(node *lab.Node, flags ...string) {
	s.t.Helper()
	s.node, s.kubeProxy = node, s.StartProxyAs(harness.KubeProxy, s.Mode, node, flags...)
	s.AwaitSync(node)
	s.startShadow(s.Mode, flags...)
}

func (s *shadowed) startShadow(mode proxy.Mode, flags ...string) {
	s.t.Helper()
	if s.shadow != nil {
		harness.Must(s.t, s.shadow.Stop())
		s.fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_NO_AGENT)
	}
	var err error
	s.shadow, err = proxy.StartAgent(s.node, mode, s.ControlPlanes, append(flags, "--shadow")...)
	harness.Must(s.t, err)
	s.fleet.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_SHADOW)
}

// findings are lines of a kind, a subject and a cause, and after a bar the detail.
type findings []string

func (s *shadowed) tryDiff(maxLag time.Duration) (found findings, _ error) {
	response, err := s.fleet.Diff(s.t.Context(), &pb.DiffRequest{Nodes: []string{s.node.Name}, MaxLag: durationpb.New(maxLag)})
	for _, f := range response.GetSurvey().GetFindings() {
		found = append(found, fmt.Sprintf("%s %s: %s | %s", strings.TrimPrefix(f.GetKind().String(), "KIND_"), f.GetSubject(), f.GetCause(), f.GetDetail()))
	}
	return found, err
}

// awaitDiff waits for a diff that has exactly the lines that start like these, besides changes on their way.
func (s *shadowed) awaitDiff(maxLag time.Duration, want ...string) {
	s.t.Helper()
	harness.Eventually(s.t, func() error {
		found, err := s.tryDiff(maxLag)
		if err != nil {
			return err
		}
		return found.without("PASSING").match(want...)
	})
}

// expectNoDifference judges one diff, and gives no second chance.
func (s *shadowed) expectNoDifference() {
	s.t.Helper()
	found, err := s.tryDiff(ampleLag)
	harness.Must(s.t, err)
	harness.Must(s.t, found.without("PASSING").match())
}

func (found findings) without(start string) findings {
	return slices.DeleteFunc(slices.Clone(found), func(line string) bool { return strings.HasPrefix(line, start) })
}

func (found findings) match(want ...string) error {
	rest, complete := found, true
	for _, start := range want {
		complete = complete && len(found.without(start)) < len(found)
		rest = rest.without(start)
	}
	if len(rest) > 0 || !complete {
		return fmt.Errorf("the diff has\n\t%s\nand should have\n\t%s", strings.Join(found, "\n\t"), strings.Join(want, "\n\t"))
	}
	return nil
}

func TestShadowFindsNothingBesideASoundKubeProxy(t *testing.T) {
	s := newShadowed(t)
	w := newWorld(s.Cluster)
	node := w.sides[0].node
	g := generator{rand.New(rand.NewPCG(*seed, 1)), w}
	var all []*objects.Service
	for n := range 2 * *services {
		all = append(all, g.newService(n))
	}
	settings := [][]string{
		{clusterCIDR},
		{"--nodeport-addresses=0.0.0.0/0,::/0", "--masquerade-all"},
		{"--nodeport-addresses=primary", "--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=pod"},
		{"--detect-local-mode=NodeCIDR"},
		{"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=" + lab.PodBridge},
		{},
	}
	for round := range *rounds {
		if round > 0 {
			harness.Must(t, s.kubeProxy.Kill())
		}
		// kube-proxy 1.34 can miss a zone that its node has from the start.
		s.Apply(objects.Node(node, ""))
		s.start(node, settings[round%len(settings)]...)
		s.Apply(objects.Node(node, node.Name))
		for _, service := range all {
			varied := g.vary(service)
			if g.chance(0.3) {
				for _, object := range varied {
					if service, is := object.(*objects.Service); is {
						service.Affinity(pick[int32](g, 1, 600, 10800, 86400))
					}
				}
			}
			s.Apply(varied...)
		}
		s.AwaitSync(node)
		t.Logf("seed %d, round %d, with %q", *seed, round, settings[round%len(settings)])
		s.expectNoDifference()
	}
}

func TestShadowFindsWhatAFrozenKubeProxyHasMissed(t *testing.T) {
	s := newShadowed(t)
	node := s.AddNode("node")
	a, b := s.AddPod(node, "a"), s.AddPod(node, "b")
	const near, far = "192.0.2.0/24", "198.51.100.0/24"
	single := func(name string) *objects.Service { return objects.NewService(name).Families(lab.IPv4) }
	more, fewer, port, target, gone, fresh := single("more"), single("fewer"), single("port"), single("target"), single("gone"), single("fresh")
	policy, ranges, open := single("policy").NodePort(), single("ranges").LoadBalancer(near), single("open").LoadBalancer()
	sticky, timeout, sixth := single("sticky"), single("timeout").Affinity(60), objects.NewService("sixth").Families(lab.IPv6)
	for _, service := range []*objects.Service{more, port, target, gone, policy, ranges, open, sticky, timeout, sixth} {
		s.Apply(service.BackedBy(a)...)
	}
	s.Apply(fewer.BackedBy(a, b)...)
	s.start(node, clusterCIDR)
	s.expectNoDifference()

	harness.Must(t, s.kubeProxy.Freeze())
	port.Spec.Ports[0].Port = 81
	target.Spec.Ports[0] = objects.Port(lab.TCP, objects.ServicePort, otherPort)
	ranges.Spec.LoadBalancerSourceRanges, open.Spec.LoadBalancerSourceRanges = []string{far}, []string{near}
	policy.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	for _, service := range []*objects.Service{fewer, port, target, fresh, policy, ranges, open, sticky.Affinity(60), timeout.Affinity(90)} {
		s.Apply(service.BackedBy(a)...)
	}
	s.Apply(slices.Concat(more.BackedBy(a, b), sixth.BackedBy(a, b))...)
	s.Delete(gone)

	at := func(service *objects.Service, port int) string {
		return fmt.Sprintf("%s:%d", service.Spec.ClusterIP, port)
	}
	// IPVS does not record whose a virtual server is.
	named := func(service *objects.Service) string {
		if s.Mode == proxy.IPVS {
			return ""
		}
		return "default/" + service.Name
	}
	s.awaitDiff(briefLag,
		fmt.Sprint("DIFFERENCE default/more: only Switchyard sends to ", b.Addr(objects.PodPort)),
		fmt.Sprintf("DIFFERENCE default/sixth: only Switchyard sends to [%s]:", b.IP[lab.IPv6]),
		fmt.Sprint("DIFFERENCE default/fewer: only kube-proxy sends to ", b.Addr(objects.PodPort)),
		"DIFFERENCE default/port: only Switchyard has the frontend "+at(port, 81),
		"DIFFERENCE "+named(port)+": only kube-proxy has the frontend "+at(port, 80),
		fmt.Sprint("DIFFERENCE default/target: only kube-proxy sends to ", a.Addr(objects.PodPort)),
		fmt.Sprint("DIFFERENCE default/target: only Switchyard sends to ", a.Addr(otherPort)),
		"DIFFERENCE "+named(gone)+": only kube-proxy has the frontend "+at(gone, 80),
		"DIFFERENCE default/fresh: only Switchyard has the frontend "+at(fresh, 80),
		"DIFFERENCE default/policy: externalTrafficPolicy is Cluster in kube-proxy, and Local in Switchyard",
		"DIFFERENCE default/ranges: only kube-proxy admits "+near,
		"DIFFERENCE default/ranges: only Switchyard admits "+far,
		"DIFFERENCE default/open: only kube-proxy admits every source",
		"DIFFERENCE default/sticky: session affinity is off in kube-proxy, and 60 s in Switchyard",
		"DIFFERENCE default/timeout: session affinity is 60 s in kube-proxy, and 90 s in Switchyard",
	)

	// Only a thaw that comes after the diff's first look shows the change on its way.
	for delay := time.Second; ; delay *= 2 {
		thawed := make(chan error)
		time.AfterFunc(delay, func() { thawed <- s.kubeProxy.Thaw() })
		found, err := s.tryDiff(ampleLag)
		harness.Must(t, errors.Join(err, <-thawed))
		harness.Must(t, found.without("PASSING").match())
		if len(found) > 0 {
			break
		} else if delay > time.Minute {
			t.Fatal("no diff has shown a change on its way")
		}
		harness.Must(t, s.kubeProxy.Freeze())
		s.Apply(single(fmt.Sprint("after-", delay.Milliseconds())).BackedBy(a)...)
	}
}

func TestShadowTellsOtherSettingsAndModesAndUnknownRulesApart(t *testing.T) {
	s := newShadowed(t)
	node := s.AddNode("node")
	s.Apply(objects.NewService("web").NodePort().BackedBy(s.AddPod(node, "a"))...)
	s.start(node, clusterCIDR)

	s.startShadow(s.Mode, clusterCIDR, "--masquerade-all")
	s.awaitDiff(briefLag, "DIFFERENCE : the source of ClusterIP traffic is rewritten differently")

	if s.Mode == proxy.NFTables {
		s.startShadow(proxy.IPTablesNFT, clusterCIDR)
		s.awaitDiff(ampleLag, "DELIBERATE : NodePorts answer on some addresses only with Switchyard, because its mode is iptables")
	} else {
		s.startShadow(proxy.NFTables, clusterCIDR)
		s.awaitDiff(ampleLag, "DELIBERATE : NodePorts answer on some addresses only with kube-proxy, because its mode is "+s.Mode.ProxyMode())
	}

	harness.Must(t, s.kubeProxy.Freeze())
	_, err := node.Run("sh", "-c", map[proxy.Mode]string{
		proxy.NFTables:       "nft insert rule ip kube-proxy services ip saddr 192.0.2.1 return",
		proxy.IPTablesNFT:    "iptables-nft -t nat -I KUBE-SERVICES -s 192.0.2.1 -j RETURN",
		proxy.IPVS:           "iptables-nft -t nat -I KUBE-SERVICES -s 192.0.2.1 -j RETURN",
		proxy.IPTablesLegacy: "iptables-legacy -t nat -I KUBE-SERVICES -s 192.0.2.1 -j RETURN",
	}[s.Mode])
	harness.Must(t, err)
	s.awaitDiff(briefLag, "UNKNOWN : kube-proxy's rules cannot be read | the chain ")
}
