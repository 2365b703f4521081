//go:build integration

package smoke

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

// grpcurl runs the real program, which has only reflection to go by.
func (s *stage) grpcurl(request string, args ...string) string {
	s.t.Helper()
	flags := []string{"-plaintext", "-connect-timeout=60"}
	if request != "" {
		flags = append(flags, "-d", request)
	}
	command := s.replica.Host.Command("grpcurl", append(append(flags, s.replica.Address), args...)...)
	command.Env = []string{} // a proxy named there cannot be reached from a lab
	output, err := s.replica.Host.Net.Output(command)
	s.must(err)
	return output
}

func TestGrpcurlShowsANodesView(t *testing.T) {
	s := newStage(t, harness.Manifests)
	service := objects.NewService("web").Families(lab.IPv4).NodePort().ExternalLocal()
	s.Apply(append(service.BackedBy(s.a, s.b), objects.Node(s.nodeA, "east"))...)
	s.start()

	type (
		frontend struct{ Kind, Address string }
		port     struct {
			Name, Protocol                   string
			Frontends                        []frontend
			ClusterEndpoints, LocalEndpoints []string
		}
		view struct {
			Name, Family, ExternalTrafficPolicy string
			Ports                               []port
		}
		summary struct {
			Node, Zone string
			Addresses  []string
		}
	)
	var gotSummary summary
	views := map[string]view{}
	output := s.grpcurl(`{"node":"node-a"}`, "switchyard.v1.Inspect/GetSnapshot")
	for messages := json.NewDecoder(strings.NewReader(output)); messages.More(); {
		message := struct {
			Summary  *summary
			Services []view
		}{Summary: &gotSummary}
		s.must(messages.Decode(&message))
		for _, v := range message.Services {
			views[v.Name] = v
		}
	}

	if diff := cmp.Diff(summary{"node-a", "east", s.nodeA.IP.Strings()}, gotSummary); diff != "" {
		t.Errorf("the summary (-want +got):\n%s", diff)
	}
	a, b := s.a.Addr(objects.PodPort).String(), s.b.Addr(objects.PodPort).String()
	want := view{"default/web", "IPv4", "Local", []port{{
		Name: "tcp-80", Protocol: "PROTOCOL_TCP",
		Frontends: []frontend{
			{"ClusterIP", service.Target(lab.IPv4).Address.String()}, {"NodePort", fmt.Sprint(":", service.Spec.Ports[0].NodePort)},
		},
		ClusterEndpoints: []string{a, b}, LocalEndpoints: []string{a},
	}}}
	if diff := cmp.Diff(want, views["default/web"]); diff != "" {
		t.Errorf("the Service (-want +got):\n%s", diff)
	}
}

func TestGrpcurlShowsEachAgentsHealthAndLastSync(t *testing.T) {
	s := newStage(t, harness.Manifests)
	s.AddNode("without-an-agent")
	began := time.Now()
	s.startBoth()
	for _, node := range s.nodes() {
		s.fleet.AwaitState(node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
	}

	type row struct {
		Name, State, Mode string
		Healthy           bool
	}
	var fleet struct {
		Nodes []struct {
			row
			LastSync time.Time
		}
	}
	s.must(json.Unmarshal([]byte(s.grpcurl("", "switchyard.v1.Inspect/ListNodes")), &fleet))
	var rows []row
	for _, node := range fleet.Nodes {
		rows = append(rows, node.row)
		if synced := node.LastSync.After(began) && node.LastSync.Before(time.Now()); synced != node.Healthy {
			t.Errorf("%s last synced at %s, in a test that began at %s", node.Name, node.LastSync, began)
		}
	}
	want := []row{
		{"node-a", "NODE_STATE_IN_SYNC", "iptables", true},
		{"node-b", "NODE_STATE_IN_SYNC", "iptables", true},
		{"without-an-agent", "NODE_STATE_NO_AGENT", "", false},
	}
	if diff := cmp.Diff(want, rows); diff != "" {
		t.Errorf("the fleet (-want +got):\n%s", diff)
	}
}

func TestGrpcurlDescribesTheProtocolWithItsComments(t *testing.T) {
	s := newStage(t, harness.Manifests)
	for symbol, comment := range map[string]string{
		"switchyard.v1.Inspect":    "// GetSnapshot streams what one node should forward",
		"switchyard.v1.Feed":       "// Watch is an agent's one stream.",
		"switchyard.v1.NodeStatus": "// When it last wrote its kernel successfully",
	} {
		if got := s.grpcurl("", "describe", symbol); !strings.Contains(got, comment) {
			t.Errorf("the description of %s lacks %q:\n%s", symbol, comment, got)
		}
	}
	if got := s.grpcurl("", "grpc.health.v1.Health/Check"); !strings.Contains(got, `"SERVING"`) {
		t.Errorf("the health service says %s", got)
	}
}
