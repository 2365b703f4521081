package inspect

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
	"github.com/switchyard-proxy/switchyard/internal/view"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const (
	defaultServices = 100
	maxServices     = 1000
	listedFrontends = 4
)

// ListServices returns a page of those that a search finds.
func (s *Service) ListServices(_ context.Context, request *pb.ListServicesRequest) (*pb.ListServicesResponse, error) {
	if err := s.Streams.CheckReady(); err != nil {
		return nil, err
	}
	finds := s.search(strings.ToLower(strings.TrimSpace(request.GetSearch())))
	found := slices.DeleteFunc(s.Store.Services(), func(service *objects.Service) bool { return !finds(service) })
	response := &pb.ListServicesResponse{Total: uint32(len(found))}
	found = slices.DeleteFunc(found, func(service *objects.Service) bool { return string(service.Name) <= request.GetPageToken() })
	slices.SortFunc(found, func(a, b *objects.Service) int { return cmp.Compare(a.Name, b.Name) })
	if size := int(min(cmp.Or(request.GetPageSize(), defaultServices), maxServices)); len(found) > size {
		found, response.NextPageToken = found[:size], string(found[size-1].Name)
	}
	for _, service := range found {
		response.Services = append(response.Services, s.summarise(service))
	}
	return response, nil
}

// search takes a whole address for just that, or 10.96.0.1 would find 10.96.0.10 too.
func (s *Service) search(text string) func(*objects.Service) bool {
	claims := func(service *objects.Service, matches func(state.Frontend) bool) bool {
		return slices.ContainsFunc(slices.Collect(view.Frontends(service)), matches)
	}
	if a, err := parseAddress(text); err == nil {
		matches, backed := a.frontends(s.Store.Nodes()), s.servicesWith(a.endpoints())
		return func(service *objects.Service) bool {
			return claims(service, matches) || slices.Contains(backed, service.Name)
		}
	}
	if text == "" {
		return func(*objects.Service) bool { return true }
	}
	backed := s.servicesWith(podEndpoints("", strings.TrimPrefix(text, "pod/")))
	return func(service *objects.Service) bool {
		return strings.Contains(string(service.Name), strings.TrimPrefix(text, "service/")) || slices.Contains(backed, service.Name) ||
			(strings.ContainsAny(text, ".:") && claims(service, func(f state.Frontend) bool { return strings.Contains(f.Address(), text) }))
	}
}

func (s *Service) summarise(service *objects.Service) *pb.ServiceSummary {
	summary := &pb.ServiceSummary{Name: string(service.Name)}
	for f := range view.Frontends(service) {
		if len(summary.Frontends) < listedFrontends {
			summary.Frontends = append(summary.Frontends, &pb.FrontendView{Kind: f.Kind.String(), Address: f.Address()})
		}
	}
	_, given := s.Store.ServiceAndSlices(service.Name)
	for _, slice := range s.Guard.Holds(service.Name, given, time.Now()).Slices {
		for i := range slice.Endpoints {
			if summary.Endpoints++; slice.Endpoints[i].Ready {
				summary.Ready++
			}
		}
	}
	summary.Problems = uint32(len(s.Problems(service.Name)))
	return summary
}
