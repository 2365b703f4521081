package show

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// NodeStates lists the states, the worst first.
var NodeStates = []pb.NodeState{
	pb.NodeState_NODE_STATE_FAILING, pb.NodeState_NODE_STATE_STALE, pb.NodeState_NODE_STATE_DISCONNECTED,
	pb.NodeState_NODE_STATE_NO_AGENT, pb.NodeState_NODE_STATE_BEHIND, pb.NodeState_NODE_STATE_SHADOW, pb.NodeState_NODE_STATE_IN_SYNC,
}

// Status says how to judge and list a fleet.
type Status struct {
	verdict.Standard
	// All lists nodes that are well too, and Limit, unless 0, bounds the list.
	All   bool
	Limit int
	// Details prints errors and faults whole, below the list.
	Details bool
	Now     time.Time
}

// Pending says in one line what keeps a fleet from being healthy. It leaves out
// times, so that it changes only when a node or a replica changes its state.
func (s Status) Pending(fleet *pb.ListNodesResponse) string {
	parts := s.EndpointTroubles(fleet)
	for _, replica := range fleet.GetReplicas() {
		if verdict.NotServing(replica) {
			parts = append(parts, fmt.Sprintf("replica %s (%s)", Text(replica.GetName()), verdict.Word(replica.GetState())))
		}
	}
	if fleet.GetSummary().GetNodes() == 0 {
		parts = append(parts, verdict.EmptyFleet)
	}
	troubled := map[pb.NodeState][]string{}
	for _, node := range fleet.GetNodes() {
		if s.NeedsAttention(node) {
			troubled[node.GetState()] = append(troubled[node.GetState()], node.GetName())
		}
	}
	for _, state := range NodeStates {
		why := verdict.Word(state)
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
		for _, node := range slices.SortedStableFunc(slices.Values(fleet.GetNodes()), WorseFirst) {
			if s.NeedsAttention(node) {
				troubled = append(troubled, node)
			} else {
				well = append(well, node)
			}
		}
		p.verdict(fleet, s)
		p.tally(fleet.GetSummary())
		p.guard(fleet.GetSummary().GetGuard())
		p.line("")
		p.replicas(fleet.GetReplicas())
		if s.All {
			troubled = append(troubled, well...)
		}
		p.nodes(troubled, s, fleet)
	})
}

// WorseFirst orders nodes as a status lists them.
func WorseFirst(a, b *pb.NodeStatus) int {
	return cmp.Or(
		cmp.Compare(slices.Index(NodeStates, a.GetState()), slices.Index(NodeStates, b.GetState())),
		cmp.Compare(b.GetLag().AsDuration(), a.GetLag().AsDuration()),
		cmp.Compare(b.GetFaultCount(), a.GetFaultCount()),
	)
}

func (p *page) verdict(fleet *pb.ListNodesResponse, s Status) {
	if troubles := s.Troubles(fleet); len(troubles) > 0 {
		p.line("%s %s", p.paint(bad, "Needs attention:"), strings.Join(troubles, ", "))
	} else {
		p.line("%s %s, %s", p.paint(good, "Healthy:"), s.Nodes(fleet), verdict.Count(len(fleet.GetReplicas()), "replica"))
	}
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
			parts = append(parts, fmt.Sprint(n, " ", verdict.Word(state)))
		}
	}
	if lag := s.GetMaxLag().AsDuration(); lag > 0 {
		parts[len(parts)-1] += "; the longest lag is " + verdict.Brief(lag)
	}
	p.line("Fleet: %s", strings.Join(parts, ", "))
	if m := s.GetMigration(); m != nil {
		p.line("Migration: %d of %s moved, %d moving, %d on kube-proxy",
			m.GetMoved(), verdict.Count(m.GetMoved()+m.GetMoving()+m.GetWaiting(), "node"), m.GetMoving(), m.GetWaiting())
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
		return "no replica knows of an agent"
	}
	parts := []string{verdict.Word(node.GetState())}
	if proxy := proxies[node.GetProxy()]; proxy != "" {
		parts = append(parts, "served by "+proxy)
	}
	if why := verdict.Cause(node, nil); why != "" {
		parts = append(parts, why)
	}
	return Text(strings.Join(parts, "; "))
}

func (p *page) replicas(replicas []*pb.ReplicaStatus) {
	rows := [][]string{p.header("REPLICA", "STATE", "AGENTS", "SERVICES", "TO KERNEL (P50/P99)", "VERSION")}
	for _, r := range replicas {
		row := []string{r.GetName(), p.paint(good, verdict.Word(r.GetState())), fmt.Sprint(r.GetStreams()), fmt.Sprint(r.GetServices()), "-", r.GetVersion()}
		if verdict.NotServing(r) {
			row[1] = p.paint(bad, verdict.Word(r.GetState()))
		}
		if history := r.GetPropagation(); len(history) > 0 {
			latest := history[len(history)-1]
			row[4] = verdict.Brief(latest.GetP50().AsDuration()) + " / " + verdict.Brief(latest.GetP99().AsDuration())
		}
		switch r.GetState() {
		case pb.ReplicaState_REPLICA_STATE_UNREACHABLE, pb.ReplicaState_REPLICA_STATE_MISSING:
			row = append(row[:2], "-", "-", "-", "-", verdict.Clip(r.GetError()))
		case pb.ReplicaState_REPLICA_STATE_STALE:
			row = append(row, "no contact with the API server for "+verdict.Brief(r.GetContactAge().AsDuration()))
		}
		rows = append(rows, row)
	}
	p.table("", rows)
}

func (p *page) nodes(nodes []*pb.NodeStatus, s Status, fleet *pb.ListNodesResponse) {
	if len(nodes) == 0 {
		return
	}
	listed := nodes[:min(len(nodes), cmp.Or(s.Limit, len(nodes)))]
	// The column is of no use once Switchyard serves every node alone.
	showsProxy := fleet.GetSummary().GetMigration() != nil ||
		slices.ContainsFunc(listed, func(n *pb.NodeStatus) bool { return n.GetProxy() == pb.Proxy_PROXY_DRAINING })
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
			lastSync = verdict.Brief(s.Now.Sub(n.GetLastSync().AsTime())) + " ago"
		}
		if n.GetLag() != nil {
			lag = verdict.Brief(n.GetLag().AsDuration())
		}
		row := []string{n.GetName(), p.paint(t, verdict.Word(n.GetState())), n.GetZone(), n.GetMode(), n.GetVersion(), n.GetReplica(), lastSync, lag}
		if showsProxy {
			row = append(row, proxies[n.GetProxy()])
		}
		for i := range row {
			row[i] = cmp.Or(row[i], "-")
		}
		rows = append(rows, append(row, verdict.Cause(n, fleet.GetReplicas())))
	}
	p.line("")
	p.table("", rows)
	if rest := len(nodes) - len(listed); rest > 0 {
		p.line("%s", p.paint(faint, fmt.Sprintf("and %d more; --limit=0 lists them all", rest)))
	}
	for _, n := range listed {
		if all := verdict.Complaints(n); s.Details && len(all) > 0 {
			p.line("\n%s\n  %s", p.paint(heading, n.GetName()), strings.Join(all, "\n  "))
		}
	}
}
