package dashboard

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/switchyard-proxy/switchyard/internal/verdict"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	statusLife = time.Second
	// mostCauses bounds the causes in a fleet status.
	mostCauses = 5
)

// fleetStatus is the whole fleet at one time, arranged for the overview. It is immutable.
type fleetStatus struct {
	taken     time.Time
	replicas  []*pb.ReplicaStatus
	nodes     []*pb.NodeStatus // by zone, then name
	zones     []zone
	layout    string // changes when zones does
	causes    []tally[cause]
	agents    []tally[agent]
	migration *pb.Migration   // nil unless one is under way
	troubles  []string        // as `switchyard status` has them
	guard     *pb.GuardStatus // nil if there is no hold and no outage
}

type zone struct {
	Name  string   `json:"name"`
	Nodes []string `json:"nodes"`
}

// cause is an error that nodes report. Service is empty if a whole sync failed.
type cause struct {
	Service string `json:"service"`
	Error   string `json:"error"`
}

type agent struct {
	Mode    string `json:"mode"`
	Version string `json:"version"`
}

// tally is how many nodes have something in common.
type tally[T comparable] struct {
	Of    T      `json:"of"`
	Nodes int    `json:"nodes"`
	text  string // for an order among equals
}

func (a *api) readStatus(ctx context.Context) (*fleetStatus, error) {
	c, byZone := &fleetStatus{zones: []zone{}}, map[string][]*pb.NodeStatus{}
	var summary *pb.FleetSummary
	for token, more := "", true; more; more = token != "" {
		page, err := a.inspect.ListNodes(ctx, &pb.ListNodesRequest{PageSize: largestPage, PageToken: token})
		if err != nil {
			return nil, err
		}
		// Pages are sorted by name.
		for _, node := range page.GetNodes() {
			byZone[node.GetZone()] = append(byZone[node.GetZone()], node)
		}
		c.replicas, summary, token = page.GetReplicas(), page.GetSummary(), page.GetNextPageToken()
	}
	for _, name := range slices.Sorted(maps.Keys(byZone)) {
		c.nodes = append(c.nodes, byZone[name]...)
	}
	c.guard, c.migration = summary.GetGuard(), summary.GetMigration()
	c.troubles = verdict.Usual.Troubles(&pb.ListNodesResponse{Nodes: c.nodes, Replicas: c.replicas, Summary: summary})
	layout, causes, agents := xxh3.New(), map[cause]int{}, map[agent]int{}
	for i, node := range c.nodes {
		if i == 0 || node.GetZone() != c.nodes[i-1].GetZone() {
			c.zones = append(c.zones, zone{Name: node.GetZone()})
		}
		z := &c.zones[len(c.zones)-1]
		z.Nodes = append(z.Nodes, node.GetName())
		_, _ = layout.WriteString(node.GetZone() + "\x00" + node.GetName() + "\x00") // cannot fail
		if node.GetMode() != "" {
			agents[agent{node.GetMode(), node.GetVersion()}]++
		}
		if node.GetError() != "" {
			causes[cause{Error: node.GetError()}]++
		}
		for _, fault := range node.GetFaults() {
			causes[cause{fault.GetService(), fault.GetCause()}]++
		}
	}
	c.layout, c.causes, c.agents = strconv.FormatUint(layout.Sum64(), 16), commonest(causes, mostCauses), commonest(agents, len(agents))
	c.taken = time.Now()
	return c, nil
}

func commonest[T comparable](counts map[T]int, most int) []tally[T] {
	tallies := make([]tally[T], 0, len(counts))
	for key, nodes := range counts {
		tallies = append(tallies, tally[T]{key, nodes, fmt.Sprint(key)})
	}
	slices.SortFunc(tallies, func(a, b tally[T]) int { return cmp.Or(cmp.Compare(b.Nodes, a.Nodes), cmp.Compare(a.text, b.text)) })
	return tallies[:min(len(tallies), most)]
}
