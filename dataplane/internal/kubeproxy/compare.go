package kubeproxy

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"github.com/switchyard-proxy/switchyard/internal/sorted"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Difference is one way in which the two proxies forward differently. It reads the
// same at each of a Service's frontends, on every node, and for as long as it lasts.
type Difference struct {
	// Service is empty if the cause lies in the node's settings.
	Service    state.Name
	Cause      string
	Deliberate bool
}

// Differences give the particulars of each: the first frontend at which it shows.
type Differences map[Difference]string

func (ds Differences) add(d Difference, detail string) {
	if first, known := ds[d]; !known || detail < first {
		ds[d] = detail
	}
}

// The causes that docs/behaviour.md lists as deliberate, as far as a view shows them.
const (
	contestedFrontend = "a frontend has several claimants, and Switchyard chooses by its own rule"
	noValidRange      = "none of the source ranges is valid: kube-proxy admits everyone, and Switchyard nobody"
	alsoExternalIP    = "a load-balancer IP is also an external IP, and only Switchyard applies the source ranges"
	leavesTheNode     = "internalTrafficPolicy is Local, and only kube-proxy's IPVS mode falls back on other nodes' endpoints"
	ipvsPicksOthers   = "externalTrafficPolicy is Local, under which IPVS mode picks other endpoints than the other modes"
)

// Compare adds the ways in which kube-proxy's rules differ from what the agent would do.
// Nil rules forward nothing.
func (ds Differences) Compare(theirs *Rules, a Agent) error {
	claims, contested, err := a.claims()
	if err != nil {
		return err
	}
	theirs = cmp.Or(theirs, &Rules{Mode: a.Mode})
	missing, nodePortsServe := maps.Clone(claims), false
	for _, their := range theirs.Routes {
		c, claimed := claims[their.Socket]
		delete(missing, their.Socket)
		found := Differences{}
		if claimed {
			found.compareRoutes(their, theirs.Mode, c, a)
			nodePortsServe = nodePortsServe || (c.Kind == state.NodePort && !their.FromNode.Empty())
		} else {
			found.add(Difference{Service: their.Service, Cause: fmt.Sprint("only kube-proxy has the frontend ", their.Socket)}, "")
		}
		for d, detail := range found {
			// Where both proxies are known to have chosen the same Service, the contest explains nothing.
			if loser := contested[their.Socket]; loser != "" && (!claimed || their.Service != c.service.Name) {
				d, detail = Difference{loser, contestedFrontend, true}, fmt.Sprint("at ", their.Socket)
			}
			ds.add(d, detail)
		}
	}
	for socket, c := range missing {
		// IPVS has no virtual server for a NodePort that answers on no address.
		if c.Kind != state.NodePort || theirs.Mode != IPVS || len(theirs.NodePortAddrs)+len(a.Node.NodePortAddrs) > 0 {
			ds.add(Difference{Service: c.service.Name, Cause: "only Switchyard has the frontend " + socket.String()}, "")
		}
	}
	if nodePortsServe {
		ds.compareNodePortAddrs(theirs, a)
	}
	return nil
}

func (ds Differences) compareRoutes(their Route, mode Mode, c claim, a Agent) {
	our, at := a.route(c, mode), fmt.Sprint("at ", c.Socket)
	differs := func(format string, args ...any) {
		ds.add(Difference{Service: our.Service, Cause: fmt.Sprintf(format, args...)}, at)
	}
	deliberate := func(cause string) { ds.add(Difference{our.Service, cause, true}, at) }

	if own := a.route(c, a.Mode); !own.Endpoints.Equal(our.Endpoints) || !own.FromNode.Equal(our.FromNode) {
		deliberate(ipvsPicksOthers)
	}
	if mode == IPVS && our.Endpoints.Empty() && !their.Endpoints.Empty() && their.Endpoints.Equal(c.port.Cluster) {
		deliberate(leavesTheNode)
		return
	}
	for _, pair := range [...][2]state.Endpoints{{their.Endpoints, our.Endpoints}, {their.FromNode, our.FromNode}} {
		onlyTheirs, onlyOurs := pair[0].Diff(pair[1])
		for _, endpoint := range onlyTheirs {
			differs("only kube-proxy sends to %s", endpoint)
		}
		for _, endpoint := range onlyOurs {
			differs("only Switchyard sends to %s", endpoint)
		}
	}
	// With no endpoint anywhere, the rules record nothing more, and nothing more has an effect.
	if c.port.Cluster.Empty() || (their.FromNode.Empty() && !their.Local) {
		return
	}
	if their.Local != our.Local {
		field := map[bool]string{true: "internal", false: "external"}[c.Kind == state.ClusterIP]
		policy := map[bool]string{true: "Local", false: "Cluster"}
		differs("%sTrafficPolicy is %s in kube-proxy, and %s in Switchyard", field, policy[their.Local], policy[our.Local])
	}
	if their.FromNode.Empty() {
		return
	}
	if their.Affinity != our.Affinity {
		differs("session affinity is %s in kube-proxy, and %s in Switchyard", affinityText(their), affinityText(our))
	}
	if c.Kind == state.ClusterIP && their.Masquerade != our.Masquerade {
		ds.add(Difference{Cause: "the source of ClusterIP traffic is rewritten differently: compare clusterCIDR, detectLocalMode and masqueradeAll"},
			fmt.Sprintf("kube-proxy rewrites it %s, and Switchyard %s", their.Masquerade, our.Masquerade))
	}
	onlyTheirs, onlyOurs := admittedOnly(their, our, c), admittedOnly(our, their, c)
	switch {
	case their.Admitted == nil && our.Admitted != nil && len(c.service.SourceRanges) == 0:
		deliberate(noValidRange)
	case their.Admitted == nil && our.Admitted != nil && their.Repeated:
		deliberate(alsoExternalIP)
	default:
		if onlyTheirs != "" {
			differs("only kube-proxy admits %s", onlyTheirs)
		}
		if onlyOurs != "" {
			differs("only Switchyard admits %s", onlyOurs)
		}
	}
}

func affinityText(r Route) string {
	if r.Affinity == 0 {
		return "off"
	}
	return fmt.Sprintf("%.0f s", r.Affinity.Seconds())
}

// admittedOnly names the sources that one route admits and the other does not. It leaves
// out the Service's own load-balancer IPs, which both proxies add for the node's sake.
func admittedOnly(r, other Route, c claim) string {
	switch {
	case other.Admitted == nil:
		return ""
	case r.Admitted == nil && !other.Admitted.ContainsPrefix(netip.PrefixFrom(state.FamilyOf(c.Addr).Unspecified(), 0)):
		return "every source"
	}
	var only netipx.IPSetBuilder
	only.AddSet(r.Admitted)
	only.RemoveSet(other.Admitted)
	for _, addr := range c.service.LoadBalancerIPs {
		only.Remove(addr)
	}
	set, _ := only.IPSet() // all that went in is valid
	return join(set.Prefixes())
}

func (ds Differences) compareNodePortAddrs(theirs *Rules, a Agent) {
	onlyTheirs, onlyOurs := sorted.Of(slices.Clone(theirs.NodePortAddrs)...).Diff(sorted.Of(slices.Clone(a.nodePortAddrs())...))
	for proxy, addrs := range map[string][]netip.Addr{"kube-proxy": onlyTheirs, "Switchyard": onlyOurs} {
		if len(addrs) == 0 {
			continue
		}
		d := Difference{Cause: "NodePorts answer on some addresses only with " + proxy}
		switch {
		case theirs.Mode != a.Mode && (a.NodePortsByDefault || slices.Equal(addrs, []netip.Addr{loopback})):
			d.Cause, d.Deliberate = fmt.Sprintf("%s, because its mode is %s", d.Cause, map[string]Mode{"kube-proxy": theirs.Mode, "Switchyard": a.Mode}[proxy]), true
		case a.NodePortsOnPrimary && a.Node.Addr.IsLoopback():
			d.Cause, d.Deliberate = d.Cause+", because the Node has no primary address in that family", true
		}
		ds.add(d, "on "+join(addrs))
	}
}

func join[T fmt.Stringer](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, ", ")
}
