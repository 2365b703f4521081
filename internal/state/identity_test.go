package state_test

import (
	"testing"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

func identity(uids ...string) *pb.ClusterIdentity { return &pb.ClusterIdentity{ServiceUids: uids} }

func TestWhichViewsAreAnotherClusters(t *testing.T) {
	for _, c := range []struct {
		name             string
		held, offered    *pb.ClusterIdentity
		hasNode, refused bool
	}{
		{"another cluster", identity("a", "b"), identity("c"), false, true},
		{"a cluster with no Service yet", identity("a"), identity(), false, true},
		{"another cluster that the node has joined", identity("a"), identity("c"), true, false},
		{"one Service in common", identity("a", "b"), identity("b", "c"), false, false},
		{"a first view, or a released replica's before", nil, identity("c"), false, false},
		{"manifests, or a released replica", identity("a"), nil, false, false},
	} {
		offered := state.Stack{state.Cluster: state.NewEntry(state.Unnamed, state.EncodeCluster(nil, c.offered), nil)}
		if c.hasNode {
			offered[state.Own] = state.NewEntry(state.Unnamed, fullNode().Encode(), nil)
		}
		if err := offered.CheckCluster(c.held); (err != nil) != c.refused {
			t.Errorf("%s: got %v, want a refusal to be %t", c.name, err, c.refused)
		}
	}
}
