package state

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// DecodeSpec reads a Service's record. It leaves out ports whose protocol it
// does not know, and fails for a record that needs a newer agent.
func DecodeSpec(record Record) (Spec, error) {
	var r pb.ServiceRecord
	if err := proto.Unmarshal([]byte(record), &r); err != nil {
		return Spec{}, fmt.Errorf("reading its header: %w", err)
	}
	if r.GetMinCapability() > Capability {
		return Spec{}, fmt.Errorf("it needs capability %d and this agent has %d: upgrade the agent", r.GetMinCapability(), Capability)
	}
	var d fields
	spec := Spec{
		InternalLocal:   r.GetInternalLocal(),
		ExternalLocal:   r.GetExternalLocal(),
		Affinity:        time.Duration(r.GetAffinitySeconds()) * time.Second,
		HealthCheckPort: d.port(r.GetHealthCheckNodePort()),
	}
	for _, p := range r.GetPorts() {
		if protocol, known := ProtocolFromProto(p.GetProtocol()); known {
			spec.Ports = append(spec.Ports, PortSpec{p.GetName(), protocol, d.port(p.GetPort()), d.port(p.GetNodePort())})
		}
	}
	for _, f := range r.GetFamilies() {
		spec.Families = append(spec.Families, Addresses{
			ClusterIP:       d.addr(f.GetClusterIp()),
			ExternalIPs:     convert(f.GetExternalIps(), d.addr),
			LoadBalancerIPs: convert(f.GetLoadBalancerIps(), d.addr),
			Restricted:      f.GetRestricted(),
			SourceRanges:    convert(f.GetSourceRanges(), d.prefix),
			HostIPs:         convert(f.GetHostIps(), d.addr),
		})
	}
	for _, s := range r.GetWithheld() {
		if protocol, known := ProtocolFromProto(s.GetProtocol()); known {
			spec.Conflicts = append(spec.Conflicts, Socket{d.addr(s.GetAddress()), protocol, d.port(s.GetPort())})
		}
	}
	if d.err != nil {
		return Spec{}, fmt.Errorf("reading its header: %w", d.err)
	}
	return spec, nil
}

// Node reads the stack of Unnamed. It returns the zero Node if there is none.
func (s Stack) Node() (Node, error) {
	var r pb.NodeRecord
	d := fields{err: proto.Unmarshal([]byte(s[Own].Header()), &r)}
	n := Node{r.GetName(), r.GetZone(), convert(r.GetAddresses(), d.addr), convert(r.GetPodCidrs(), d.prefix), r.GetEligible()}
	if d.err != nil {
		return Node{}, fmt.Errorf("reading the Node's record: %w", d.err)
	}
	return n, nil
}

// ServiceCIDRs reads the stack of Unnamed, and returns the ranges that ClusterIPs come from.
func (s Stack) ServiceCIDRs() ([]netip.Prefix, error) {
	var r pb.ClusterRecord
	d := fields{err: proto.Unmarshal([]byte(s[Cluster].Header()), &r)}
	serviceCIDRs := convert(r.GetServiceCidrs(), d.prefix)
	if d.err != nil {
		return nil, fmt.Errorf("reading the cluster's record: %w", d.err)
	}
	return serviceCIDRs, nil
}

// fields converts a record's fields, and remembers an error in any of them.
type fields struct{ err error }

func (f *fields) port(n uint32) uint16 {
	if n > math.MaxUint16 {
		f.err = fmt.Errorf("%d is not a port", n)
	}
	return uint16(n)
}

func (f *fields) addr(b []byte) netip.Addr {
	addr, ok := netip.AddrFromSlice(b)
	if !ok {
		f.err = fmt.Errorf("an address has %d bytes", len(b))
	}
	return addr
}

func (f *fields) prefix(p *pb.PrefixRecord) netip.Prefix {
	prefix, err := f.addr(p.GetAddress()).Prefix(int(p.GetBits()))
	f.err = cmp.Or(err, f.err)
	return prefix
}
