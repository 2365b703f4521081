package apiserver

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/switchyard-proxy/switchyard/test/lab"
	"github.com/switchyard-proxy/switchyard/test/lab/cluster"
	"github.com/switchyard-proxy/switchyard/test/lab/objects"
)

const parallelWrites = 8

// Source starts a cluster's API server on a host of its own, whose programs get
// these environment variables. The cluster's store is then a [Server].
func Source(env ...string) cluster.Source {
	return func(ctx context.Context, l *lab.Lab) (objects.Store, error) {
		host, err := l.AddHost("api-server")
		if err != nil {
			return nil, err
		}
		host.Env = env
		return Start(ctx, host)
	}
}

// SourceFlag implements [objects.Store].
func (s *Server) SourceFlag() string { return "--kubeconfig=" + s.Kubeconfig }

// Apply implements [objects.Store]. It creates missing namespaces.
func (s *Server) Apply(ctx context.Context, all ...objects.Object) error {
	return inParallel(ctx, "applying", all, func(ctx context.Context, o objects.Object) error { return s.apply(ctx, o, false) })
}

// Create is Apply for objects that do not exist, in half as many requests.
func (s *Server) Create(ctx context.Context, all ...objects.Object) error {
	return inParallel(ctx, "creating", all, func(ctx context.Context, o objects.Object) error { return s.apply(ctx, o, true) })
}

// Delete implements [objects.Store].
func (s *Server) Delete(ctx context.Context, all ...objects.Object) error {
	return inParallel(ctx, "deleting", all, s.delete)
}

func inParallel(ctx context.Context, doing string, all []objects.Object, do func(context.Context, objects.Object) error) error {
	var group errgroup.Group
	group.SetLimit(parallelWrites)
	for _, o := range all {
		group.Go(func() error {
			// The copy of a builder is the plain object.
			if err := do(ctx, o.DeepCopyObject().(objects.Object)); err != nil {
				return fmt.Errorf("%s %s: %w", doing, objects.Key(o), err)
			}
			return nil
		})
	}
	return group.Wait()
}

func (s *Server) apply(ctx context.Context, object objects.Object, isNew bool) error {
	if err := s.ensureNamespace(ctx, object.GetNamespace()); err != nil {
		return err
	}
	switch o := object.(type) {
	case *discoveryv1.EndpointSlice:
		_, err := put(ctx, s.Client.DiscoveryV1().EndpointSlices(o.Namespace), o, isNew)
		return err
	case *corev1.Service:
		services := s.Client.CoreV1().Services(o.Namespace)
		stored, err := put(ctx, services, o, isNew)
		if err == nil && !equality.Semantic.DeepEqual(stored.Status, o.Status) {
			stored.Status = o.Status
			_, err = services.UpdateStatus(ctx, stored, metav1.UpdateOptions{})
		}
		return err
	case *corev1.Node:
		nodes := s.Client.CoreV1().Nodes()
		stored, err := put(ctx, nodes, o, isNew)
		if err == nil && !equality.Semantic.DeepEqual(stored.Status, o.Status) {
			stored.Status = o.Status
			_, err = nodes.UpdateStatus(ctx, stored, metav1.UpdateOptions{})
		}
		return err
	default:
		return fmt.Errorf("a store does not hold a %T", o)
	}
}

type writer[T any] interface {
	Create(context.Context, T, metav1.CreateOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

// put tries the update first, so that a change is one request.
func put[T any](ctx context.Context, client writer[T], object T, isNew bool) (T, error) {
	if isNew {
		return client.Create(ctx, object, metav1.CreateOptions{})
	}
	stored, err := client.Update(ctx, object, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		return client.Create(ctx, object, metav1.CreateOptions{})
	}
	return stored, err
}

func (s *Server) delete(ctx context.Context, object objects.Object) (err error) {
	switch o := object.(type) {
	case *discoveryv1.EndpointSlice:
		err = s.Client.DiscoveryV1().EndpointSlices(o.Namespace).Delete(ctx, o.Name, metav1.DeleteOptions{})
	case *corev1.Service:
		err = s.Client.CoreV1().Services(o.Namespace).Delete(ctx, o.Name, metav1.DeleteOptions{})
	case *corev1.Node:
		err = s.Client.CoreV1().Nodes().Delete(ctx, o.Name, metav1.DeleteOptions{})
	default:
		err = fmt.Errorf("a store does not hold a %T", o)
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func (s *Server) ensureNamespace(ctx context.Context, name string) error {
	if _, known := s.namespaces.Load(name); known || name == "" {
		return nil
	}
	_, err := s.Client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("creating namespace %s: %w", name, err)
	}
	s.namespaces.Store(name, true)
	return nil
}
