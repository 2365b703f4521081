package state

import (
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// ErrOtherCluster is why a node must not take a view.
var ErrOtherCluster = errors.New("the replica serves another cluster, which has no such Node; the node keeps its rules")

// Identity reads the stack of Unnamed. It returns nil if the view does not say which cluster it is of.
func (s Stack) Identity() *pb.ClusterIdentity {
	var r pb.ClusterRecord
	if proto.Unmarshal([]byte(s[Cluster].Header()), &r) != nil {
		return nil // ServiceCIDRs reports that
	}
	return r.GetIdentity()
}

// CheckCluster reads the stack of Unnamed in a view that is offered to a node, given
// the identity in the view that the node holds. It returns ErrOtherCluster if the
// clusters are known to differ, unless the node has joined the new one.
func (s Stack) CheckCluster(held *pb.ClusterIdentity) error {
	known := held.GetServiceUids()
	if len(known) == 0 || s[Own] != nil {
		return nil
	}
	offered := s.Identity()
	if offered == nil || slices.ContainsFunc(offered.GetServiceUids(), func(uid string) bool { return slices.Contains(known, uid) }) {
		return nil
	}
	return ErrOtherCluster
}
