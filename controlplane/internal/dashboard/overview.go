package dashboard

import (
	"cmp"
	"math/bits"
	"net/http"
	"slices"
	"sort"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	usualWorst = 25
	mostWorst  = 500
	// mostFound bounds the Services that a search lists.
	mostFound = 6
)

// overview is all that the fleet's page shows, in a few bytes for each node.
type overview struct {
	Time     time.Time      `json:"time"`
	Troubles []string       `json:"troubles"`
	Replicas []message      `json:"replicas"`
	Causes   []tally[cause] `json:"causes"`
	Agents   []tally[agent] `json:"agents"`
	// Migration is left out unless one is under way.
	Migration *message `json:"migration,omitempty"`
	// Guard is left out unless there is a hold or an outage.
	Guard *message `json:"guard,omitempty"`

	// Zones is left out for a caller that has this layout already.
	Layout string `json:"layout"`
	Zones  []zone `json:"zones,omitzero"`

	// These have one entry for each node, in the order of Zones.
	States   string  `json:"states"`   // a NodeState's number
	Selected string  `json:"selected"` // 1 if the filters select it, else 0
	Troubled string  `json:"troubled"` // 1 if it needs attention, else 0
	LagMs    []int64 `json:"lagMs"`

	// These two are the worst of those selected.
	Worst   []message `json:"worst"`
	Remarks []remark  `json:"remarks"`
	// Services is left out unless there is a search.
	Services *message `json:"services,omitempty"`
}

// remark is what `switchyard status` says of a node.
type remark struct {
	Troubled bool   `json:"troubled"`
	Cause    string `json:"cause"`
}

type judged struct {
	Status message `json:"status"`
	remark
}

func judge(node *pb.NodeStatus, replicas []*pb.ReplicaStatus) judged {
	return judged{message{node}, remark{verdict.Usual.NeedsAttention(node), verdict.Cause(node, replicas)}}
}

func (a *api) overview(r *http.Request, q query) (overview, error) {
	limit, err := q.count("limit", usualWorst, mostWorst)
	if err != nil {
		return overview{}, err
	}
	wanted, err := q.states()
	if err != nil {
		return overview{}, err
	}
	c, err := a.status.get(r.Context(), statusLife, a.readStatus)
	if err != nil {
		return overview{}, err
	}
	o := overview{
		Time: c.taken.UTC(), Troubles: append([]string{}, c.troubles...), Remarks: []remark{}, Replicas: messages(c.replicas), Causes: c.causes, Agents: c.agents,
		Layout: c.layout, LagMs: make([]int64, len(c.nodes)),
	}
	if c.migration != nil {
		o.Migration = &message{c.migration}
	}
	if c.guard != nil {
		o.Guard = &message{c.guard}
	}
	if q.Get("layout") != c.layout {
		o.Zones = c.zones
	}
	var worst []*pb.NodeStatus
	states, selected, troubled, search := make([]byte, len(c.nodes)), make([]byte, len(c.nodes)), make([]byte, len(c.nodes)), q.search()
	for i, node := range c.nodes {
		states[i], selected[i], troubled[i], o.LagMs[i] = '0'+byte(node.GetState()), '0', '0', node.GetLag().AsDuration().Milliseconds()
		if verdict.Usual.NeedsAttention(node) {
			troubled[i] = '1'
		}
		if (len(wanted) == 0 || slices.Contains(wanted, node.GetState())) && search.findsNode(node) {
			selected[i], worst = '1', keepWorst(worst, node, limit)
		}
	}
	o.States, o.Selected, o.Troubled, o.Worst = string(states), string(selected), string(troubled), messages(worst)
	for _, node := range worst {
		o.Remarks = append(o.Remarks, judge(node, c.replicas).remark)
	}
	if search != "" {
		var found *pb.ListServicesResponse
		found, err = a.inspect.ListServices(r.Context(), &pb.ListServicesRequest{Search: string(search), PageSize: mostFound})
		o.Services = &message{found}
	}
	return o, err
}

// keepWorst adds a node to a sorted list of at most limit, behind its equals.
func keepWorst(worst []*pb.NodeStatus, node *pb.NodeStatus, limit int) []*pb.NodeStatus {
	if len(worst) == limit && (limit == 0 || worseFirst(node, worst[limit-1]) >= 0) {
		return worst
	}
	place := sort.Search(len(worst), func(i int) bool { return worseFirst(node, worst[i]) < 0 })
	return slices.Insert(worst[:min(len(worst), limit-1)], place, node)
}

func (s search) findsNode(node *pb.NodeStatus) bool {
	return s.findsIn(node.GetName(), node.GetZone(), node.GetReplica(), node.GetMode(), node.GetVersion(), node.GetError()) ||
		slices.ContainsFunc(node.GetFaults(), func(f *pb.ServiceFault) bool { return s.findsIn(f.GetService(), f.GetCause()) })
}

var severity = [...]int{
	pb.NodeState_NODE_STATE_FAILING: 4, pb.NodeState_NODE_STATE_STALE: 3, pb.NodeState_NODE_STATE_DISCONNECTED: 2, pb.NodeState_NODE_STATE_NO_AGENT: 1,
	pb.NodeState_NODE_STATE_SHADOW: 0,
}

// worseFirst keeps the list still. It ignores normal lags, and tells others apart
// only by powers of two, since replicas measure them at different moments.
func worseFirst(a, b *pb.NodeStatus) int {
	weight := func(node *pb.NodeStatus) int {
		if state := int(node.GetState()); state < len(severity) {
			return severity[state]
		}
		return len(severity) // from a newer replica, and so not known to be harmless
	}
	lateness := func(node *pb.NodeStatus) int {
		if node.GetState() != pb.NodeState_NODE_STATE_BEHIND {
			return 0
		}
		return bits.Len64(uint64(node.GetLag().AsDuration() / verdict.DefaultMaxLag))
	}
	return cmp.Or(cmp.Compare(weight(b), weight(a)), cmp.Compare(lateness(b), lateness(a)), cmp.Compare(b.GetFaultCount(), a.GetFaultCount()))
}
