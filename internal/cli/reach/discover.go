package reach

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// ErrNoPods is the cause of the error when there is no replica to try.
var ErrNoPods = errors.New("no replica runs")

// chartLabels are on the replicas' pods, and find them when their Service is gone.
var chartLabels = labels.Set{"app.kubernetes.io/name": "switchyard", "app.kubernetes.io/component": "controlplane"}

// location is where one replica runs. Its address or its pod may be empty.
type location struct {
	address, pod       string
	grpcPort, httpPort uint16
}

// routes finds the replicas in their Service's slices, or failing that by their pods.
func (c *cluster) routes(ctx context.Context) ([]route, error) {
	api, err := c.api()
	if err != nil {
		return nil, err
	}
	routes, err := c.sliceRoutes(ctx, api)
	if err != nil || len(routes) > 0 {
		return routes, err
	}
	if routes, err = c.podRoutes(ctx); len(routes) > 0 {
		return routes, nil
	}
	none := fmt.Errorf("%w: the Service %s at %s has no pods that are running\nCheck that Switchyard runs there, or name its Service with --control-plane-service",
		ErrNoPods, c.service, api.config.Host)
	if err != nil {
		return nil, fmt.Errorf("%w\nOnly its slices could be read: %w", none, err)
	}
	return nil, none
}

// sliceRoutes includes endpoints that are not ready, since a cluster in trouble may have no others.
func (c *cluster) sliceRoutes(ctx context.Context, api *api) ([]route, error) {
	namespace, name := c.service.Split()
	list, err := api.discovery.EndpointSlices(namespace).List(ctx,
		metav1.ListOptions{LabelSelector: labels.Set{discoveryv1.LabelServiceName: name}.String()})
	if err != nil {
		return nil, fmt.Errorf("finding the replicas: %w\nTo do without that, name one with --control-plane", err)
	}
	var found []location
	for _, slice := range list.Items {
		for _, endpoint := range slice.Endpoints {
			l := location{grpcPort: slicePort(slice, "grpc", DefaultGRPCPort), httpPort: slicePort(slice, "http", DefaultHTTPPort)}
			if len(endpoint.Addresses) > 0 {
				l.address = endpoint.Addresses[0]
			}
			if pod := endpoint.TargetRef; pod != nil && pod.Kind == "Pod" {
				l.pod = pod.Name
			}
			found = append(found, l)
		}
	}
	return c.routesTo(api, found), nil
}

// podRoutes leads to the running pods that the Service selects, or that have the chart's labels.
func (c *cluster) podRoutes(ctx context.Context) ([]route, error) {
	api, err := c.api()
	if err != nil {
		return nil, err
	}
	namespace, name := c.service.Split()
	selector := chartLabels
	if service, err := api.core.Services(namespace).Get(ctx, name, metav1.GetOptions{}); err == nil && len(service.Spec.Selector) > 0 {
		selector = service.Spec.Selector
	}
	list, err := api.core.Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: selector.String()})
	if err != nil {
		return nil, err
	}
	var found []location
	for _, pod := range list.Items {
		if pod.Status.Phase == corev1.PodRunning {
			found = append(found, location{pod.Status.PodIP, pod.Name, podPort(pod, "grpc", DefaultGRPCPort), podPort(pod, "http", DefaultHTTPPort)})
		}
	}
	return c.routesTo(api, found), nil
}

// routesTo returns each route once: the direct ones in random order, and then the forwarded ones.
func (c *cluster) routesTo(api *api, found []location) (routes []route) {
	add := func(r route) {
		if !slices.ContainsFunc(routes, r.same) {
			routes = append(routes, r)
		}
	}
	for _, i := range rand.Perm(len(found)) {
		if l := found[i]; l.address != "" && !c.forwardOnly {
			add(directRoute(l.address, l.grpcPort, l.httpPort))
		}
	}
	namespace, _ := c.service.Split()
	for _, l := range found {
		if l.pod != "" {
			add(api.forwardedRoute(namespace, l.pod, l.grpcPort, l.httpPort))
		}
	}
	return routes
}

func slicePort(slice discoveryv1.EndpointSlice, name string, otherwise uint16) uint16 {
	for _, port := range slice.Ports {
		if port.Name != nil && *port.Name == name && port.Port != nil {
			return uint16(*port.Port)
		}
	}
	return otherwise
}

func podPort(pod corev1.Pod, name string, otherwise uint16) uint16 {
	for _, container := range pod.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == name {
				return uint16(port.ContainerPort)
			}
		}
	}
	return otherwise
}
