package show

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// NodeStates lists the states, the worst first.
var NodeStates = []pb.NodeState{
	pb.NodeState_NODE_STATE_FAILING, pb.NodeState_NODE_STATE_STALE, pb.NodeState_NODE_STATE_DISCONNECTED,
	pb.NodeState_NODE_STATE_NO_AGENT, pb.NodeState_NODE_STATE_BEHIND, pb.NodeState_NODE_STATE_SHADOW, pb.NodeState_NODE_STATE_IN_SYNC,
}

// maxDetail keeps a node's row from swamping a table.
const maxDetail = 120

// Status says how to judge and list a fleet.
type Status struct {
	// MaxLag is how far behind a node may be before it needs attention.
	MaxLag time.Duration
	// NeedsFirstSync says that a node may be behind only once its agent has written the kernel.
	NeedsFirstSync bool
	// NeedsLiveAgent says that a shadow will not do.
	NeedsLiveAgent bool
	// Filtered says that the nodes are only some of the fleet's.
	Filtered bool
	// All lists nodes that are well too, and Limit, unless 0, bounds the list.
	All   bool
	Limit int
	// Details prints errors and faults whole, below the list.
	Details bool
	Now     time.Time
}

// NeedsAttention reports whether a node keeps the fleet from being healthy.
func (s Status) NeedsAttention(node *pb.NodeStatus) bool {
	switch {
	case node.GetFaultCount() > 0:
		return true
	case node.GetState() == pb.NodeState_NODE_STATE_SHADOW:
		return s.NeedsLiveAgent
	case node.GetState() == pb.NodeState_NODE_STATE_BEHIND:
		return node.GetLag().AsDuration() > s.MaxLag || (s.NeedsFirstSync && node.GetLastSync() == nil)
	}
	return node.GetState() != pb.NodeState_NODE_STATE_IN_SYNC
}

func notServing(replica *pb.ReplicaStatus) bool {
	return replica.GetState() != pb.ReplicaState_REPLICA_STATE_SERVING
}

// EmptyFleet says why there is no node to speak of.
const EmptyFleet = "no agent has connected, and no Node matches the replicas' --agent-node-selector"

// Healthy reports whether there is a fleet, every replica serves, and neither a listed node nor the endpoints need attention.
func (s Status) Healthy(fleet *pb.ListNodesResponse) bool {
	return fleet.GetSummary().GetNodes() > 0 && len(s.endpointTroubles(fleet)) == 0 &&
		!slices.ContainsFunc(fleet.GetNodes(), s.NeedsAttention) && !slices.ContainsFunc(fleet.GetReplicas(), notServing)
}

// Pending says in one line what keeps a fleet from being healthy. It leaves out
// times, so that it changes only when a node or a replica changes its state.
func (s Status) Pending(fleet *pb.ListNodesResponse) string {
	parts := s.endpointTroubles(fleet)
	for _, replica := range fleet.GetReplicas() {
		if notServing(replica) {
			parts = append(parts, fmt.Sprintf("replica %s (%s)", Text(replica.GetName()), Word(replica.GetState())))
		}
	}
	if fleet.GetSummary().GetNodes() == 0 {
		parts = append(parts, EmptyFleet)
	}
	troubled := map[pb.NodeState][]string{}
	for _, node := range fleet.GetNodes() {
		if s.NeedsAttention(node) {
			troubled[node.GetState()] = append(troubled[node.GetState()], node.GetName())
		}
	}
	for _, state := range NodeStates {
		why := Word(state)
		if state == pb.NodeState_NODE_STATE_IN_SYNC {
			why = "no health-check port"
		}
		if names := troubled[state]; len(names) == 1 {
			parts = append(parts, fmt.Sprintf("node %s (%s)", Text(names[0]), why))
		} else if len(names) > 1 {
			parts = append(parts, fmt.Sprintf("%d nodes (%s)", len(names), why))
		}
	}
	return strings.Join(parts, ", ")
}

// Status prints a summary, the replicas, and the nodes that need attention.
func (p Printer) Status(fleet *pb.ListNodesResponse, s Status) error {
	return render(p, fleet, func(p *page, fleet *pb.ListNodesResponse) {
		var troubled, well []*pb.NodeStatus
		for _, node := range slices.SortedStableFunc(slices.Values(fleet.GetNodes()), worseFirst) {
			if s.NeedsAttention(node) {
				troubled = append(troubled, node)
			} else {
				well = append(well, node)
			}
		}
		p.verdict(fleet, s, len(troubled))
		p.tally(fleet.GetSummary())
		p.guard(fleet.GetSummary().GetGuard())
		p.line("")
		p.replicas(fleet.GetReplicas())
		if s.All {
			troubled = append(troubled, well...)
		}
		p.nodes(troubled, s, fleet.GetSummary().GetMigration() != nil)
	})
}

func worseFirst(a, b *pb.NodeStatus) int {
	return cmp.Or(
		cmp.Compare(slices.Index(NodeStates, a.GetState()), slices.Index(NodeStates, b.GetState())),
		cmp.Compare(b.GetLag().AsDuration(), a.GetLag().AsDuration()),
		cmp.Compare(b.GetFaultCount(), a.GetFaultCount()),
	)
}

func (p *page) verdict(fleet *pb.ListNodesResponse, s Status, troubled int) {
	noun := "node"
	if s.Filtered {
		noun = "selected node"
	}
	nodes, replicas := count(len(fleet.GetNodes()), noun), count(len(fleet.GetReplicas()), "replica")
	if s.Healthy(fleet) {
		p.line("%s %s, %s", p.paint(good, "Healthy:"), nodes, replicas)
		return
	}
	parts := s.endpointTroubles(fleet)
	if fleet.GetSummary().GetNodes() == 0 {
		parts = append(parts, EmptyFleet)
	} else if troubled > 0 {
		parts = append(parts, fmt.Sprintf("%d of %s", troubled, nodes))
	}
	if down := len(fleet.GetReplicas()) - len(slices.DeleteFunc(slices.Clone(fleet.GetReplicas()), notServing)); down > 0 {
		parts = append(parts, fmt.Sprintf("%d of %s", down, replicas))
	}
	p.line("%s %s", p.paint(bad, "Needs attention:"), strings.Join(parts, ", "))
}

func (p *page) tally(s *pb.FleetSummary) {
	parts := []string{fmt.Sprint(s.GetInSync(), " in sync")}
	others := map[pb.NodeState]uint32{
		pb.NodeState_NODE_STATE_FAILING: s.GetFailing(), pb.NodeState_NODE_STATE_STALE: s.GetStale(),
		pb.NodeState_NODE_STATE_DISCONNECTED: s.GetDisconnected(), pb.NodeState_NODE_STATE_NO_AGENT: s.GetNoAgent(),
		pb.NodeState_NODE_STATE_BEHIND: s.GetBehind(), pb.NodeState_NODE_STATE_SHADOW: s.GetShadow(),
	}
	for _, state := range NodeStates {
		if n := others[state]; n > 0 {
			parts = append(parts, fmt.Sprint(n, " ", Word(state)))
		}
	}
	if lag := s.GetMaxLag().AsDuration(); lag > 0 {
		parts[len(parts)-1] += "; the longest lag is " + brief(lag)
	}
	p.line("Fleet: %s", strings.Join(parts, ", "))
	if m := s.GetMigration(); m != nil {
		p.line("Migration: %d of %s moved, %d moving, %d on kube-proxy",
			m.GetMoved(), count(m.GetMoved()+m.GetMoving()+m.GetWaiting(), "node"), m.GetMoving(), m.GetWaiting())
	}
}

// proxies name whose rules take a node's new connections.
var proxies = map[pb.Proxy]string{
	pb.Proxy_PROXY_KUBE_PROXY: "kube-proxy", pb.Proxy_PROXY_STANDBY: "kube-proxy, until it stops",
	pb.Proxy_PROXY_BOTH: "Switchyard, beside kube-proxy", pb.Proxy_PROXY_DRAINING: "Switchyard, draining IPVS",
	pb.Proxy_PROXY_SWITCHYARD: "Switchyard", pb.Proxy_PROXY_NONE: "none found",
}

// Trouble says in one line what state a node is in, and why. The node may be nil.
func Trouble(node *pb.NodeStatus) string {
	if node == nil {
		return "no agent has connected"
	}
	parts := []string{Word(node.GetState())}
	if proxy := proxies[node.GetProxy()]; proxy != "" {
		parts = append(parts, "served by "+proxy)
	}
	if why := detail(node); why != "" {
		parts = append(parts, why)
	}
	return Text(strings.Join(parts, "; "))
}

func (p *page) replicas(replicas []*pb.ReplicaStatus) {
	rows := [][]string{p.header("REPLICA", "STATE", "AGENTS", "SERVICES", "TO KERNEL (P50/P99)", "VERSION")}
	for _, r := range replicas {
		row := []string{r.GetName(), p.paint(good, Word(r.GetState())), fmt.Sprint(r.GetStreams()), fmt.Sprint(r.GetServices()), "-", r.GetVersion()}
		if notServing(r) {
			row[1] = p.paint(bad, Word(r.GetState()))
		}
		if history := r.GetPropagation(); len(history) > 0 {
			latest := history[len(history)-1]
			row[4] = brief(latest.GetP50().AsDuration()) + " / " + brief(latest.GetP99().AsDuration())
		}
		switch r.GetState() {
		case pb.ReplicaState_REPLICA_STATE_UNREACHABLE, pb.ReplicaState_REPLICA_STATE_MISSING:
			row = append(row[:2], "-", "-", "-", "-", clip(r.GetError()))
		case pb.ReplicaState_REPLICA_STATE_STALE:
			row = append(row, "no contact with the API server for "+brief(r.GetContactAge().AsDuration()))
		}
		rows = append(rows, row)
	}
	p.table("", rows)
}

func (p *page) nodes(nodes []*pb.NodeStatus, s Status, migrating bool) {
	if len(nodes) == 0 {
		return
	}
	listed := nodes[:min(len(nodes), cmp.Or(s.Limit, len(nodes)))]
	// The column is of no use once Switchyard serves every node alone.
	showsProxy := migrating || slices.ContainsFunc(listed, func(n *pb.NodeStatus) bool { return n.GetProxy() == pb.Proxy_PROXY_DRAINING })
	rows := [][]string{p.header("NODE", "STATE", "ZONE", "MODE", "VERSION", "REPLICA", "LAST SYNC", "LAG")}
	if showsProxy {
		rows[0] = append(rows[0], p.header("SERVED BY")...)
	}
	rows[0] = append(rows[0], p.header("DETAIL")...)
	for _, n := range listed {
		t, lastSync, lag := good, "", ""
		if n.GetState() == pb.NodeState_NODE_STATE_FAILING {
			t = bad
		} else if s.NeedsAttention(n) {
			t = doubt
		}
		if n.GetLastSync() != nil {
			lastSync = brief(s.Now.Sub(n.GetLastSync().AsTime())) + " ago"
		}
		if n.GetLag() != nil {
			lag = brief(n.GetLag().AsDuration())
		}
		row := []string{n.GetName(), p.paint(t, Word(n.GetState())), n.GetZone(), n.GetMode(), n.GetVersion(), n.GetReplica(), lastSync, lag}
		if showsProxy {
			row = append(row, proxies[n.GetProxy()])
		}
		for i := range row {
			row[i] = cmp.Or(row[i], "-")
		}
		rows = append(rows, append(row, detail(n)))
	}
	p.line("")
	p.table("", rows)
	if rest := len(nodes) - len(listed); rest > 0 {
		p.line("%s", p.paint(faint, fmt.Sprintf("and %d more; --limit=0 lists them all", rest)))
	}
	for _, n := range listed {
		if all := complaints(n); s.Details && len(all) > 0 {
			p.line("\n%s\n  %s", p.paint(heading, n.GetName()), strings.Join(all, "\n  "))
		}
	}
}

// complaints returns what a node's agent says is wrong.
func complaints(n *pb.NodeStatus) (all []string) {
	if n.GetError() != "" {
		all = append(all, n.GetError())
	}
	for _, fault := range n.GetFaults() {
		what := "is not programmed"
		if fault.GetKind() == pb.ServiceFault_KIND_HEALTH_PORT {
			what = "has no health-check port"
		}
		all = append(all, fmt.Sprintf("%s %s: %s", fault.GetService(), what, fault.GetCause()))
	}
	return all
}

func detail(n *pb.NodeStatus) string {
	switch state, all := n.GetState(), complaints(n); {
	case state == pb.NodeState_NODE_STATE_NO_AGENT:
		return "no agent has connected; look at its pod"
	case state == pb.NodeState_NODE_STATE_DISCONNECTED || state == pb.NodeState_NODE_STATE_STALE:
		return "last heard " + brief(n.GetReportAge().AsDuration()) + " ago"
	case len(all) == 0:
		return ""
	case len(all) == 1:
		return clip(all[0])
	default:
		return fmt.Sprintf("%s (and %d more)", clip(all[0]), len(all)-1+int(n.GetFaultCount())-len(n.GetFaults()))
	}
}

func clip(text string) string {
	if runes := []rune(text); len(runes) > maxDetail {
		return string(runes[:maxDetail-3]) + "..."
	}
	return text
}
