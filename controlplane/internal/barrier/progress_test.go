package barrier

import (
	"maps"
	"slices"
	"testing"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func TestABarrierStopsWaitingOnlyForNodesThatItHasSeenGo(t *testing.T) {
	p := newProgress()
	p.add(update{response: &pb.ConfirmResponse{Connected: []string{"deleted", "lingering", "staying"}, Absent: []string{"unheard-of"}}})
	step := func(wanted, counted, want []string) {
		t.Helper()
		var fleetStatus fleet.Status
		for _, name := range counted {
			fleetStatus.Nodes = append(fleetStatus.Nodes, &pb.NodeStatus{Name: name})
		}
		p.dropDeparted(func(node string) bool { return slices.Contains(wanted, node) }, fleetStatus)
		if got := slices.Sorted(maps.Keys(p.expected)); !slices.Equal(got, want) {
			t.Errorf("it waits for %q, want %q", got, want)
		}
	}
	all := []string{"deleted", "lingering", "staying"}
	step([]string{"deleted", "staying"}, all, []string{"deleted", "lingering", "staying", "unheard-of"})
	step([]string{"staying"}, all, []string{"lingering", "staying", "unheard-of"})
	step([]string{"staying"}, nil, []string{"staying", "unheard-of"})
}
