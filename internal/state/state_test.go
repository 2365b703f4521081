package state

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const web Name = "default/web"

func endpoint(role Role, target string) Record {
	return Endpoint{PortName: "dns", Role: role, Target: netip.MustParseAddrPort(target)}.Encode()
}

func header() *Spec {
	return &Spec{
		Ports:    []PortSpec{{Name: "dns", Protocol: UDP, Port: 53, NodePort: 30053}},
		Families: []Addresses{{ClusterIP: netip.MustParseAddr("10.96.0.10")}},
	}
}

func randomEntry(r *rand.Rand) *Entry {
	var records []Record
	for range r.IntN(6) {
		records = append(records, endpoint(RoleCluster, fmt.Sprintf("10.0.0.%d:53", r.IntN(8))))
	}
	return NewEntry(web, []Record{"", "one", "two"}[r.IntN(3)], records)
}

// The digests are on the wire and on disk, so they may never change.
func TestDigestsAndBucketsAreStable(t *testing.T) {
	entry := NewEntry(web, header().Encode(), []Record{endpoint(RoleCluster, "10.244.1.7:5353")})
	if got, want := fmt.Sprint(entry.Digest(), " ", web.Bucket()), "e5c5d4d0d441a455f34b224ee26d7ab5 19"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestApplyingADiffGivesItsTarget(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		from, to := randomEntry(r), randomEntry(r)
		got := from
		if change := Diff(web, from, to); change != nil {
			var err error
			if got, err = from.Apply(change); err != nil {
				t.Fatal(err)
			}
		}
		if got.Header() != to.Header() || !got.Endpoints().Equal(to.Endpoints()) || got.Digest() != to.Digest() {
			t.Fatalf("from %v got %v, want %v", from, got, to)
		}
	}
}

func TestEndpointRecordsAgreeWithTheGeneratedCode(t *testing.T) {
	for _, e := range []Endpoint{
		{Role: RoleCluster, Target: netip.MustParseAddrPort("10.0.0.1:1")},
		{PortName: strings.Repeat("p", 200), Role: RoleLocal, Target: netip.MustParseAddrPort("[fd00::1]:65535"), Draining: true, Unplaced: true},
	} {
		want := Marshal(&pb.EndpointRecord{
			PortName: e.PortName, Role: e.Role, Address: e.Target.Addr().AsSlice(), Port: uint32(e.Target.Port()), Draining: e.Draining, Unplaced: e.Unplaced,
		})
		if got := e.Encode(); got != Record(want) {
			t.Errorf("%v encodes as %x, want %x", e, got, want)
		}
		if got, err := DecodeEndpoint(withUnknownField(Record(want))); err != nil || got != e {
			t.Errorf("%v decodes as %v, %v", e, got, err)
		}
	}
}

func withUnknownField(record Record) Record {
	return Record(protowire.AppendString(protowire.AppendTag([]byte(record), 99, protowire.BytesType), "from a later release"))
}

func TestAHugeServiceTravelsInSmallPatches(t *testing.T) {
	var records []Record
	for i := range 100_000 {
		records = append(records, endpoint(RoleCluster, fmt.Sprintf("10.%d.%d.%d:53", i>>16, i>>8&255, i&255)))
	}
	want := NewEntry(web, header().Encode(), records)
	var view View
	update := view.Begin()
	for patch := range Patches(Cluster, []*pb.Change{Diff(web, nil, want)}) {
		if size := proto.Size(patch); size > PatchBytes+100 {
			t.Fatalf("a patch has %d bytes", size)
		}
		if err := update.Add(Compress(patch)); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(update.Add(&pb.Patch{Layer: Cluster.Proto(), Digest: want.Digest().Bytes()}), update.Commit(nil)); err != nil {
		t.Fatal(err)
	}
	if got := view[Cluster].Get(web); !got.Endpoints().Equal(want.Endpoints()) {
		t.Errorf("got %d endpoints, want %d", got.Endpoints().Len(), want.Endpoints().Len())
	}
}

func TestTriggerTimesSurviveCompression(t *testing.T) {
	update := new(View).Begin()
	change := &pb.Change{Service: "default/web", TriggeredUnixMs: []int64{1234}}
	if err := update.Add(Compress(&pb.Patch{Layer: Cluster.Proto(), Changes: slices.Repeat([]*pb.Change{change}, 100)})); err != nil {
		t.Fatal(err)
	}
	if got := update.Triggers["default/web"]; len(got) != 100 || got[0].UnixMilli() != 1234 {
		t.Errorf("got %v", got)
	}
}

func TestAnUpdateThatDoesNotFitChangesNothing(t *testing.T) {
	held, other := endpoint(RoleCluster, "10.0.0.1:53"), endpoint(RoleCluster, "10.0.0.2:53")
	entry := NewEntry(web, "header", []Record{held})
	change := func(c *pb.Change) []*pb.Change { c.Service = string(web); return []*pb.Change{c} }
	for name, patch := range map[string]*pb.Patch{
		"wrong digest":       {Clear: true, Digest: entry.Digest().Bytes()},
		"no digest":          {Clear: true},
		"short digest":       {Clear: true, Digest: []byte{1}},
		"removes the absent": {Changes: change(&pb.Change{Removed: [][]byte{[]byte(other)}}), Digest: entry.Digest().Bytes()},
		"adds the present":   {Changes: change(&pb.Change{Added: [][]byte{[]byte(held)}}), Digest: entry.Digest().Bytes()},
		"no such bucket":     {ClearBuckets: []uint32{BucketCount}, Digest: entry.Digest().Bytes()},
		"not compressed":     {Compressed: []byte("plain"), Digest: entry.Digest().Bytes()},
	} {
		var view View
		view[Cluster].Put(web, entry)
		patch.Layer = Cluster.Proto()
		update := view.Begin()
		err := update.Add(patch)
		if err == nil {
			err = update.Commit(nil)
		}
		if err == nil || view[Cluster].Get(web) != entry {
			t.Errorf("%s: got error %v and entry %v", name, err, view[Cluster].Get(web))
		}
	}
}

func TestNarrowerLayersReplaceTheClusterSet(t *testing.T) {
	cluster := NewEntry(web, header().Encode(), []Record{
		endpoint(RoleCluster, "10.0.0.1:53"), endpoint(RoleCluster, "10.0.0.2:53"), endpoint(RoleCluster, "10.0.0.3:53"),
		endpoint(RoleStillServing, "10.0.0.4:53"),
	})
	zone := NewEntry(web, "", []Record{endpoint(RoleCluster, "10.0.0.1:53"), endpoint(RoleCluster, "10.0.0.2:53")})
	local := NewEntry(web, "", []Record{endpoint(RoleLocal, "10.0.0.3:53")})
	hinted := NewEntry(web, "", []Record{endpoint(RoleCluster, "10.0.0.3:53")})
	const serving = " [10.0.0.1:53 10.0.0.2:53 10.0.0.3:53 10.0.0.4:53]"
	for want, stack := range map[string]Stack{
		"[10.0.0.1:53 10.0.0.2:53 10.0.0.3:53] []" + serving: {cluster},
		"[10.0.0.1:53 10.0.0.2:53] [10.0.0.3:53]" + serving:  {cluster, zone, local},
		"[10.0.0.3:53] []" + serving:                         {cluster, zone, hinted},
	} {
		service, err := stack.Resolve(IPv4)
		if err != nil {
			t.Fatal(err)
		}
		if port := service.Ports[0]; fmt.Sprint(port.Cluster, port.Local, port.Serving) != want {
			t.Errorf("got %v %v %v, want %s", port.Cluster, port.Local, port.Serving, want)
		}
		if service, err := stack.Resolve(IPv6); service != nil || err != nil {
			t.Errorf("in a family that it lacks: got %v, %v", service, err)
		}
	}
}

func TestWhatAnAgentDoesNotKnowNeverWidensAccess(t *testing.T) {
	clusterIP := []byte{10, 96, 0, 10}
	resolve := func(r *pb.ServiceRecord, endpoints ...Record) (*Service, error) {
		r.Families = append(r.Families, &pb.FamilyRecord{ClusterIp: clusterIP})
		r.Ports = append(r.Ports, &pb.PortRecord{Name: "dns", Protocol: pb.Protocol_PROTOCOL_UDP, Port: 53})
		return Stack{NewEntry(web, withUnknownField(Record(Marshal(r))), endpoints)}.Resolve(IPv4)
	}
	service, err := resolve(&pb.ServiceRecord{Ports: []*pb.PortRecord{{Name: "new", Protocol: 42, Port: 1}}}, endpoint(42, "10.0.0.1:53"))
	if err != nil || len(service.Ports) != 1 || service.Ports[0].Cluster.Len()+service.Ports[0].Local.Len() != 0 {
		t.Errorf("with an unknown protocol and role: got %+v, %v", service, err)
	}
	if service, err := resolve(&pb.ServiceRecord{MinCapability: Capability + 1}); service != nil || err == nil {
		t.Errorf("with a higher capability: got %+v, %v", service, err)
	}
	badRange := &pb.FamilyRecord{ClusterIp: clusterIP, Restricted: true, SourceRanges: []*pb.PrefixRecord{{Address: clusterIP, Bits: 33}}}
	if service, err := resolve(&pb.ServiceRecord{Families: []*pb.FamilyRecord{badRange}}); service != nil || err == nil {
		t.Errorf("with an unreadable range: got %+v, %v", service, err)
	}
}

// FuzzUpdate feeds an agent's reader any message at all.
func FuzzUpdate(f *testing.F) {
	h := header()
	h.Affinity, h.Conflicts = time.Minute, []Socket{{netip.IPv4Unspecified(), UDP, 30053}}
	entry := NewEntry(web, h.Encode(), []Record{endpoint(RoleCluster, "10.0.0.1:53"), endpoint(RoleStillServing, "[fd00::1]:53")})
	patch := &pb.Patch{Layer: Cluster.Proto(), Clear: true, Changes: []*pb.Change{Diff(web, nil, entry)}, Digest: entry.Digest().Bytes()}
	f.Add(Marshal(&pb.WatchResponse{Patches: []*pb.Patch{patch}}))
	f.Add(Marshal(&pb.WatchResponse{Patches: []*pb.Patch{{Layer: Zone.Proto(), ClearBuckets: []uint32{7}}, Compress(patch)}}))
	f.Fuzz(func(t *testing.T, message []byte) {
		var response pb.WatchResponse
		if proto.Unmarshal(message, &response) != nil {
			return
		}
		var view View
		update := view.Begin()
		for _, patch := range response.GetPatches() {
			// A fuzzer cannot guess digests, so they are made to fit.
			if patch.Digest = nil; update.Add(patch) != nil {
				return
			}
		}
		for level, d := range update.drafts {
			if err := update.Add(&pb.Patch{Layer: Level(level).Proto(), Digest: d.digest.Bytes()}); err != nil {
				t.Fatal(err)
			}
		}
		if err := update.Commit(nil); err != nil {
			t.Fatal(err)
		}
		for _, layer := range view {
			var sum Digest
			for name, entry := range layer.All() {
				sum = sum.Plus(NewEntry(name, entry.Header(), entry.Endpoints().Slice()).Digest())
				for _, family := range Families {
					if service, err := view.Stack(name).Resolve(family); service != nil && (err != nil || FamilyOf(service.ClusterIP) != family) {
						t.Fatalf("resolved %+v, %v in %s", service, err, family)
					}
				}
			}
			if sum != layer.Digest() {
				t.Fatalf("the digest is %s, and the records add up to %s", layer.Digest(), sum)
			}
		}
	})
}
