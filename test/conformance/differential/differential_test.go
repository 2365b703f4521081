//go:build integration

package differential

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

const otherPort = 9090

var (
	options  = harness.Flags()
	seed     = flag.Uint64("seed", 1, "the seed of the random objects")
	rounds   = flag.Int("rounds", 3, "how many times to change the Services and compare")
	services = flag.Int("services", 16, "the number of Services")
)

func TestMain(m *testing.M) { netns.Main(m) }

// side is a node with a proxy, and all that surrounds it.
type side struct {
	node             *lab.Node
	pods             []*lab.Pod // the first is also a client, so that it hairpins
	client, upstream *lab.Host
	// roles names hosts and addresses by what they are to this side.
	roles map[string]string
}

// world is two sides that mirror each other, and a node that belongs to neither.
type world struct {
	sides      [2]*side
	remote     *lab.Node
	remotePods []*lab.Pod
}

func newWorld(c *harness.Cluster) *world {
	w := &world{remote: c.AddNode("remote")}
	for i := range 2 {
		w.remotePods = append(w.remotePods, c.AddPod(w.remote, fmt.Sprint("remote-", i), otherPort))
	}
	for i, name := range []string{"reference", "subject"} {
		s := &side{node: c.AddNode(name)}
		for i := range 2 {
			s.pods = append(s.pods, c.AddPod(s.node, fmt.Sprint(name, "-", i), otherPort))
		}
		s.client, s.upstream = c.AddClient(name+"-client", s.node), c.AddUpstream(name+"-upstream", s.node)
		w.sides[i] = s
	}
	w.sides[0].nameRoles(w.sides[1])
	w.sides[1].nameRoles(w.sides[0])
	return w
}

func (s *side) nameRoles(far *side) {
	s.roles = map[string]string{s.upstream.Name: "upstream"}
	for i := range s.pods {
		s.roles[s.pods[i].Name], s.roles[far.pods[i].Name] = fmt.Sprint("near-", i), fmt.Sprint("far-", i)
	}
	for role, addresses := range map[string]lab.Addrs{"node": s.node.IP, "gateway": s.node.Gateway, "client": s.client.IP, "pod": s.pods[0].IP} {
		for _, address := range addresses.Strings() {
			s.roles[address] = role
		}
	}
}

func (s *side) role(name string) string {
	if role, known := s.roles[name]; known {
		return role
	}
	return name
}

// question is a frontend and a source, which either side can ask.
type question struct {
	service  *objects.Service // with every frontend, also those that are off just now
	frontend objects.Frontend
	family   lab.Family
	port     int
	source   string
}

func (s *side) sources() map[string]*lab.Host {
	return map[string]*lab.Host{"a pod": s.pods[0].Host, "the node": s.node.Host, "outside": s.client}
}

// sample adds the results of some more probes to those seen.
func (s *side) sample(q question, seen map[string]bool) {
	const probesPerResult = 8
	from, target := s.sources()[q.source], q.service.Targets(q.frontend, s.node.IP[q.family])[q.port]
	for sent := 0; sent == 0 || sent < probesPerResult*len(seen); sent++ {
		got := from.Probe(target, harness.Silence)
		if got.Outcome != lab.Reached {
			seen[got.String()] = true
			return
		}
		seen[fmt.Sprintf("%s:%d from %s", s.role(got.Server), got.Port, s.role(got.Source.Addr().String()))] = true
	}
}

// compare returns what each side saw. While they differ it samples on, as a
// random choice may not have come up yet; a probe that timed out on a busy
// machine is forgotten by starting afresh.
func (w *world) compare(q question) (seen [2]map[string]bool, same bool) {
	const attempts, samples = 2, 4
	for range attempts {
		seen = [2]map[string]bool{{}, {}}
		for range samples {
			var both sync.WaitGroup
			for i, s := range w.sides {
				both.Go(func() { s.sample(q, seen[i]) })
			}
			both.Wait()
			if maps.Equal(seen[0], seen[1]) {
				return seen, true
			}
		}
	}
	return seen, false
}

func TestSameConnectionsAsKubeProxy(t *testing.T) {
	c := harness.New(t, *options)
	w := newWorld(c)
	w.addNeighbours(t, map[bool]lab.Variant{false: lab.NFT, true: lab.Legacy}[c.Mode == proxy.IPTablesLegacy])
	flags := []string{"--cluster-cidr=" + lab.PodRange.String()}
	c.StartProxyAs(harness.KubeProxy, c.Mode, w.sides[0].node, flags...)
	c.StartProxy(w.sides[1].node, flags...)
	// kube-proxy 1.34 can miss a zone that its node has from the start.
	c.AwaitSync()
	for _, s := range w.sides {
		c.Apply(objects.Node(s.node, s.node.Name))
	}

	g := generator{rand.New(rand.NewPCG(*seed, 0)), w}
	current := map[*objects.Service][]objects.Object{}
	var all []*objects.Service
	for n := range *services {
		all = append(all, g.newService(n))
	}
	for round := range *rounds {
		for _, service := range all {
			switch {
			case round > 0 && g.chance(0.1):
				c.Delete(current[service]...)
				current[service] = nil
			case round == 0 || g.chance(0.7):
				current[service] = g.vary(service)
				c.Apply(current[service]...)
			}
		}
		c.AwaitSync()
		neighbours := g.varyNeighbours(t, all)

		differences, kinds := w.compareAll(all)
		t.Logf("seed %d, round %d: %v", *seed, round, kinds)
		for service, lines := range differences {
			described, _ := yaml.Marshal(current[service])
			t.Errorf("seed %d, round %d, %s:\n%s\n%s", *seed, round, service.Name, strings.Join(lines, "\n"), described)
		}
		if kinds["reached a pod"] == 0 {
			t.Error("no connection reached a pod, so nothing was compared")
		}
		if t.Failed() {
			t.Logf("other software's rules:\n%s", neighbours)
			return
		}
	}
}

// compareAll asks every question. It returns the differences, and how often
// each kind of answer came up.
func (w *world) compareAll(all []*objects.Service) (differences map[*objects.Service][]string, kinds map[string]int) {
	differences, kinds = map[*objects.Service][]string{}, map[string]int{}
	var mu sync.Mutex
	var asking sync.WaitGroup
	slots := make(chan struct{}, 32)
	for _, q := range w.questions(all) {
		slots <- struct{}{}
		asking.Go(func() {
			defer func() { <-slots }()
			seen, same := w.compare(q)
			theirs, ours := slices.Sorted(maps.Keys(seen[0])), slices.Sorted(maps.Keys(seen[1]))
			mu.Lock()
			defer mu.Unlock()
			kinds[kindOf(theirs[0])]++
			if !same {
				differences[q.service] = append(differences[q.service], fmt.Sprintf("%s %s, port %s, from %s: kube-proxy %q, %s %q",
					q.family, q.frontend, q.service.Spec.Ports[q.port].Name, q.source, theirs, options.Proxy, ours))
			}
		})
	}
	asking.Wait()
	return differences, kinds
}

func kindOf(result string) string {
	switch {
	case strings.HasPrefix(result, "upstream"):
		return "left alone"
	case strings.Contains(result, " from "):
		return "reached a pod"
	default:
		return result
	}
}

func (w *world) questions(all []*objects.Service) (questions []question) {
	for _, service := range all {
		for _, clusterIP := range service.Spec.ClusterIPs {
			for _, frontend := range objects.Frontends {
				for port := range service.Spec.Ports {
					for source := range w.sides[0].sources() {
						questions = append(questions, question{service, frontend, lab.FamilyOf(netip.MustParseAddr(clusterIP)), port, source})
					}
				}
			}
		}
	}
	return questions
}
