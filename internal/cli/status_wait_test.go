package cli

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// reply is one answer of a scripted replica: an error, or a fleet of one node.
type reply struct {
	node *pb.NodeStatus
	err  error
}

// scripted is a replica that gives its replies in turn, and then repeats the last.
type scripted struct {
	pb.UnimplementedInspectServer
	replies []reply
	calls   atomic.Int32
}

func (s *scripted) ListNodes(context.Context, *pb.ListNodesRequest) (*pb.ListNodesResponse, error) {
	r := s.replies[min(int(s.calls.Add(1)), len(s.replies))-1]
	return &pb.ListNodesResponse{Nodes: []*pb.NodeStatus{r.node}, Summary: &pb.FleetSummary{Nodes: 1}}, r.err
}

func TestStatusWaitsOutFaultsOfAReplica(t *testing.T) {
	var (
		starting  = reply{err: status.Error(codes.Unavailable, "starting")}
		forbidden = reply{err: status.Error(codes.PermissionDenied, "no role yet")}
		rejected  = reply{err: status.Error(codes.Unauthenticated, "bad token")}
		noAgent   = reply{node: &pb.NodeStatus{Name: "a\x1b", State: pb.NodeState_NODE_STATE_NO_AGENT}}
		noRules   = reply{node: &pb.NodeStatus{Name: "a", State: pb.NodeState_NODE_STATE_BEHIND}}
		churning  = reply{node: &pb.NodeStatus{Name: "a", State: pb.NodeState_NODE_STATE_BEHIND, LastSync: timestamppb.Now()}}
	)
	for name, c := range map[string]struct {
		replies               []reply
		wait                  string
		exit                  int
		stdout, stderr, error string
	}{
		"each state is said once, and a node needs its first rules": {
			replies: []reply{starting, starting, forbidden, noAgent, noAgent, noRules, churning}, wait: "1m", stdout: "Healthy",
			stderr: "Waiting: starting\nWaiting: no role yet\nWaiting: node a\\x1b (no agent)\nWaiting: node a (behind)\n",
		},
		"the last answer outlasts a later error": {
			replies: []reply{noAgent, starting}, wait: "3s", exit: BadNews, stdout: "no agent", stderr: "this answer is older",
		},
		"with no answer, the last error is given": {replies: []reply{forbidden, starting}, wait: "3s", error: "no answer in 3s: starting"},
		"a rejected token ends it":                {replies: []reply{rejected, churning}, wait: "1m", error: "bad token"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var stdout, stderr strings.Builder
			tool := New(strings.Fields(serve(t, &scripted{replies: c.replies}) + " status --interval=100ms --wait=" + c.wait))
			tool.Root.SilenceUsage, tool.Root.SilenceErrors = true, true
			tool.Root.SetOut(&stdout)
			tool.Root.SetErr(&stderr)
			err := tool.Root.ExecuteContext(t.Context())
			if (err != nil) != (c.error != "") || (err != nil && !strings.Contains(err.Error(), c.error)) {
				t.Errorf("got the error %v, want %q", err, c.error)
			}
			if tool.ExitStatus() != c.exit || !strings.Contains(stdout.String(), c.stdout) || !strings.Contains(stderr.String(), c.stderr) {
				t.Errorf("got exit status %d with\n%s%s\nwant %d with %q and %q", tool.ExitStatus(), &stderr, &stdout, c.exit, c.stderr, c.stdout)
			}
		})
	}
}
