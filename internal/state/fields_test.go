package state_test

import (
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/switchyard-proxy/switchyard/internal/state"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
	"github.com/switchyard-proxy/switchyard/test/vary"
)

// A field that Encode, a decoder, Resolve or Equal forgets would be dropped while
// the node reports that it is in sync. These tests vary every field by reflection.
// If one fails for a new field, handle the field there and give it a value here.

func addrs(text string) []netip.Addr      { return []netip.Addr{netip.MustParseAddr(text)} }
func prefixes(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }

func fullSpec() *state.Spec {
	return &state.Spec{
		Ports: []state.PortSpec{{Name: "dns", Protocol: state.UDP, Port: 53, NodePort: 30053}},
		Families: []state.Addresses{{
			ClusterIP: netip.MustParseAddr("10.96.0.10"), ExternalIPs: addrs("192.0.2.10"), LoadBalancerIPs: addrs("192.0.2.20"),
			Restricted: true, SourceRanges: prefixes("10.0.0.0/8"), HostIPs: addrs("192.0.2.10"),
		}},
		InternalLocal: true, ExternalLocal: true, Affinity: time.Minute, HealthCheckPort: 31000,
		Conflicts: []state.Socket{{Addr: netip.MustParseAddr("192.0.2.20"), Protocol: state.UDP, Port: 53}},
	}
}

func fullNode() *state.Node {
	return &state.Node{Name: "n", Zone: "east", Addrs: addrs("10.0.0.5"), PodCIDRs: prefixes("10.244.0.0/24"), Eligible: true}
}

func fullEndpoint() state.Endpoint {
	return state.Endpoint{PortName: "dns", Role: state.RoleLocal, Target: netip.MustParseAddrPort("10.244.0.7:5353"), Draining: true, Unplaced: true}
}

func resolve(t *testing.T, spec *state.Spec, local state.Endpoint) *state.Service {
	t.Helper()
	selected := func(target string) []state.Record {
		return []state.Record{state.Endpoint{PortName: "dns", Role: state.RoleCluster, Target: netip.MustParseAddrPort(target)}.Encode()}
	}
	inCluster := local
	inCluster.Role = state.RoleCluster
	service, err := state.Stack{
		state.NewEntry("a/b", spec.Encode(), []state.Record{inCluster.Encode()}),
		state.NewEntry("a/b", "", selected("10.244.2.7:5353")),
		state.NewEntry("a/b", "", []state.Record{local.Encode()}),
	}.Resolve(state.IPv4)
	if err != nil {
		t.Fatal(err)
	}
	return service
}

func survives[T any](t *testing.T, example func() T, roundTrip func(T) (T, error)) {
	t.Helper()
	for field, sent := range vary.Each(example) {
		got, err := roundTrip(sent)
		if diff := cmp.Diff(sent, got, cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{}, netip.Prefix{})); diff != "" || err != nil {
			t.Errorf("%T with another %s is not decoded as it was encoded (error %v):\n%s", sent, field, err, diff)
		}
	}
}

func TestEveryFieldSurvivesTheWire(t *testing.T) {
	survives(t, fullSpec, func(spec *state.Spec) (*state.Spec, error) {
		decoded, err := state.DecodeSpec(spec.Encode())
		return &decoded, err
	})
	survives(t, fullNode, func(node *state.Node) (*state.Node, error) {
		decoded, err := state.Stack{state.Own: state.NewEntry(state.Unnamed, node.Encode(), nil)}.Node()
		return &decoded, err
	})
	survives(t, fullEndpoint, func(e state.Endpoint) (state.Endpoint, error) { return state.DecodeEndpoint(e.Encode()) })
	survives(t, func() state.Versions { return state.Versions{} }, func(v state.Versions) (state.Versions, error) {
		return state.VersionsFromProto(v.Proto()), nil
	})
}

func TestEveryFieldOfTheProtocolsRecordsIsWritten(t *testing.T) {
	var check func(protoreflect.Message)
	check = func(message protoreflect.Message) {
		fields := message.Descriptor().Fields()
		for i := range fields.Len() {
			switch field := fields.Get(i); {
			case field.Name() == "min_capability": // no field needs a newer agent yet
			case !message.Has(field):
				t.Errorf("%s is not written", field.FullName())
			case field.Message() != nil && field.IsList():
				check(message.Get(field).List().Get(0).Message())
			case field.Message() != nil:
				check(message.Get(field).Message())
			}
		}
	}
	for record, message := range map[state.Record]proto.Message{
		fullSpec().Encode():     &pb.ServiceRecord{},
		fullNode().Encode():     &pb.NodeRecord{},
		fullEndpoint().Encode(): &pb.EndpointRecord{},
		state.EncodeCluster(prefixes("10.96.0.0/12"), identity("a")): &pb.ClusterRecord{},
	} {
		if err := proto.Unmarshal([]byte(record), message); err != nil {
			t.Fatal(err)
		}
		check(message.ProtoReflect())
	}
}

func TestEveryFieldReachesTheResolvedService(t *testing.T) {
	before := resolve(t, fullSpec(), fullEndpoint())
	for field, spec := range vary.Each(fullSpec) {
		if reflect.DeepEqual(before, resolve(t, spec, fullEndpoint())) {
			t.Errorf("Resolve ignores Spec%s", field)
		}
	}
	for field, endpoint := range vary.Each(fullEndpoint) {
		if reflect.DeepEqual(before, resolve(t, fullSpec(), endpoint)) {
			t.Errorf("Resolve ignores Endpoint%s", field)
		}
	}
	// The first frontend is the ClusterIP, whose kind is zero.
	before.Ports[0].Frontends = before.Ports[0].Frontends[1:]
	for _, field := range vary.Unset(before) {
		t.Errorf("Resolve does not set Service%s", field)
	}
}

func TestEqualComparesEveryField(t *testing.T) {
	example := func() *state.Service { return resolve(t, fullSpec(), fullEndpoint()) }
	if !example().Equal(example()) {
		t.Error("a Service differs from its copy")
	}
	for field, other := range vary.Each(example) {
		if example().Equal(other) {
			t.Errorf("Equal ignores Service%s", field)
		}
	}
}
