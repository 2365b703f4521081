package state

import (
	"fmt"
	"iter"
	"maps"
	"slices"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// Summary describes the node that a view is for.
func (v *View) Summary(node string, revision uint64, versions Versions) (*pb.SnapshotSummary, error) {
	record, err := v.Stack(Unnamed).Node()
	return &pb.SnapshotSummary{
		Node: node, NodeExists: record.Name != "", Zone: record.Zone, Eligible: record.Eligible,
		Addresses: texts(record.Addrs), PodCidrs: texts(record.PodCIDRs),
		Revision: revision, Versions: versions.Proto(), Digest: v.Digests().String(),
	}, err
}

// Describe yields the Services of a view as text, sorted. A namespace or a
// name that is not empty selects among them.
func (v *View) Describe(namespace, name string) iter.Seq2[*pb.ServiceView, error] {
	return func(yield func(*pb.ServiceView, error) bool) {
		for _, key := range slices.Sorted(maps.Keys(v[Cluster].entries)) {
			if ns, n := key.Split(); (namespace != "" && ns != namespace) || (name != "" && n != name) {
				continue
			}
			for _, family := range Families {
				service, err := v.Stack(key).Resolve(family)
				if err != nil {
					yield(nil, fmt.Errorf("%s: %w", key, err))
					return
				}
				if service != nil && !yield(service.Describe(), nil) {
					return
				}
			}
		}
	}
}

// Describe returns the Service with its addresses as text.
func (s *Service) Describe() *pb.ServiceView {
	policy := map[bool]string{false: "Cluster", true: "Local"}
	view := &pb.ServiceView{
		Name: string(s.Name), Family: FamilyOf(s.ClusterIP).String(),
		InternalTrafficPolicy: policy[s.InternalLocal], ExternalTrafficPolicy: policy[s.ExternalLocal],
		HealthCheckNodePort: uint32(s.HealthCheckPort), Restricted: s.Restricted, SourceRanges: texts(s.SourceRanges),
	}
	if s.Affinity > 0 {
		view.Affinity = durationpb.New(s.Affinity)
	}
	for _, port := range s.Ports {
		p := &pb.PortView{
			Name: port.Name, Protocol: port.Protocol.Proto(), SelectedBy: port.SelectedBy.Proto(),
			ClusterEndpoints: texts(port.Cluster.Slice()), LocalEndpoints: texts(port.Local.Slice()),
		}
		for _, f := range port.Frontends {
			p.Frontends = append(p.Frontends, &pb.FrontendView{Kind: f.Kind.String(), Address: f.Address()})
		}
		view.Ports = append(view.Ports, p)
	}
	return view
}

// Address returns IP:port, or :port for a NodePort.
func (f Frontend) Address() string {
	if f.Kind == NodePort {
		return fmt.Sprintf(":%d", f.Port)
	}
	return f.AddrPort().String()
}

func texts[T fmt.Stringer](values []T) []string { return convert(values, T.String) }

// Rejoin adds to a Service a part that continues it in a later message.
func Rejoin(service, part *pb.ServiceView) {
	for _, port := range part.GetPorts() {
		n := len(service.Ports)
		if n == 0 || service.Ports[n-1].GetName() != port.GetName() {
			service.Ports = append(service.Ports, port)
			continue
		}
		// The parts may share an array, so none is appended to in place.
		last := service.Ports[n-1]
		last.Frontends = slices.Concat(last.Frontends, port.Frontends)
		last.ClusterEndpoints = slices.Concat(last.ClusterEndpoints, port.ClusterEndpoints)
		last.LocalEndpoints = slices.Concat(last.LocalEndpoints, port.LocalEndpoints)
	}
}
