package fleet

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// otherCluster is the error in the status of a refused node.
var otherCluster = state.ErrOtherCluster.Error()

// refusal keeps a node in the fleet's status while its agent keeps being turned
// away. The node has neither a stream nor a Node, so nothing else would show it.
type refusal struct {
	hello  *pb.Hello
	at     time.Time
	expiry *time.Timer
}

// Refuse shows a node of another cluster as failing, until it joins or stops
// trying. It reports whether that is new.
func (f *Fleet) Refuse(hello *pb.Hello) (first bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	name, r := hello.GetNode(), &refusal{hello: hello, at: time.Now()}
	r.expiry = time.AfterFunc(reportTimeout, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.refused[name] == r {
			delete(f.refused, name)
		}
	})
	previous := f.refused[name]
	if previous != nil {
		previous.expiry.Stop()
	}
	f.refused[name] = r
	return previous == nil
}

func (r *refusal) status(replica string, now time.Time) *pb.NodeStatus {
	return &pb.NodeStatus{
		Name: r.hello.GetNode(), State: pb.NodeState_NODE_STATE_FAILING, Error: otherCluster,
		Mode: r.hello.GetMode(), Version: r.hello.GetVersion(), Replica: replica, ReportAge: durationpb.New(now.Sub(r.at)),
	}
}
