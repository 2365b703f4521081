//go:build integration

package conformance

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// cell is where a connection goes, and whether its source is rewritten.
type cell struct{ localOnly, masqueraded bool }

var (
	allKept   = cell{}
	allSNAT   = cell{masqueraded: true}
	localKept = cell{localOnly: true}
	localSNAT = cell{localOnly: true, masqueraded: true}
)

// origin is a column of a packet table.
type origin int

const (
	fromPod     origin = iota // whatever the detector of local traffic matches
	fromSelf                  // a process on the node
	fromOutside               // other nodes included
)

// row is a kind of frontend under its own traffic policy.
type row struct{ external, local bool }

var (
	clusterIPCluster, clusterIPLocal = row{}, row{local: true}
	externalCluster, externalLocal   = row{external: true}, row{external: true, local: true}
)

// packetTable returns a cell for each row and origin.
func packetTable(detector bool) map[row][3]cell {
	switch {
	case !ipvs() && detector:
		return map[row][3]cell{
			clusterIPCluster: {allKept, allSNAT, allSNAT},
			clusterIPLocal:   {localKept, localSNAT, localSNAT},
			externalCluster:  {allSNAT, allSNAT, allSNAT},
			externalLocal:    {allKept, allSNAT, localKept},
		}
	case !ipvs():
		return map[row][3]cell{
			clusterIPCluster: {allKept, allKept, allKept},
			clusterIPLocal:   {localKept, localKept, localKept},
			externalCluster:  {allSNAT, allSNAT, allSNAT},
			externalLocal:    {localKept, allSNAT, localKept},
		}
	case detector:
		return map[row][3]cell{
			clusterIPCluster: {allKept, allSNAT, allSNAT},
			clusterIPLocal:   {localKept, localSNAT, localSNAT},
			externalCluster:  {allSNAT, allSNAT, allSNAT},
			externalLocal:    {localKept, localKept, localKept},
		}
	default:
		return map[row][3]cell{
			clusterIPCluster: {allKept, allSNAT, allKept},
			clusterIPLocal:   {localKept, localSNAT, localKept},
			externalCluster:  {allSNAT, allSNAT, allSNAT},
			externalLocal:    {localKept, localKept, localKept},
		}
	}
}

// tableRun plays the packet table under one configuration of the proxy.
type tableRun struct {
	flags   []string
	bridged bool
	// What the flags should mean.
	noDetector, detectsRemotePods, masqueradeAll bool

	ports    []corev1.ServicePort
	policies []policies
	prepare  func(*stage) // optional
}

type policies struct{ internalLocal, externalLocal bool }

var (
	// mixedPolicies cover every row, and show that neither policy leaks into the other's.
	mixedPolicies = []policies{{internalLocal: true}, {externalLocal: true}}
	allPolicies   = append([]policies{{}, {true, true}}, mixedPolicies...)
)

func testPacketTable(t *testing.T) {
	tableRun{
		flags: []string{clusterCIDR}, detectsRemotePods: true,
		ports: []corev1.ServicePort{tcpPort, udpPort}, policies: when(testing.Short(), mixedPolicies, allPolicies),
	}.play(t)
}

func testDetectors(t *testing.T) {
	const mode = "--detect-local-mode="
	for name, run := range map[string]tableRun{
		"None":     {noDetector: true},
		"NodeCIDR": {flags: []string{mode + "NodeCIDR", clusterCIDR}},
		"Bridge":   {flags: []string{mode + "BridgeInterface", "--pod-bridge-interface=" + lab.PodBridge}, bridged: true},
		"Prefix":   {flags: []string{mode + "InterfaceNamePrefix", "--pod-interface-name-prefix=" + lab.PodLinkPrefix}},
	} {
		run.policies = mixedPolicies
		t.Run(name, run.play)
	}
	t.Run("OneFamily", func(t *testing.T) {
		s := newStage(t)
		service := s.service()
		s.put(service.BackedBy(s.a1)...)
		s.want("with a range", s.client, harness.Reaches(s.a1).MasqueradedBy(s.node), service.Target(lab.IPv4))
		s.want("without one", s.client, harness.Reaches(s.a1).Kept(), service.Target(lab.IPv6))
		s.start("--cluster-cidr=" + lab.PodRange[lab.IPv4].String())
		s.verify()
	})
}

func testMasqueradeAll(t *testing.T) {
	tableRun{flags: []string{clusterCIDR, "--masquerade-all"}, detectsRemotePods: true, masqueradeAll: true, policies: mixedPolicies}.play(t)
}

func (r tableRun) play(t *testing.T) {
	s := newStageWith(t, when(r.bridged, (*harness.Cluster).AddBridgedNode, (*harness.Cluster).AddNode))
	if r.prepare != nil {
		r.prepare(s)
	}
	// A node with a proxy would handle most frontends itself, so this one has none.
	other := s.AddNode("node-c")
	otherPod := s.AddPod(other, "c1")
	s.must(other.RouteVia(s.node.Host))
	s.returnThroughNode(other.IP.Alone())
	s.returnThroughNode(other.PodRange)
	origins := map[*lab.Host]origin{
		s.caller.Host: fromPod, s.node.Host: fromSelf, other.Host: fromOutside, s.client: fromOutside,
		otherPod.Host: when(r.detectsRemotePods, fromPod, fromOutside),
	}

	for _, p := range r.policies {
		for _, backends := range []endpointSets{
			{all: []*lab.Pod{s.a1, s.b1}, local: []*lab.Pod{s.a1}},
			{all: []*lab.Pod{s.b1}},
			{},
		} {
			service := r.service(s, p, backends.all...)
			for _, frontend := range objects.Frontends {
				row := when(p.externalLocal, externalLocal, externalCluster)
				if frontend == objects.ClusterIP {
					row = when(p.internalLocal, clusterIPLocal, clusterIPCluster)
				}
				name := fmt.Sprintf("%s, %+v, endpoints %v", frontend, p, backends.all)
				for host, origin := range origins {
					for _, target := range s.targets(service, frontend) {
						s.want(name, host, r.want(s, row, origin, frontend, target, backends), target)
					}
				}
			}
		}

		hairpin := r.service(s, p, s.caller)
		for _, frontend := range objects.Frontends {
			s.want(fmt.Sprintf("hairpin, %s, %+v", frontend, p), s.caller.Host, harness.Reaches(s.caller).MasqueradedBy(s.node), s.targets(hairpin, frontend)...)
		}
	}
	s.start(r.flags...)
	s.verify()
}

type endpointSets struct{ all, local []*lab.Pod }

func (r tableRun) service(s *stage, p policies, backends ...*lab.Pod) *objects.Service {
	service := s.service(r.ports...)
	if p.internalLocal {
		service.InternalLocal()
	}
	if p.externalLocal {
		service.ExternalLocal()
	}
	s.put(service.BackedBy(backends...)...)
	// A daemon squats on each NodePort, or a closed port would pass for a reject.
	for _, target := range s.targets(service, objects.NodePort) {
		s.must(s.node.ServeAt(target.Protocol, target.Address))
	}
	// The upstream answers TCP and UDP at any address, but SCTP only where it is bound.
	for _, target := range append(s.targets(service, objects.ExternalIP), s.targets(service, objects.LoadBalancerIP)...) {
		if target.Protocol == lab.SCTP {
			s.must(s.upstream.ServeAt(target.Protocol, target.Address))
		}
	}
	return service
}

// want looks up the cell, and applies it to the endpoints that there are.
func (r tableRun) want(s *stage, row row, origin origin, frontend objects.Frontend, target lab.Target, backends endpointSets) harness.Want {
	cell := packetTable(!r.noDetector)[row][origin]
	if r.masqueradeAll && !row.external {
		cell.masqueraded = true
	}
	selfToVirtualIP := origin == fromSelf && row.external && frontend != objects.NodePort
	// IPVS makes the address local, and so the source of any socket that is not bound. SCTP probes are.
	sourceIsVirtualIP := ipvs() && selfToVirtualIP && target.Protocol != lab.SCTP

	pods := when(cell.localOnly, backends.local, backends.all)
	switch {
	case len(backends.all) == 0 && iptables() && selfToVirtualIP:
		return s.untouched() // iptables rejects these only on their way in or through
	case len(backends.all) == 0:
		return harness.Refused
	case len(pods) > 0:
	case !ipvs():
		return harness.Dropped
	// With no local endpoint, IPVS falls back to the others.
	case !row.external:
		pods = onPurpose(nil, backends.all)
	case sourceIsVirtualIP: // to which no remote pod can reply
		return onPurpose(harness.Reaches(backends.all...).MasqueradedBy(s.node), harness.Dropped)
	default:
		pods = backends.all
	}

	switch {
	case cell.masqueraded:
		return harness.Reaches(pods...).MasqueradedBy(s.node)
	case sourceIsVirtualIP:
		return harness.Reaches(pods...).SeenAs(target.Address.Addr())
	default:
		return harness.Reaches(pods...).Kept()
	}
}
