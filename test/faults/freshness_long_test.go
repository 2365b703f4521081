//go:build integration && long

package faults

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab/apiserver"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

func TestWatchesThatDeliverNothingMakeAReplicaStale(t *testing.T) {
	s := newStage(t, harness.APIServer)
	replica := s.startReplicas(1, gated)[0]
	s.startAgent()
	inspector := harness.Inspect(t, replica.Address)

	replica.gate.set(gateFault{lag: true})
	s.backWeb(s.b)
	s.timed("turning stale", func() {
		s.timed("catching up by a listing", func() { s.expectWeb(s.b) })
		inspector.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_STALE)
	})

	replica.gate.set(gateFault{})
	s.backWeb(s.c)
	s.expectWeb(s.c)
	s.timed("turning fresh", func() { inspector.AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC) })
}

var serviceProbe = request{"probe", "services"}

// expectNoListing runs f, and wants the replica to come out of it fresh, with no new listing of slices.
func (s *stage) expectNoListing(r *replica, f func()) {
	s.t.Helper()
	listings := r.gate.count(sliceListing)
	f()
	s.awaitRequests(r.gate, serviceProbe, r.gate.count(serviceProbe)+3)
	harness.Inspect(s.t, r.Address).AwaitState(s.node.Name, pb.NodeState_NODE_STATE_IN_SYNC)
	if more := r.gate.count(sliceListing) - listings; more > 0 {
		s.t.Errorf("the replica has listed slices %d more times", more)
	}
}

func TestWatchesOutliveRefusedReadsAndAPauseOfEtcd(t *testing.T) {
	s := newStage(t, harness.APIServer)
	replica := s.startReplicas(1, gated)[0]
	s.startAgent()
	s.expectNoListing(replica, func() {
		s.must(s.API.Etcd.Freeze())
		s.awaitLog(replica.Process, "Lost contact with the API server")
		s.must(s.API.Etcd.Thaw())
	})
	s.expectNoListing(replica, func() {
		replica.gate.set(gateFault{throttleProbes: true})
		s.awaitRequests(replica.gate, serviceProbe, replica.gate.count(serviceProbe)+8)
	})
	s.backWeb(s.b)
	s.expectWeb(s.b)
}

func TestWatchesOfAQuietClusterStayFresh(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--watch-cache=true", "--watch-cache=false"} {
		t.Run(flag, func(t *testing.T) {
			s := newStage(t, harness.Manifests)
			api, err := apiserver.Start(t.Context(), s.AddHost("api-server"), flag)
			s.must(err)
			s.API, s.Store = api, api
			s.Apply(append(s.web.BackedBy(s.a), objects.Node(s.node, ""))...)
			replica := s.startReplicas(1, gated)[0]
			s.startAgent()

			// These raise the server's version of Services, and the replica's watch leaves them out.
			foreign := objects.NewService("foreign").Label("service.kubernetes.io/service-proxy-name", "other")
			foreign.Spec.ClusterIP, foreign.Spec.ClusterIPs = corev1.ClusterIPNone, []string{corev1.ClusterIPNone}
			s.expectNoListing(replica, func() {
				// This outlasts the time in which a replica with no proof of delivery turns stale.
				for began := time.Now(); time.Since(began) < 45*time.Second; time.Sleep(3 * time.Second) {
					s.Apply(foreign.Label("round", fmt.Sprint(time.Now().Unix())))
				}
			})
			if strings.Contains(s.agent.Log(), "The replica has lost the API server") {
				t.Error("the replica has been stale")
			}
			t.Logf("%d small reads and short watches", replica.gate.count(request{verb: "probe"}))
			s.backWeb(s.b)
			s.expectWeb(s.b)
		})
	}
}
