package controlplane

import (
	"context"
	"sync"

	"k8s.io/client-go/kubernetes"

	"github.com/switchyard-proxy/switchyard/controlplane/internal/membership"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// apiAccess is the way to the API server. With --manifests it is the zero value.
type apiAccess struct {
	client  kubernetes.Interface
	address string // empty if it is not known
}

// runMembership follows how many replicas are wanted, and keeps this one findable, until ctx ends.
func (r *replica) runMembership(ctx context.Context) error {
	if r.api.client == nil {
		return nil
	}
	c, service := &r.config, state.Name(r.config.Service)
	self := membership.Self{
		GRPC: membership.Socket(c.Listener.Addr()), HTTPPort: membership.Socket(c.HTTPListener.Addr()).Port(),
		Pod: c.PodName, Node: c.NodeName, APIServer: r.api.address,
	}
	var running sync.WaitGroup
	running.Go(func() { membership.FollowScale(ctx, r.api.client.AppsV1(), service, r.server.SetWanted) })
	membership.NewBootstrap(self, service, r.store, r.api.client.DiscoveryV1(), r.log).Run(ctx)
	running.Wait()
	return nil
}
