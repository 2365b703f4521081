package barrier

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/fleet"
	"github.com/switchyard-proxy/switchyard/internal/pause"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// waitGone waits until no node picks an IP, or ctx ends. Package drain covers the
// live nodes, so the others only need to be absent both before and after that.
func (s *Service) waitGone(ctx context.Context, addr netip.Addr, skipDown bool) *pb.WaitResponse {
	response := &pb.WaitResponse{}
	for before := s.freshStatus(ctx); ; {
		result := s.Drains.Await(ctx, addr)
		after := s.freshStatus(ctx)
		// If the time has run out at the start of another try, the last one still says why.
		if !result.Gone && len(result.PickedBy)+len(result.Late) == 0 && response.GetStragglerCount() > 0 {
			return response
		}
		response = &pb.WaitResponse{UsedBy: result.PickedBy, Shadows: after.Summary.GetShadow()}
		for _, node := range after.Nodes {
			isolated := slices.IndexFunc(node.GetFaults(), fleet.Isolated)
			switch down := fleet.Down(node); {
			case node.GetState() == pb.NodeState_NODE_STATE_SHADOW:
				continue
			case down && skipDown:
				response.Down++
				continue
			case unasked(node) || (!skipDown && unasked(before.Node(node.GetName()))) || slices.Contains(result.Late, node.GetName()):
				response.Stragglers = append(response.Stragglers, &pb.Straggler{Node: node.GetName(), Reason: fleet.WhyUnconfirmed(node)})
			case slices.Contains(result.Unasked, after.Address(node.GetReplica())):
				reason := "its replica " + node.GetReplica() + " cannot be asked, or is of release 0.1.0"
				response.Stragglers = append(response.Stragglers, &pb.Straggler{Node: node.GetName(), Reason: reason})
			case isolated >= 0:
				reason := "it cannot program " + node.GetFaults()[isolated].GetService() + ", whose old rules may have the IP"
				response.Stragglers = append(response.Stragglers, &pb.Straggler{Node: node.GetName(), Reason: reason})
			}
			response.Nodes++
		}
		limitStragglers(response)
		if response.Done = result.Gone && response.GetStragglerCount() == 0; response.GetDone() || !pause.For(ctx, firstReplyTimeout/2) {
			return response
		}
		before = after
	}
}

// unasked reports whether a drain may have left a node out. Its status may be nil.
func unasked(node *pb.NodeStatus) bool {
	proxy := node.GetProxy()
	return fleet.Down(node) || node.GetState() == pb.NodeState_NODE_STATE_STALE || proxy == pb.Proxy_PROXY_STANDBY ||
		(proxy == pb.Proxy_PROXY_KUBE_PROXY && node.GetState() != pb.NodeState_NODE_STATE_SHADOW)
}

// freshStatus also works once ctx has ended, when it is needed to say who is late.
func (s *Service) freshStatus(ctx context.Context) fleet.Status {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	s.Peers.Refresh(ctx)
	return s.Peers.Status()
}

func limitStragglers(response *pb.WaitResponse) {
	response.StragglerCount = uint32(len(response.Stragglers))
	response.Stragglers = response.Stragglers[:min(len(response.Stragglers), maxStragglers)]
}
