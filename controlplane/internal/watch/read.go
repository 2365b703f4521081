package watch

import (
	"context"
	"fmt"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/store"
	"github.com/switchyard-proxy/switchyard/internal/objects"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Read reads a Service and its slices consistently.
func (s *Source) Read(ctx context.Context, service state.Name) (store.ConsistentRead, error) {
	namespace, name := service.Split()
	services, err := s.options.Client.CoreV1().Services(namespace).List(ctx,
		metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", name).String()})
	if err == nil {
		err = s.services.checkPage(services)
	}
	if err != nil {
		return store.ConsistentRead{}, fmt.Errorf("reading the Service: %w", err)
	}
	slices, err := s.options.Client.DiscoveryV1().EndpointSlices(namespace).List(ctx,
		metav1.ListOptions{LabelSelector: labels.Set{discoveryv1.LabelServiceName: name}.String()})
	if err == nil {
		err = s.slices.checkPage(slices)
	}
	if err != nil {
		return store.ConsistentRead{}, fmt.Errorf("reading the Service's slices: %w", err)
	}
	read := store.ConsistentRead{
		Service: service, SliceVersions: map[state.Name]uint64{},
		ReadAt: state.Versions{Services: parseVersion(services.ResourceVersion), Slices: parseVersion(slices.ResourceVersion)},
	}
	for i := range services.Items {
		if o := &services.Items[i]; o.Name == name && objects.NewService(o) != nil {
			read.ServiceVersion = parseVersion(o.ResourceVersion)
		}
	}
	for i := range slices.Items {
		if slice := objects.NewSlice(&slices.Items[i]); slice != nil {
			read.SliceVersions[slice.Name] = parseVersion(slices.Items[i].ResourceVersion)
		}
	}
	return read, nil
}

// WaitObserved returns once what has been published includes a read.
func (s *Source) WaitObserved(ctx context.Context, read store.ConsistentRead) error {
	return s.store.WaitObserved(ctx, read)
}
