//go:build integration

package faults

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/harness"
	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
	"github.com/switchyard-proxy/switchyard/test/lab/proxy"
)

// future is a field number, an enum value and a capability that no release has.
const future = 99

// fromTheFuture gives a message a field that this release does not know.
func fromTheFuture[M proto.Message](m M) M {
	m.ProtoReflect().SetUnknown(protowire.AppendString(protowire.AppendTag(nil, future, protowire.BytesType), "from a later release"))
	return m
}

// puppet is a replica that says what a test tells it to.
type puppet struct {
	pb.UnimplementedFeedServer
	stage *stage
	calls chan *call
}

// call is one of the agent's streams to a puppet.
type call struct {
	pb.Feed_WatchServer
	stage   *stage
	hello   *pb.Hello
	reports chan *pb.Report
	hangUp  chan struct{}
}

// startPuppet starts one, and an agent that knows no other replica.
func (s *stage) startPuppet() *puppet {
	s.t.Helper()
	host := s.AddHost("puppet")
	listener, err := host.Net.Listen("tcp", host.Addr(proxy.GRPCPort).String())
	s.must(err)
	p, server := &puppet{stage: s, calls: make(chan *call)}, grpc.NewServer()
	pb.RegisterFeedServer(server, p)
	go func() { _ = server.Serve(listener) }()
	s.t.Cleanup(server.Stop)
	s.agent = s.StartProxyAs(harness.Switchyard, s.mode, s.node, "--control-plane="+listener.Addr().String())
	return p
}

func (p *puppet) Watch(stream pb.Feed_WatchServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	c := &call{stream, p.stage, first.GetHello(), make(chan *pb.Report, 1000), make(chan struct{})}
	_ = stream.Send(fromTheFuture(&pb.WatchResponse{Welcome: fromTheFuture(&pb.Welcome{Replica: "puppet", Capability: future})}))
	go func() {
		for request, err := stream.Recv(); err == nil; request, err = stream.Recv() {
			c.reports <- request.GetReport()
		}
	}()
	for calls := p.calls; ; {
		select {
		case calls <- c:
			calls = nil
		case <-c.hangUp:
			return errors.New("the puppet hangs up")
		case <-stream.Context().Done():
			return nil
		}
	}
}

// answer waits for the agent's next stream.
func (p *puppet) answer() (c *call) {
	p.stage.t.Helper()
	p.stage.eventually(func() error {
		select {
		case c = <-p.calls:
			return nil
		default:
			return errors.New("the agent has not called")
		}
	})
	return c
}

func (c *call) say(commit *pb.Commit, patches ...*pb.Patch) {
	c.stage.t.Helper()
	c.stage.must(c.Send(fromTheFuture(&pb.WatchResponse{Patches: patches, Commit: commit})))
}

func (c *call) awaitReport(holds func(*pb.Report) bool) {
	c.stage.t.Helper()
	var last *pb.Report
	c.stage.eventually(func() error {
		for len(c.reports) > 0 {
			if last = <-c.reports; holds(last) {
				return nil
			}
		}
		return fmt.Errorf("the last report is not as wanted: %v", last)
	})
}

func commit(revision uint64) *pb.Commit { return fromTheFuture(&pb.Commit{Revision: revision}) }

// wholeLayer returns a patch that replaces the cluster layer.
func wholeLayer(entries ...*state.Entry) *pb.Patch {
	patch, digest := fromTheFuture(&pb.Patch{Layer: pb.Layer_LAYER_CLUSTER, Clear: true}), state.Digest{}
	for _, entry := range entries {
		patch.Changes, digest = append(patch.Changes, fromTheFuture(state.Diff(entry.Name(), nil, entry))), digest.Plus(entry.Digest())
	}
	patch.Digest = digest.Bytes()
	return patch
}

// futureEntry returns a Service as a later release might send it. Only the pod
// a is in a role that this one knows.
func (s *stage) futureEntry(service *objects.Service, edit func(*pb.ServiceRecord)) *state.Entry {
	header := &pb.ServiceRecord{Ports: []*pb.PortRecord{
		fromTheFuture(&pb.PortRecord{Name: "known", Protocol: pb.Protocol_PROTOCOL_TCP, Port: objects.ServicePort}),
		{Name: "unknown", Protocol: future, Port: objects.ServicePort + 1},
	}}
	var endpoints []state.Record
	for _, family := range lab.Families {
		header.Families = append(header.Families, fromTheFuture(&pb.FamilyRecord{ClusterIp: service.IP(objects.ClusterIP)[family].AsSlice()}))
		for pod, role := range map[*lab.Pod]pb.Role{s.a: pb.Role_ROLE_CLUSTER, s.b: future} {
			for _, port := range header.Ports {
				endpoints = append(endpoints, state.Record(state.Marshal(fromTheFuture(&pb.EndpointRecord{
					PortName: port.Name, Role: role, Address: pod.IP[family].AsSlice(), Port: objects.PodPort,
				}))))
			}
		}
	}
	if edit != nil {
		edit(header)
	}
	return state.NewEntry(state.Name("default/"+service.Name), state.Record(state.Marshal(fromTheFuture(header))), endpoints)
}

func TestAnAgentServesWhatItUnderstandsOfALaterRelease(t *testing.T) {
	s := newStage(t, harness.Manifests)
	puppet, guarded := s.startPuppet(), objects.NewService("guarded")
	web := s.futureEntry(s.web, nil)
	c := puppet.answer()
	c.say(commit(1), wholeLayer(web, s.futureEntry(guarded, nil)))
	s.expectWeb(s.a)
	s.expect(s.client, guarded, s.a)
	s.expectUnanswered(s.client, lab.TCP.To(s.web.IP(objects.ClusterIP)[lab.IPv4], objects.ServicePort+1))

	// A restriction that the agent cannot read must not leave the Service open.
	traffic := s.startTraffic()
	restricted := wholeLayer(web, s.futureEntry(guarded, func(r *pb.ServiceRecord) { r.MinCapability = future }))
	c.say(commit(2), restricted)
	s.expectGone(guarded)
	c.awaitReport(func(r *pb.Report) bool {
		return r.GetAppliedRevision() == 2 && r.GetHealthy() && len(r.GetFaults()) == 1 && r.GetFaults()[0].GetService() == "default/guarded"
	})
	s.awaitLog(s.agent, "upgrade the agent")

	// The checkpoint keeps the fields that the agent cannot read, so it resumes for nothing.
	s.must(s.agent.Stop())
	s.must(s.agent.Restart())
	c = puppet.answer()
	if held := c.hello.GetDigests().GetCluster(); string(held) != string(restricted.GetDigest()) {
		t.Errorf("after a restart the agent holds %x, want %x", held, restricted.GetDigest())
	}
	s.eventually(func() error {
		_, err := s.node.GetOK(t.Context(), agentReadiness)
		return err
	})
	s.expectUnanswered(s.client, guarded.Target(lab.IPv4))
	c = puppet.redial(c)
	c.say(commit(3), wholeLayer(web, s.futureEntry(guarded, nil)))
	s.expect(s.client, guarded, s.a)
	s.expectUnbroken(traffic, s.a)
}

// redial ends a stream, and returns the next.
func (p *puppet) redial(c *call) *call {
	p.stage.t.Helper()
	close(c.hangUp)
	return p.answer()
}

func TestAnUpdateThatIsCutShortOrWrongRemovesNothing(t *testing.T) {
	s := newStage(t, harness.Manifests)
	puppet, good := s.startPuppet(), wholeLayer(s.futureEntry(s.web, nil))
	c := puppet.answer()
	c.say(commit(1), good)
	s.expectWeb(s.a)
	traffic := s.startTraffic()
	holdsTheGoodView := func(after string) {
		t.Helper()
		if held := c.hello.GetDigests().GetCluster(); string(held) != string(good.GetDigest()) {
			t.Fatalf("after %s the agent holds %x, want %x", after, held, good.GetDigest())
		}
	}

	// Each of these would empty the view.
	const received = "switchyard_agent_received_bytes_total"
	before := s.metrics.Value(received)
	c.say(nil, wholeLayer())
	s.metrics.AwaitAtLeast(before+1, received)
	c = puppet.redial(c)
	holdsTheGoodView("a stream cut before its commit")
	for name, patches := range map[string][]*pb.Patch{
		"a wrong digest":   {{Layer: pb.Layer_LAYER_CLUSTER, Clear: true, Digest: good.GetDigest()}},
		"no digest":        {{Layer: pb.Layer_LAYER_CLUSTER, Clear: true}},
		"an unknown layer": {wholeLayer(), {Layer: future, Clear: true}},
	} {
		c.say(commit(2), patches...)
		c = puppet.answer()
		holdsTheGoodView(name)
	}
	s.awaitMetric(s.metrics, 3, "switchyard_agent_digest_mismatches_total")
	_, err := s.node.GetOK(t.Context(), agentReadiness)
	s.must(err)
	s.expectUnbroken(traffic, s.a)

	c.say(commit(3), wholeLayer())
	s.expectGone(s.web)
}

func TestUnderChurnAnAgentReportsAsSeldomAsItIsAsked(t *testing.T) {
	const period, burst = 5 * time.Second, 2
	s := newStage(t, harness.Manifests)
	c, layer := s.startPuppet().answer(), wholeLayer(s.futureEntry(s.web, nil))
	s.must(c.Send(&pb.WatchResponse{Heartbeat: &pb.Heartbeat{ReportPeriod: durationpb.New(period)}}))
	c.say(commit(1), layer)
	c.awaitReport(func(r *pb.Report) bool { return r.GetAppliedRevision() == 1 })

	revision, began := uint64(1), time.Now()
	for ; time.Since(began) < 8*time.Second; time.Sleep(100 * time.Millisecond) {
		revision++
		c.say(commit(revision), layer)
	}
	if got, most := len(c.reports), burst+int(time.Since(began)/period); got > most {
		t.Errorf("the agent sent %d reports, want at most %d", got, most)
	}
	c.awaitReport(func(r *pb.Report) bool { return r.GetAppliedRevision() == revision })
}

func TestAReplicaServesAnAgentOfALaterRelease(t *testing.T) {
	s := newStage(t, harness.Manifests)
	fleet := harness.Inspect(t, s.startReplicas(1, direct)[0].Address)
	stream, err := pb.NewFeedClient(fleet.Conn).Watch(t.Context())
	s.must(err)
	send := func(request *pb.WatchRequest) { s.must(stream.Send(fromTheFuture(request))) }
	send(&pb.WatchRequest{Kind: &pb.WatchRequest_Hello{Hello: fromTheFuture(&pb.Hello{
		Node: s.node.Name, Capability: future, Mode: "future", Digests: fromTheFuture(&pb.Digests{}), Versions: fromTheFuture(&pb.Versions{}),
	})}})

	var view state.View
	for _, pod := range []*lab.Pod{s.a, s.b} {
		s.backWeb(pod)
		update, response := view.Begin(), &pb.WatchResponse{}
		for response.GetCommit() == nil {
			response, err = stream.Recv()
			s.must(err)
			for _, patch := range response.GetPatches() {
				s.must(update.Add(patch))
			}
		}
		s.must(update.Commit(nil))
		web, err := view.Stack("default/web").Resolve(state.IPv4)
		s.must(err)
		if got, want := fmt.Sprint(web.Ports[0].Cluster), fmt.Sprint([]netip.AddrPort{pod.Addr(objects.PodPort)}); got != want {
			t.Errorf("web's endpoints are %s, want %s", got, want)
		}

		revision := response.GetCommit().GetRevision()
		send(&pb.WatchRequest{}) // of a kind that only the unknown field tells
		send(&pb.WatchRequest{Kind: &pb.WatchRequest_Report{Report: fromTheFuture(&pb.Report{
			ReceivedRevision: revision, AppliedRevision: revision, AppliedDigests: view.Digests().Proto(), Healthy: true,
			Faults: []*pb.ServiceFault{{Service: "default/web", Kind: future}}, FaultCount: 1, ListenerFaults: []*pb.ListenerFault{{Kind: future}},
		})}})
		fleet.AwaitNode(s.node.Name, func(n *pb.NodeStatus) bool {
			return n.GetState() == pb.NodeState_NODE_STATE_IN_SYNC && n.GetHealthy() && n.GetAppliedRevision() == revision
		})
	}
}
