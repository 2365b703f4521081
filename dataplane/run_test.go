//go:build integration

package dataplane_test

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/switchyard-proxy/switchyard/dataplane"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/checkpoint"
	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/lab/netns"
)

func TestMain(m *testing.M) { netns.Main(m) }

// staleReplica sends a view and a question. It says that it is stale, so that the agent looks for another.
type staleReplica struct {
	pb.UnimplementedFeedServer
	entry    *state.Entry
	answered chan struct{}
}

func (r staleReplica) Watch(stream pb.Feed_WatchServer) error {
	patch := &pb.Patch{Layer: state.Cluster.Proto(), Changes: []*pb.Change{state.Diff(r.entry.Name(), nil, r.entry)}, Digest: r.entry.Digest().Bytes()}
	err := stream.Send(&pb.WatchResponse{
		Patches: []*pb.Patch{patch}, Commit: &pb.Commit{Revision: 1}, Heartbeat: &pb.Heartbeat{Stale: true}, Question: &pb.Question{Id: 1},
	})
	for err == nil {
		var request *pb.WatchRequest
		if request, err = stream.Recv(); request.GetAnswer() != nil {
			close(r.answered)
		}
	}
	return err
}

// agentGoroutines returns the stacks that have the test's label and contain a text.
func agentGoroutines(containing string) (stacks []string) {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1)
	for stack := range strings.SplitSeq(profile.String(), "\n\n") {
		if strings.Contains(stack, `"part":"agent"`) && strings.Contains(stack, containing) {
			stacks = append(stacks, stack)
		}
	}
	return stacks
}

func TestRunReturnsOnlyWhenItsGoroutinesHaveEnded(t *testing.T) {
	spec := state.Spec{
		Ports: []state.PortSpec{{Protocol: state.UDP, Port: 53}}, HealthCheckPort: 30054,
		Families: []state.Addresses{{ClusterIP: netip.MustParseAddr("10.96.0.10")}},
	}
	replica := staleReplica{entry: state.NewEntry("default/dns", spec.Encode(), nil), answered: make(chan struct{})}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	pb.RegisterFeedServer(server, replica)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	config := dataplane.DefaultConfig()
	config.Node, config.Mode, config.StateDir = "node-a", dataplane.NFTables, t.TempDir()
	config.ControlPlane, config.Insecure, config.Conntrack = []string{listener.Addr().String()}, true, dataplane.ConntrackConfig{}
	// This page is slow to end, so it is still running unless Run waits for it.
	pageStarted := make(chan struct{})
	config.Pages = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		close(pageStarted)
		<-r.Context().Done()
		time.Sleep(3 * time.Second)
	})

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	const ours = "switchyard/dataplane"
	go func() {
		defer cancel()
		select {
		case <-replica.answered:
		case <-ctx.Done():
			return
		}
		go func() {
			if response, err := http.Get("http://" + config.MetricsAddress + "/slow"); err == nil {
				response.Body.Close()
			}
		}()
		<-pageStarted
		if len(agentGoroutines(ours)) == 0 {
			t.Error("the running agent's goroutines are not recognised")
		}
	}()
	pprof.Do(ctx, pprof.Labels("part", "agent"), func(ctx context.Context) { err = dataplane.Run(ctx, config) })
	if err != nil {
		t.Fatal(err)
	}
	if left := agentGoroutines(ours); len(left) > 0 {
		t.Fatalf("Run has returned, and these still run:\n%s", strings.Join(left, "\n\n"))
	}
	store := checkpoint.NewStore(config.StateDir, config.Node)
	if saved, err := store.Load(); saved == nil || saved.View[state.Cluster].Digest() != replica.entry.Digest() {
		t.Errorf("the checkpoint lacks the last update: %v, %v", saved, err)
	}
	// Libraries let some of their own goroutines end a moment after they are closed.
	for deadline := time.Now().Add(time.Minute); len(agentGoroutines("")) > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("these never end:\n%s", strings.Join(agentGoroutines(""), "\n\n"))
		}
	}
}
