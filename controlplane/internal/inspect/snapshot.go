package inspect

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// itemsPerMessage bounds the ports, frontends and endpoints in one message of
// a snapshot, and so its size, to some hundreds of kilobytes.
const itemsPerMessage = 4000

// GetSnapshot streams a node's view as text.
func (s *Service) GetSnapshot(request *pb.GetSnapshotRequest, stream pb.Inspect_GetSnapshotServer) error {
	if request.GetNode() == "" {
		return status.Error(codes.InvalidArgument, `name a node, as in {"node": "node-a"}`)
	}
	if err := s.Streams.CheckReady(); err != nil {
		return err
	}
	view, revision, versions := s.Feed.View(request.GetNode())
	summary, err := view.Summary(request.GetNode(), revision, versions)
	if err != nil {
		return status.Error(codes.Internal, err.Error())
	}
	summary.Stale = s.Streams.Stale()
	pages := pager{send: stream.Send, page: &pb.GetSnapshotResponse{Summary: summary}}
	for service, err := range view.Describe(request.GetNamespace(), request.GetService()) {
		if err != nil {
			return status.Error(codes.Internal, err.Error())
		}
		if err := pages.add(service); err != nil {
			return err
		}
	}
	return stream.Send(pages.page)
}

// pager fills messages with Services, and splits one that is too large.
type pager struct {
	send  func(*pb.GetSnapshotResponse) error
	page  *pb.GetSnapshotResponse
	items int
}

func (p *pager) add(service *pb.ServiceView) error {
	if p.items >= itemsPerMessage/2 {
		if err := p.flush(); err != nil {
			return err
		}
	}
	ports, part := service.Ports, service
	part.Ports = nil
	p.page.Services = append(p.page.Services, part)
	p.items += 1 + len(service.SourceRanges)
	for len(ports) > 0 {
		if p.items >= itemsPerMessage {
			if err := p.flush(); err != nil {
				return err
			}
			part = &pb.ServiceView{Name: service.Name, Family: service.Family, Continued: true}
			p.page.Services = append(p.page.Services, part)
		}
		rest := ports[0]
		p.items++
		part.Ports = append(part.Ports, &pb.PortView{
			Name: rest.Name, Protocol: rest.Protocol, SelectedBy: rest.SelectedBy,
			Frontends:        take(&rest.Frontends, &p.items),
			ClusterEndpoints: take(&rest.ClusterEndpoints, &p.items),
			LocalEndpoints:   take(&rest.LocalEndpoints, &p.items),
		})
		if len(rest.Frontends)+len(rest.ClusterEndpoints)+len(rest.LocalEndpoints) == 0 {
			ports = ports[1:]
		}
	}
	return nil
}

func (p *pager) flush() error {
	page := p.page
	p.page, p.items = &pb.GetSnapshotResponse{}, 0
	return p.send(page)
}

// take removes as many items from the front of a list as the message has room for.
func take[T any](list *[]T, items *int) (taken []T) {
	n := min(len(*list), max(itemsPerMessage-*items, 0))
	taken, *list, *items = (*list)[:n], (*list)[n:], *items+n
	return taken
}
