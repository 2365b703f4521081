//go:build integration

package smoke

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestOneEndpointCostsOneSmallMessageAndOneChain(t *testing.T) {
	s := newStage(t, harness.APIServer)
	fakes := s.AddFakePods("fake-pods", s.nodes()...)
	service, endpoints := objects.NewService("web").Families(lab.IPv4), fakes.Endpoints(0, 100)
	for i := range endpoints {
		endpoints[i].Node = fakes.Name // one that names no node may be local, and so has a chain of its own
	}
	s.Apply(service.Backed(endpoints...)...)
	for i := range 10 {
		s.Apply(objects.NewService(fmt.Sprint("bystander-", i)).Backed(fakes.Endpoints(1000+i, 3)...)...)
	}
	s.startBoth()
	syncing := time.Now()
	s.AwaitSync()
	var before []*pb.NodeStatus
	for _, node := range s.nodes() {
		before = append(before, s.fleet.AwaitState(node.Name, pb.NodeState_NODE_STATE_IN_SYNC))
		s.must(node.IPTables().RecordRestore())
	}
	metrics := harness.ReplicaMetrics(t, s.replica)
	messages := -metrics.Value("switchyard_sent_messages_total")

	leaving := &endpoints[42]
	*leaving = leaving.With(false, false, false)
	s.Apply(service.Slices("main", endpoints...)...)

	for i, node := range s.nodes() {
		after := s.fleet.AwaitNode(node.Name, func(status *pb.NodeStatus) bool {
			return status.GetAppliedRevision() > before[i].GetAppliedRevision()
		})
		sent := after.GetSentBytes() - before[i].GetSentBytes()
		t.Logf("%s was sent %d bytes", node, sent)
		if sent < 40 || sent > 120 {
			t.Errorf("%s was sent %d bytes, want about 100", node, sent)
		}

		restores, err := node.IPTables().Recorded()
		s.must(err)
		if len(restores) != 1 {
			t.Fatalf("%s ran iptables-restore %d times, want once: %q", node, len(restores), restores)
		}
		chains, destinations := readRestore(restores[0])
		if len(chains) != 1 || len(destinations) != 99 || slices.Contains(destinations, fmt.Sprint(leaving.IP[lab.IPv4], ":", objects.PodPort)) {
			t.Errorf("%s wrote %d endpoints to the chains %v, want the other 99 to one chain:\n%s", node, len(destinations), chains, restores[0])
		}
	}

	// On a slow machine each stream also gets a heartbeat for every five seconds of silence.
	messages += metrics.Value("switchyard_sent_messages_total")
	if heartbeats := 2 * float64(time.Since(syncing)/(5*time.Second)); messages < 2 || messages > 2+heartbeats {
		t.Errorf("two nodes were sent %v messages, want one each and at most %v heartbeats", messages, heartbeats)
	}
}

// readRestore returns the chains that a script touches, and where its rules send connections.
func readRestore(script string) (chains, destinations []string) {
	for line := range strings.Lines(script) {
		words := strings.Fields(line)
		if declared, ok := strings.CutPrefix(words[0], ":"); ok {
			chains = append(chains, declared)
		} else if strings.HasPrefix(words[0], "-") {
			chains = append(chains, words[1])
		}
		if at := slices.Index(words, "--to-destination"); at >= 0 {
			destinations = append(destinations, words[at+1])
		}
	}
	slices.Sort(chains)
	return slices.Compact(chains), destinations
}
