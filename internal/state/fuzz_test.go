package state

import (
	"math"
	"net/netip"
	"reflect"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// FuzzEndpoint holds the hand-written decoder against the generated one.
func FuzzEndpoint(f *testing.F) {
	f.Add([]byte(endpoint(RoleCluster, "10.0.0.1:53")))
	f.Add([]byte(withUnknownField(endpoint(RoleLocal, "[fd00::1]:65535"))))
	f.Fuzz(func(t *testing.T, record []byte) {
		got, err := DecodeEndpoint(Record(record))
		var generated pb.EndpointRecord
		if proto.Unmarshal(record, &generated) != nil {
			return // it also refuses a name that is not UTF-8, which is harmless here
		}
		addr, _ := netip.AddrFromSlice(generated.GetAddress())
		port := generated.GetPort()
		want := Endpoint{generated.GetPortName(), generated.GetRole(), netip.AddrPortFrom(addr, uint16(port)), generated.GetDraining(), generated.GetUnplaced()}
		// The generated code cuts a port down to 32 bits where this decoder refuses it.
		if valid := addr.IsValid() && port > 0 && port <= math.MaxUint16; err == nil && (!valid || got != want) {
			t.Fatalf("got %+v, and the generated code %v", got, &generated)
		} else if _, again := DecodeEndpoint(Record(Marshal(&generated))); valid && again != nil {
			t.Fatalf("%v is refused: %v", &generated, again)
		}
	})
}

// FuzzSpec reads any bytes as each kind of header. What is accepted must encode to the same again.
func FuzzSpec(f *testing.F) {
	spec, ranges := header(), []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fd00::/64")}
	spec.Families[0].SourceRanges, spec.Conflicts = ranges, []Socket{{netip.IPv4Unspecified(), UDP, 30053}}
	f.Add([]byte(spec.Encode()))
	f.Add([]byte((&Node{Name: "n", Addrs: []netip.Addr{netip.IPv6Loopback()}, PodCIDRs: ranges}).Encode()))
	f.Add([]byte(EncodeCluster(ranges, nil)))
	f.Fuzz(func(t *testing.T, record []byte) {
		stable(t, Record(record), DecodeSpec, func(spec Spec) Record { return spec.Encode() })
		stack := func(header Record) Stack { return Stack{Cluster: {header: header}, Own: {header: header}} }
		stable(t, Record(record), func(r Record) (Node, error) { return stack(r).Node() }, func(node Node) Record { return node.Encode() })
		stable(t, Record(record), func(r Record) ([]netip.Prefix, error) { return stack(r).ServiceCIDRs() }, func(ranges []netip.Prefix) Record { return EncodeCluster(ranges, nil) })
		for _, family := range Families {
			if service, _ := (Stack{NewEntry(web, Record(record), nil)}).Resolve(family); service != nil && service.Describe().GetFamily() != family.String() {
				t.Fatalf("resolved %+v in %s", service, family)
			}
		}
	})
}

func stable[T any](t *testing.T, record Record, decode func(Record) (T, error), encode func(T) Record) {
	first, err := decode(record)
	if err != nil {
		return
	}
	if second, err := decode(encode(first)); err != nil || !reflect.DeepEqual(first, second) {
		t.Fatalf("%+v comes back as %+v, %v", first, second, err)
	}
}
